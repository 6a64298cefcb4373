"""Each operator that onnxruntime's quantizers write, in files that they wrote.

The oracle for values is the quantized file on onnxruntime, and that for gradients is finite
differences on the float model.
"""

import numpy as np
import onnx
import pytest
from expansion_support import int32, kernel
from generated_sets import generate
from gradient_oracles import Fixed
from model_runs import assert_close, run
from model_structure import check_shapes, check_structure, operators_in
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from ort_training import Job, needs_runtime, run_jobs
from support import normal


def weight(*shape, seed=1):
    return Fixed(normal(*shape, seed=seed) / 2)


def exact_weight(*shape):
    """One that a scale for the whole tensor does not round, since steps would add up the errors."""
    levels = np.round(16 * normal(*shape)).clip(-64, 64)
    levels.flat[0] = 64
    return Fixed(levels / 64)


def lstm(direction, count, outputs="y"):
    return kernel(
        f'{outputs} = LSTM<hidden_size=3, direction="{direction}">(x, W, R, B, , h)',
        x=(4, 1, 2),
        W=exact_weight(count, 12, 2),
        R=exact_weight(count, 12, 3),
        B=weight(count, 24),
        h=weight(count, 1, 3),
    )


def after_conv(nodes, **inputs):
    """The quantizer leaves some operators alone unless their input is quantized already."""
    return kernel(
        f"c = Conv(x, W, B)\n{nodes}", x=IMAGE, W=weight(2, 2, 1, 1), B=weight(2), **inputs
    )


IMAGE = (2, 2, 3, 4)
# The float nodes, by the operator that takes their place.
STATIC = [
    ("QLinearAdd", kernel("y = Add(x, B)", x=(2, 3), B=weight(3))),
    ("QLinearMul", kernel("y = Mul(x, z)", x=(2, 3), z=(2, 1))),
    ("QLinearSigmoid", kernel("y = Sigmoid(x)", x=(2, 3))),
    ("QLinearLeakyRelu", kernel("y = LeakyRelu<alpha=0.3>(x)", x=(2, 3))),
    ("QLinearSoftmax", kernel("y = Softmax<axis=1>(x)", x=(2, 3, 2))),
    ("QLinearSoftmax", kernel("y = Softmax<axis=1>(x)", x=(2, 3, 2), opset=12)),
    ("QLinearConcat", kernel("y = Concat<axis=1>(x, z, x)", x=(2, 3), z=(2, 1))),
    ("QLinearGlobalAveragePool", after_conv("y = GlobalAveragePool(c)")),
    ("QLinearAveragePool", after_conv("y = AveragePool<kernel_shape=[2,2], pads=[1,0,0,1]>(c)")),
    ("QLinearWhere", kernel("y = Where(c, x, z)", x=(2, 3), z=(3,), c=normal(2, 3) > 0)),
    ("QGemm", kernel("y = Gemm<transB=1>(x, W, B)", x=(2, 3), W=weight(4, 3), B=weight(4))),
    (
        "QGemm",
        kernel("y = Gemm<transA=1, alpha=0.5>(x, W, B)", x=(3, 2), W=weight(3, 4), B=weight(4)),
    ),
    ("QLinearMatMul", kernel("y = MatMul(x, W)", x=(2, 2, 3), W=weight(3, 4))),
    ("QLinearConv", after_conv("y = MaxPool<kernel_shape=[2,2]>(c)")),
    ("QLinearConv", after_conv("y = Pad(c, pads)", pads=[0, 0, 1, 0, 0, 0, 0, 2])),
    ("QLinearConv", after_conv("y = Resize(c, , scales)", scales=[1.0, 1.0, 2.0, 1.0])),
    ("QLinearConv", after_conv("a, b = Split<axis=1, num_outputs=2>(c)  y = Mul(a, b)")),
    (
        "QLinearConv",
        after_conv("f = Flatten(c)  t = Transpose(f)  y = Gather(t, i)", i=[0, 2, 0], opset=19),
    ),
]
DYNAMIC = [
    ("DynamicQuantizeLSTM", lstm("forward", 1)),
    ("DynamicQuantizeLSTM", lstm("bidirectional", 2)),
    ("DynamicQuantizeLSTM", lstm("reverse", 1, '"", "", y')),
    ("ConvInteger", after_conv("y = Tanh(c)")),
    (
        "QAttention",
        kernel(
            "y = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, W, B, mask)",
            x=(2, 3, 4),
            W=weight(4, 12),
            B=weight(12),
            mask=int32([[1, 1, 0], [1, 1, 1]]),
        ),
    ),
    (
        "QEmbedLayerNormalization",
        kernel(
            "e, n = com.microsoft.EmbedLayerNormalization(ids, kinds, W, P, S, G, B)\n"
            "y = Mul(e, x)",
            x=(2, 3, 4),
            ids=int32([[0, 4, 2], [1, 1, 3]]),
            kinds=int32([[0, 0, 1], [0, 1, 1]]),
            W=weight(5, 4),
            P=weight(3, 4),
            S=weight(2, 4),
            G=weight(4),
            B=weight(4, seed=2),
        ),
    ),
]
COVERED = {f"com.microsoft.{name}" for name, _ in STATIC + DYNAMIC}
# A few steps of 8 bits: for gradients against the float model, and values against the kernels.
ROUNDING = 0.05
ONE_STEP = 2 / 255


