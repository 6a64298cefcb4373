"""com.microsoft's MoE and QMoE, against onnxruntime's kernels."""

import numpy as np
import pytest
from expansion_support import check_expansion, check_in_dtype, covered_by, kernel, refusal_of
from gradient_oracles import Fixed
from support import normal

# No token chooses the last expert, and no step of a finite difference changes a choice.
SCORES = np.array([[1, 0.5, 0, -2], [0, 1, 0.4, -1], [0.7, -0.5, 1.5, -3]], np.float32)
GATED = 'activation_type="swiglu", swiglu_fusion=1'
NORMALIZED = "normalize_routing_weights=1"


def of_floats(attributes, x=(3, 4), inputs="x, p, W1, B1, W2, B2"):
    outputs = 4 if "swiglu" in attributes else 2
    weights = {"W1": (4, outputs, 4), "B1": (4, outputs), "W2": (4, 4, 2), "B2": (4, 4)}
    used = {name: shape for name, shape in weights.items() if name in inputs}
    return f"y = com.microsoft.MoE<{attributes}>({inputs})", {"x": x, "p": SCORES, **used}


def quantized(bits=4, block=16, zeros=False, attributes=NORMALIZED):
    random, width, inner = np.random.default_rng(0), 48, 16
    inputs = {"x": normal(3, width) / 2, "p": SCORES}
    for layer, (outputs, size) in enumerate([(2 * inner, width), (width, inner)], 1):
        blocks = (size // block,) if block else ()
        scales = random.uniform(0.3, 0.6, (4, outputs, *blocks)).astype(np.float32) / 2**bits
        levels = random.integers(0, 256, (4, outputs, size * bits // 8), np.uint8)
        inputs |= {f"W{layer}": Fixed(levels), f"S{layer}": Fixed(scales)}
        inputs[f"B{layer}"] = Fixed(normal(4, outputs) / 4)
        if zeros:
            shape = (4, outputs, -(-blocks[0] * bits // 8))
            inputs[f"Z{layer}"] = Fixed(random.integers(0, 256, shape, np.uint8))
    attributes += f", k=2, {GATED}, expert_weight_bits={bits}" + f", block_size={block}" * bool(
        block
    )
    names = "x, p, W1, S1, B1, W2, S2, B2" + ', "", "", "", Z1, Z2' * zeros
    return f"y = com.microsoft.QMoE<{attributes}>({names})", inputs


CASES = [
    kernel(nodes, **inputs)
    for nodes, inputs in [
        of_floats(f"k=2, {GATED}, {NORMALIZED}", x=(1, 3, 4)),
        of_floats(f"k=2, {GATED}, activation_alpha=1.702, activation_beta=1.0, swiglu_limit=1.0"),
        of_floats('k=1, activation_type="relu"', inputs='x, p, W1, "", W2'),
        of_floats('k=3, activation_type="gelu", activation_alpha=2.0'),
        of_floats('k=2, activation_type="silu", activation_alpha=2.0'),
        of_floats('k=2, activation_type="identity"'),
        quantized(),
        quantized(zeros=True),
        quantized(bits=2),
        quantized(block=0),
        quantized(bits=8, block=0),
    ]
]
COVERED = covered_by(CASES)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_output_and_gradients(case, tmp_path):
    check_expansion(case, tmp_path)


@pytest.mark.parametrize("case", [CASES[0], CASES[6]], ids=repr)
def test_float16_with_symbolic_shapes(case, tmp_path):
    check_in_dtype(case, np.float16, tmp_path)


@pytest.mark.parametrize(
    ("node", "message"),
    [
        (of_floats(f"k=2, {GATED}, use_sparse_mixer=1"), "'use_sparse_mixer'"),
        (of_floats('k=2, activation_type="swiglu", swiglu_fusion=2'), "'swiglu_fusion'"),
        (of_floats('k=2, activation_type="geglu"'), "'geglu'"),
        (of_floats("k=5"), "'k' exceeds"),
        (of_floats("k=2", inputs="x, p, W1, B1, W2, B2, W1"), "fc3_experts_weights"),
        (of_floats("k=2", inputs='x, p, W1, "", W1'), "[experts, outputs, inputs]"),
        (quantized(attributes="normalize_routing_weights=0"), "'normalize_routing_weights'"),
        (quantized(attributes=f'{NORMALIZED}, quant_type="fp4"'), "'quant_type'"),
        (quantized(attributes=f"{NORMALIZED}, weights_prepacked=1"), "'weights_prepacked'"),
        (quantized(bits=3), "'expert_weight_bits'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(node, message, tmp_path):
    assert message in refusal_of(node[0], tmp_path, **node[1])
