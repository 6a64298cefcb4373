"""A large parameter is updated a slice at a time. The oracle is the optimizer model itself."""

import numpy as np
import onnx
import pytest
from generated_sets import generate
from model_runs import assert_close, run
from support import build_model, normal

KEY = "onnxgrad.slice_update"
FEEDS = {"x": normal(3, 701), "target": normal(3, 401)}


def linear(folder, *options):
    graph = "g (float[n, 701] x) => (float[n, 401] y) { y = Gemm(x, W, b) }"
    model = build_model(graph, {"W": normal(701, 401) / 20, "b": normal(401)})
    return generate(model, folder, "--loss", "mse", *options)


def has_slices(artifacts):
    return KEY in {entry.key for entry in artifacts.model("optimizer").metadata_props}


@pytest.mark.parametrize(
    ("options", "in_slices"),
    [
        ([], True),
        (["--adamw-mode", "torch", "--clip-grad-norm", 0.1], True),
        (["--optimizer", "sgd", "--momentum", 0.9, "--clip-grad-norm", 0.1], True),
        (["--optimizer", "sgd"], True),
        (["--optimizer", "adafactor"], False),
        (["--weight-decay", 0.5, "--no-decay", "b"], False),
        (["--lr-scale", "b=3"], False),
    ],
    ids=str,
)
def test_the_update_is_that_of_the_optimizer_model(options, in_slices, tmp_path):
    artifacts = linear(tmp_path, *options)
    assert has_slices(artifacts) == in_slices
    state, module, optimizer = artifacts.open()
    ports = artifacts.manifest["models"]["optimizer"]["inputs"]
    expected = artifacts.checkpoint | {
        port["name"]: np.zeros(port["shape"], np.float32)
        for port in ports
        if port["role"] == "optimizer_state"
    }
    optimizer.set_learning_rate(0.05)
    for step, scale in enumerate([1, 0.5, 1], 1):
        module(**FEEDS)
        gradients = {f"{name}_grad": p.grad * np.float32(scale) for name, p in state.parameters}
        optimizer.step(grad_scale=scale)
        module.lazy_reset_grad()
        given = expected | gradients | {"learning_rate": np.float32(0.05), "step": np.int64(step)}
        results = run(artifacts.path("optimizer"), given)
        expected = {name: results[f"{name}_next"] for name in expected}
        for name, parameter in state.parameters:
            assert_close(parameter.data, expected[name], 1e-6, name)


def test_damaged_metadata_is_refused(tmp_path):
    artifacts = linear(tmp_path)
    model = artifacts.model("optimizer")
    next(entry for entry in model.metadata_props if entry.key == KEY).value = "?"
    onnx.save(model, artifacts.path("optimizer"))
    with pytest.raises(Exception, match="Copy the (whole )?set again"):
        artifacts.open()