class Calibration(quantization.CalibrationDataReader):
    """Ranges that are wider than the test's data, so that nothing saturates."""

    def __init__(self, case):
        self.batches = (
            case.data | {name: scale * value for name, value in case.variables.items()}
            for scale in (1.1, 1, -1.1)
        )

    def get_next(self):
        return next(self.batches, None)


def quantized(case, folder, mode, per_channel=False):
    """The path of the case's nodes, quantized."""
    model = case.forward_model()
    (y,) = case.expected.outputs
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", 1, y.shape))
    folder.mkdir(exist_ok=True)
    source, result = folder / "float.onnx", folder / "quantized.onnx"
    onnx.save(model, source)
    # Wider signed weights overflow in the integer kernels of some processors.
    options = {"per_channel": per_channel, "reduce_range": True}
    extra = {"ForceQuantizeNoInputCheck": True, "DefaultTensorType": onnx.TensorProto.FLOAT}
    if mode == "dynamic":
        quantization.quantize_dynamic(source, result, extra_options=extra, **options)
    else:
        options["quant_format"] = QuantFormat.QDQ if mode == "qdq" else QuantFormat.QOperator
        options["activation_type"] = QuantType.QInt8 if mode == "signed" else QuantType.QUInt8
        quantization.quantize_static(
            source, result, Calibration(case), extra_options=extra, **options
        )
    return result


@pytest.mark.parametrize(
    ("operator", "case", "mode", "per_channel"),
    [
        *(
            (*entry, mode, mode != "unsigned")
            for entry in STATIC
            for mode in ("unsigned", "signed", "qdq")
        ),
        *((*entry, "dynamic", per_channel) for entry in DYNAMIC for per_channel in (False, True)),
    ],
    ids=repr,
)
def test_values_and_gradients(operator, case, mode, per_channel, tmp_path):
    path = quantized(case, tmp_path, mode, per_channel)
    assert mode == "qdq" or operator in {node.op_type for node in onnx.load(path).graph.node}
    options = ["--loss", "mse", "--requires-grad", *case.variables, "--additional-output", "y"]
    artifacts = generate(path, tmp_path, *options)
    check_structure(artifacts.path("training"))
    feeds = case.variables | case.data
    y = run(path, feeds, optimize=False)["y"]
    # This target makes the output's gradient the case's weighting.
    feeds["target"] = y - case.expected.weightings[0] * np.float32(y.size / 2)
    for results in (check_shapes(artifacts.model("training"), feeds), artifacts.run(feeds)):
        assert_close(results["y"], y, 1e-4 if mode == "dynamic" else ONE_STEP)
        for name, gradient in case.expected.gradients.items():
            assert_close(results[f"{name}_grad"], gradient, ROUNDING, name)


@pytest.mark.parametrize("case", [DYNAMIC[1][1], DYNAMIC[4][1]], ids=repr)
def test_only_the_float_weights_train(case, tmp_path):
    path = quantized(case, tmp_path, "dynamic", per_channel=True)
    assert set(generate(path, tmp_path, "--loss", "mse").checkpoint) == {"B", "h"} & {
        *case.constants
    }


@needs_runtime
def test_on_the_training_runtime(tmp_path):
    jobs = []
    for index, (case, mode) in enumerate(
        [(case, mode) for _, case in STATIC for mode in ("unsigned", "signed", "qdq")]
        + [(case, "dynamic") for _, case in DYNAMIC]
    ):
        folder = tmp_path / str(index)
        model = onnx.load(quantized(case, folder, mode))
        y = run(model, case.variables | case.data, optimize=False)["y"]
        model.graph.initializer.append(onnx.numpy_helper.from_array(case.variables["x"], "x"))
        artifacts = generate(model, folder, "--loss", "mse", "--requires-grad", "x", target="ort")
        target = y - case.expected.weightings[0] * np.float32(y.size / 2)
        jobs.append((case, Job(artifacts, case.variables | case.data | {"target": target})))
    run_jobs(job for _, job in jobs)
    for case, job in jobs:
        assert_close(job.results()["x_grad"], case.expected.gradients["x"], ROUNDING, repr(case))


def test_convolution_with_channels_last(tmp_path):
    case = after_conv("y = Identity(c)")
    path = quantized(case, tmp_path, "unsigned")
    model = onnx.load(path)
    (conv,) = (node for node in model.graph.node if node.op_type == "QLinearConv")
    conv.domain = "com.microsoft"
    conv.attribute.append(onnx.helper.make_attribute("channels_last", 1))
    model.graph.node.extend(
        [
            onnx.helper.make_node("Transpose", [conv.input[0]], ["before"], perm=[0, 2, 3, 1]),
            onnx.helper.make_node("Transpose", ["after"], [conv.output[0]], perm=[0, 3, 1, 2]),
        ]
    )
    conv.input[0], conv.output[0] = "before", "after"
    feeds = case.variables | {"target": run(path, case.variables)["y"]}
    options = ["--loss", "mse", "--requires-grad", "x", "--additional-output", "y"]
    artifacts = generate(model, tmp_path, *options)
    assert "Conv" in operators_in(artifacts.model("training"))
    assert_close(artifacts.run(feeds)["y"], feeds["target"], ONE_STEP)
