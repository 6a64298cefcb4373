"""GridSample, DeformConv, STFT, RoiAlign and MaxRoiPool."""

import itertools

import numpy as np
import pytest
import torch
from expansion_support import (
    check_expansion,
    check_forward,
    check_in_dtype,
    kernel,
    refusal_of,
)
from generated_sets import generate
from gradient_oracles import Case, Fixed, check_gradients
from model_runs import assert_close
from support import normal, uniform

COVERED = {"GridSample", "DeformConv", "STFT", "RoiAlign", "MaxRoiPool"}
TORCH_MODES = {"linear": "bilinear", "nearest": "nearest", "cubic": "bicubic"}
PADDINGS = ["zeros", "border", "reflection"]


def grid_sample(mode, padding, align, x=(2, 2, 3, 4), grid=None, opset=21):
    def oracle(x, grid):
        return torch.nn.functional.grid_sample(x, grid, TORCH_MODES[mode], padding, bool(align))

    axes = len(x) - 2
    name = mode if opset >= 20 else TORCH_MODES[mode]
    attributes = f'mode="{name}", padding_mode="{padding}", align_corners={align}'
    if grid is None:
        grid = uniform(-1.4, 1.4, 2, *[3] * axes, axes)
        grid[0, 0] *= 4
    nodes = f"y = GridSample<{attributes}>(x, grid)"
    if mode == "nearest":  # No gradient passes its rounding.
        grid = Fixed(grid)
    return Case(nodes, oracle=oracle, opset=opset, x=x, grid=grid)


def apart(*shape):
    """Values so far from each other that finite differences do not change their order."""
    order = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
    return (order / 32 - 1).astype(np.float32)


def offsets(*shape):
    """Fractions stay away from whole pixels, where the interpolation has kinks."""
    return np.round(normal(*shape)) + uniform(0.1, 0.9, *shape)


