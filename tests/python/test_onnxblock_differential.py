"""The same scripts through onnxblock 1.19.2 and through onnxgrad, trained on the real runtime."""

import os
import pickle
import re
import subprocess
from pathlib import Path

import onnxblock_scripts
import pytest
from model_runs import assert_close
from ort_training import INTERPRETER, needs_runtime

import onnxgrad

pytestmark = needs_runtime


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("differential")
    # A folder that holds our package alone, since the other environment has its own onnx and numpy.
    (folder / "path").mkdir()
    (folder / "path/onnxgrad").symlink_to(Path(onnxgrad.__file__).parent)
    process = subprocess.run(
        [INTERPRETER, onnxblock_scripts.__file__, folder],
        env=os.environ | {"PYTHONPATH": str(folder / "path")},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return pickle.loads((folder / "results.pickle").read_bytes())


def without_numbers(names):
    """Generated names end in a running number, and a node's result is named after the node."""
    return re.sub(r"linear\.output", "gemm_output", re.sub(r"::\d+", "", str(names)))


@pytest.mark.parametrize("name", onnxblock_scripts.SCRIPTS)
def test_trains_as_with_onnxblock(name, results):
    expected, actual = results["onnxruntime.training", name], results["onnxgrad", name]
    for result in (expected, actual):
        assert not isinstance(result, str), result
    assert without_numbers(actual["inputs"]) == without_numbers(expected["inputs"])
    assert without_numbers(actual["later_outputs"]) == without_numbers(expected["later_outputs"])
    assert expected["losses"][-1] < expected["losses"][0]
    assert_close(actual["losses"], expected["losses"], 1e-5)
    for kind in ("evaluation", "weights"):
        for found, wanted in zip(actual[kind], expected[kind], strict=True):
            assert_close(found, wanted, 1e-5, kind)
