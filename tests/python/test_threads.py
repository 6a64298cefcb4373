"""Gradients that sum at repeated indices are right on several threads."""

import numpy as np
import onnxruntime
import pytest
from generated_sets import generate
from support import build_model

ROWS, WIDTH, LOOKUPS = 3, 64, 4096
IDS = np.random.default_rng(0).integers(ROWS, size=LOOKUPS)
# Small integers, so that every order of summing gives the same result.
WEIGHTING = np.random.default_rng(1).integers(-4, 5, (LOOKUPS, WIDTH)).astype(np.float32)


@pytest.mark.parametrize(
    ("lookup", "indices"),
    [
        ("Gather", IDS),
        ("GatherND", IDS[:, None]),
        ("GatherElements", IDS[:, None].repeat(WIDTH, 1)),
    ],
    ids=["Gather", "GatherND", "GatherElements"],
)
def test_repeated_indices(lookup, indices, tmp_path):
    model = build_model(
        f"""g (int64{list(indices.shape)} i, float[{LOOKUPS}, {WIDTH}] w) => (float loss) {{
            rows = {lookup}(W, i)  y = Mul(rows, w)  loss = ReduceSum<keepdims=0>(y) }}""",
        {"W": np.ones((ROWS, WIDTH), np.float32)},
    )
    artifacts = generate(model, tmp_path)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 4
    session = onnxruntime.InferenceSession(artifacts.path("training"), options)
    feeds = artifacts.checkpoint | {"i": indices, "w": WEIGHTING}
    expected = [WEIGHTING[IDS == row].sum(0) for row in range(ROWS)]
    for _ in range(50):
        np.testing.assert_array_equal(session.run(["W_grad"], feeds)[0], expected)