def stft(signal, *, window=None, length=None, onesided=1, run_time=False):
    def oracle_of(x, w):
        x = x.reshape(*signal[:2], -1)
        x = x[..., 0] if x.shape[-1] == 1 else torch.view_as_complex(x)
        size = window or length or signal[1]
        spectrum = torch.fft.fft(x.unfold(1, size, 3) * w)
        return torch.view_as_real(spectrum[..., : size // 2 + 1] if onesided else spectrum)

    operand = np.array if run_time else lambda number: Fixed(np.array(number))
    inputs = {"x": signal, "step": operand(3)}
    inputs |= {"w": (window,)} if window else {}
    inputs |= {"length": operand(length)} if length else {}
    names = ", ".join(n if n in inputs else "" for n in ("x", "step", "w", "length")).rstrip(", ")
    oracle = oracle_of if window else lambda x: oracle_of(x, 1)
    return Case(f"y = STFT<onesided={onesided}>({names})", oracle=oracle, **inputs)


# Inside, across the border, tiny, outside, and with swapped corners.
BOXES = np.float32(
    [[0.6, 0.3, 9.2, 7.4], [-3.1, 2.2, 5.3, 14.5], [4.2, 3.1, 4.6, 3.3], [30, 30, 40, 35]]
    + [[6.3, 5.2, 1.4, 0.7]]
)


def roi_align(mode, transformation="half_pixel", ratio=0):
    return Case(
        f'y = RoiAlign<mode="{mode}", sampling_ratio={ratio}, '
        f'coordinate_transformation_mode="{transformation}", output_height=2, output_width=3, '
        "spatial_scale=0.5>(x, boxes, images)",
        # In mode max, terms lie so close that only the small steps of float64 keep their order.
        oracle="reference" if mode == "max" else "onnxruntime",
        x=(2, 2, 5, 6),
        boxes=Fixed(BOXES),
        images=np.array([1, 0, 0, 1, 1]),
    )


def max_roi_pool(scale):
    return kernel(
        f"y = MaxRoiPool<pooled_shape=[2,3], spatial_scale={scale}>(x, boxes)",
        x=apart(2, 2, 5, 6),
        boxes=Fixed(np.float32(np.column_stack([[1, 0, 0, 1, 1], BOXES.round()]))),
    )


DEFORM_CONV = kernel(
    "y = DeformConv<group=2, offset_group=2, strides=[2,1], dilations=[1,2], pads=[1,0,0,1]>"
    "(x, W, offset, B, mask)",
    x=(2, 4, 4, 4),
    W=(6, 2, 2, 2),
    offset=offsets(2, 16, 2, 3),
    B=(6,),
    mask=(2, 8, 2, 3),
)
CASES = [
    *itertools.starmap(grid_sample, itertools.product(TORCH_MODES, PADDINGS, [0, 1])),
    *(grid_sample("linear", padding, 0, x=(2, 2, 2, 3, 4)) for padding in PADDINGS),
    grid_sample("nearest", "zeros", 1, x=(2, 2, 2, 3, 4)),
    grid_sample("linear", "reflection", 1, x=(2, 1, 1, 3)),
    grid_sample("cubic", "zeros", 0, opset=16),
    DEFORM_CONV,
    kernel("y = DeformConv(x, W, o)", x=(1, 2, 3, 4), W=(3, 2, 2, 3), o=offsets(1, 12, 2, 2)),
    kernel(
        "y = DeformConv<offset_group=2>(x, W, o)",
        x=(1, 4, 3, 2),
        W=(1, 4, 2, 1),
        o=offsets(1, 8, 2, 2),
    ),
    stft((2, 14, 1), window=8),
    stft((2, 14, 1), length=4, onesided=0, run_time=True),
    stft((2, 14, 1), window=4, length=4),
    *(
        roi_align(*choice)
        for choice in itertools.product(["avg", "max"], ["half_pixel", "output_half_pixel"], [0, 2])
    ),
    max_roi_pool(0.5),
    max_roi_pool(1.0),
]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_matches_the_kernel(case, tmp_path):
    check_expansion(case, tmp_path)


@pytest.mark.parametrize(
    "case",
    [
        stft((2, 14, 2), window=5, onesided=0),
        stft((2, 14, 2), length=6, onesided=0, run_time=True),
        stft((1, 11, 1), window=5, length=5, run_time=True),
        stft((1, 7, 1)),
        Case(
            "y = GridSample(x, g)",
            x=(2, 2, 4),
            g=uniform(-1.3, 1.3, 2, 3, 1),
            oracle=lambda x, g: torch.nn.functional.grid_sample(
                x[:, :, None], torch.cat([g, 0 * g], -1)[:, None], align_corners=False
            )[:, :, 0],
        ),
        Case(
            "y = DeformConv<pads=[1,0]>(x, W, o)",
            x=(1, 2, 4),
            W=(2, 2, 2),
            o=offsets(1, 2, 4),
            oracle=lambda x, W, o: deform_conv_1d(x, W, o),
        ),
    ],
    ids=repr,
)
def test_forms_beyond_the_kernel(case, tmp_path):
    check_gradients(case, tmp_path)


def deform_conv_1d(x, weights, offset):
    places = torch.arange(2)[:, None] + torch.arange(4) - 1 + offset
    shares = (1 - (places[..., None] - torch.arange(4)).abs()).relu()
    return torch.einsum("nci,nkoi,mck->nmo", x, shares, weights)


@pytest.mark.parametrize("padding", PADDINGS)
def test_a_grid_on_the_pixels_follows_pytorch(padding, tmp_path):
    grid = np.float32(list(itertools.product([-1, 0, 1], repeat=2))).reshape(1, 3, 3, 2)
    check_gradients(grid_sample("linear", padding, 1, x=(1, 2, 3, 3), grid=grid), tmp_path)


def test_an_infinite_grid_reads_zeros(tmp_path):
    case = grid_sample("linear", "zeros", 0)
    artifacts = generate(case.model(), tmp_path, "--requires-grad", "x", "grid")
    results = artifacts.run({"grid": np.full_like(case.variables["grid"], np.inf)})
    assert not any(result.any() for result in results.values())


def test_boxes_get_a_gradient(tmp_path):
    case = kernel(
        "y = RoiAlign<output_height=2, output_width=2, sampling_ratio=2>(x, boxes, images)",
        x=(1, 2, 5, 6),
        boxes=np.float32([[0.7, 0.9, 4.4, 3.9]]),
        images=np.array([0]),
    )
    check_gradients(case, tmp_path)


@pytest.mark.parametrize("mode", ["avg", "max"])
def test_no_regions(mode, tmp_path):
    case = kernel(
        f'pooled = RoiAlign<mode="{mode}">(x, boxes, images)\ny = ReduceSum(pooled)',
        x=(1, 2, 3, 3),
        boxes=np.float32([[0.2, 0.1, 2.3, 2.6]]),
        images=np.array([0]),
    )
    artifacts = generate(case.model(symbolic=True), tmp_path, "--requires-grad", "x")
    feeds = case.variables | {"boxes": np.zeros((0, 4), np.float32), "images": np.zeros(0, int)}
    assert_close(artifacts.run(feeds)["x_grad"], np.zeros((1, 2, 3, 3)))


def test_nearest_rounds_halves_like_the_kernel(tmp_path):
    grid = np.float32(list(itertools.product(np.arange(-8, 9) / 4, repeat=2)))[None, None]
    for padding in PADDINGS:
        case = grid_sample("nearest", padding, 0, x=(1, 1, 4, 4), grid=grid)
        check_forward(case, tmp_path / padding)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(
    "case",
    [
        grid_sample("cubic", "reflection", 0),
        DEFORM_CONV,
        stft((2, 14, 1), window=8),
        roi_align("avg"),
        roi_align("max"),
        max_roi_pool(0.5),
    ],
    ids=repr,
)
def test_other_float_types(case, dtype, tmp_path):
    check_in_dtype(case, dtype, tmp_path)


IMAGE = (1, 2, 3, 3)
CONV = {"x": IMAGE, "W": (2, 2, 2, 2), "o": (1, 8, 2, 2)}
REGIONS = {"x": IMAGE, "r": Fixed(BOXES), "i": [0] * 5}


@pytest.mark.parametrize(
    ("nodes", "inputs", "reason"),
    [
        ('y = GridSample<mode="quintic">(x, g)', {"x": IMAGE, "g": (1, 2, 2, 2)}, "quintic"),
        ("y = DeformConv<offset_group=0>(x, W, o)", CONV, "offset_group"),
        ("y = DeformConv<group=2>(x, W, o)", CONV, "group"),
        ("y = DeformConv<pads=[1,1,1,1]>(x, W, o)", CONV, "must have the shape"),
        ("y = STFT(x, s, w)", {"x": (1, 8, 1), "s": Fixed(np.array(0)), "w": (4,)}, "frame_step"),
        ('y = RoiAlign<mode="median">(x, r, i)', REGIONS, "median"),
        ("y = RoiAlign<sampling_ratio=99999999999>(x, r, i)", REGIONS, "sampling_ratio"),
    ],
)
def test_refusals(nodes, inputs, reason, tmp_path):
    assert reason in refusal_of(nodes, tmp_path, **inputs)
