"""Lookups in quantized tables."""

import numpy as np
import onnx
import pytest
from generated_sets import generate
from model_runs import assert_close, run
from model_structure import check_structure
from support import build_model, normal

COVERED = {"com.microsoft.GatherBlockQuantized"}


@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("kind", "bits", "columns", "gather_axis"),
    [
        ("UINT8", 4, 48, 0),
        ("UINT8", 8, 40, 0),
        ("INT4", 4, 40, 0),
        ("UINT4", 4, 48, 0),
        ("INT4", 4, 33, 0),
        ("UINT4", 4, 48, 1),
    ],
)
def test_gather_block_quantized(kind, bits, columns, gather_axis, has_zero_points, tmp_path):
    """The oracle is onnxruntime's kernel."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    low, high = {"UINT8": (0, 256), "INT4": (-8, 8), "UINT4": (0, 16)}[kind]
    per_element = 8 // bits if kind == "UINT8" else 1

    def levels(count):
        shape = (6, -(-count // per_element))
        return np.random.default_rng(count).integers(low, high, shape).astype(dtype)

    weights = {"T": levels(columns), "S": normal(6, 3), "Z": levels(3), "W": normal(1, 1)}
    model = build_model(
        f"""lookup (int64[b, s] ids) => (y) {{
            rows = com.microsoft.GatherBlockQuantized<
                bits={bits}, block_size=16, gather_axis={gather_axis}, quantize_axis=1
            >(T, ids, S{", Z" * has_zero_points})
            y = Mul(rows, W) }}""",
        weights,
    )
    feeds = {"ids": np.array([[5, 0, 0], [2, -1, 3]])}
    expected = run(model, feeds)["y"]
    options = ["--loss", "mse", "--requires-grad", "W", "--additional-output", "y"]
    artifacts = generate(model, tmp_path, *options)
    check_structure(artifacts.path("training"))
    assert_close(artifacts.run(feeds | {"target": expected})["y"], expected)
    if gather_axis == 0 and columns % 2 == 0:
        declared = artifacts.model("training").graph.value_info
        floats = [v.type.tensor_type for v in declared if v.type.tensor_type.elem_type == 1]
        sizes = [[dim.dim_value for dim in tensor.shape.dim] for tensor in floats]
        assert all(size == [6, 3] for size in sizes if size[:1] == [6]), "the table is unpacked"
