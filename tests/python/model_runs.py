"""Runs a model on onnxruntime, and compares results."""

import numpy as np
import onnx
import onnxruntime

TOLERANCE = {np.dtype(np.float16): 1e-2, np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-6}


def runner(model, *, optimize=True):
    """A function from feeds to outputs by name, on onnxruntime. It ignores surplus feeds."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    inputs = [value.name for value in session.get_inputs()]
    outputs = [value.name for value in session.get_outputs()]

    def run_once(feeds):
        # Copies, since BatchNormalization in training mode may overwrite its inputs.
        results = session.run(None, {name: np.array(feeds[name]) for name in inputs})
        return dict(zip(outputs, results, strict=True))

    return run_once


def run(model, feeds, *, optimize=True):
    return runner(model, optimize=optimize)(feeds)


def assert_close(actual, expected, tolerance=1e-4, name=""):
    """Equal shapes, no NaN, and no error above `tolerance` relative to the largest element."""
    expected = np.asarray(expected, np.float64)
    assert np.shape(actual) == expected.shape, name
    scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), 0.1)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=name
    )
