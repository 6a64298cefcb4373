"""exportModel() gives what `onnxgrad export` writes from the original."""

import shutil

import numpy as np
import onnx
import pytest
import safetensors.numpy
from export_cases import CASES, prepare
from model_runs import assert_close
from released_sets import RELEASES
from remote import WebError


def take_weights(path):
    model = onnx.load(path)
    weights = {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer}
    del model.graph.initializer[:]
    return model, weights


@pytest.mark.parametrize("case", CASES)
def test_the_same_model(web, tmp_path, case):
    folder, trained, expected = prepare(case, tmp_path)
    files = web.create(folder, checkpoint=trained.read_bytes()).exportModel()
    assert {name: len(data) for name, data in files.items()} == {
        name: len(data) for name, data in expected.items()
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    graph, weights = take_weights(tmp_path / "model.onnx")
    expected_graph, expected_weights = take_weights(tmp_path / "expected" / "model.onnx")
    assert graph == expected_graph
    for name, weight in expected_weights.items():
        # Sums in another order may round to the next number.
        assert_close(
            weights[name], weight, np.finfo(weight.dtype).eps if "f" in weight.dtype.kind else 0
        )


@pytest.mark.parametrize(("value", "message"), [(np.nan, "NaN or infinity"), (300, "too large")])
def test_what_is_not_finite_is_refused(web, tmp_path, value, message):
    folder, trained, _ = prepare("float16", tmp_path)
    tensors = {k: np.full_like(v, value) for k, v in safetensors.numpy.load_file(trained).items()}
    with pytest.raises(WebError, match=message):
        web.create(folder, checkpoint=safetensors.numpy.save(tensors)).exportModel()


def test_the_plan_of_another_set_is_refused(web, tmp_path):
    folder = prepare("weights", tmp_path)[0]
    data = folder / "export_plan.data"
    data.write_bytes(b"0" * 16 + data.read_bytes()[16:])
    with pytest.raises(WebError, match="export_plan.data is damaged, or belongs to another set"):
        web.create(folder).exportModel()


def test_an_older_set_is_refused(web, tmp_path):
    folder = shutil.copytree(RELEASES / "7fa2308" / "standard", tmp_path / "set")
    with pytest.raises(WebError, match="no export plan, since onnxgrad 0.2.*Generate it again"):
        web.create(folder).exportModel()
