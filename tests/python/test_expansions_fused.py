"""onnxruntime's fused activations, products and normalizations against its kernels."""

import numpy as np
import pytest
from expansion_support import (
    check_expansion,
    check_forward,
    check_in_dtype,
    covered_by,
    int32,
    kernel,
    refusal_of,
)

TOKENS = (2, 3, 4)


def fused(node, outputs="y", **inputs):
    return kernel(f"{outputs} = com.microsoft.{node}", outputs=outputs, **inputs)


def gemm(activation, parameters=""):
    attributes = f'activation="{activation}"{parameters}, transB=1, alpha=0.5, beta=2.0'
    return fused(f"FusedGemm<{attributes}>(a, B, C)", a=(2, 3), B=(4, 3), C=(4,))


def conv(activation, parameters=""):
    return fused(
        f'FusedConv<activation="{activation}"{parameters}, pads=[1,0,0,0], group=2>(x, W, B, z)',
        x=(1, 2, 2, 3),
        W=(2, 1, 2, 2),
        B=(2,),
        z=(1, 2, 2, 2),
    )


def embedding(names, **inputs):
    return kernel(
        f"y, lengths, sum = com.microsoft.EmbedLayerNormalization({names})",
        outputs="y sum",
        ids=int32([[1, 4, 1], [0, 2, 3]]),
        Words=(5, 4),
        Places=(6, 4),
        G=(4,),
        B=(4,),
        **inputs,
    )


EMBEDDINGS = [
    embedding("ids, , Words, Places, , G, B"),
    embedding(
        "ids, segments, Words, Places, Segments, G, B, mask, places",
        segments=int32([[0, 0, 1], [0, 1, 1]]),
        Segments=(2, 4),
        mask=int32([[1, 1, 0], [1, 1, 1]]),
        places=int32([[5, 2, 2]]),
    ),
]
NORMS = [
    fused(
        "SkipLayerNormalization<epsilon=0.1>(x, s, G, B, Bias)",
        "y, , , sum",
        x=TOKENS,
        s=TOKENS,
        G=(4,),
        B=(4,),
        Bias=(4,),
    ),
    fused(
        "SkipSimplifiedLayerNormalization(x, s, G, Bias)",
        "y, , , sum",
        x=TOKENS,
        s=TOKENS,
        G=(4,),
        Bias=(4,),
    ),
    kernel("y = SimplifiedLayerNormalization<axis=1, epsilon=0.1>(x, G)", x=TOKENS, G=(3, 4)),
    EMBEDDINGS[1],
]
SCALED_PRODUCT = fused("FusedMatMul<alpha=0.5, transA=1, transB=1>(a, b)", a=TOKENS, b=(5, 3))
QUICK_GELU = fused("QuickGelu<alpha=1.2>(x)", x=TOKENS)
FAST_GELU = fused("FastGelu(x, B)", x=TOKENS, B=(4,))
CASES = [
    fused("Gelu(x)", x=TOKENS),
    fused("BiasGelu(x, B)", x=TOKENS, B=(4,)),
    fused("FastGelu(x)", x=TOKENS),
    FAST_GELU,
    fused("QuickGelu(x)", x=TOKENS),
    QUICK_GELU,
    SCALED_PRODUCT,
    fused("FusedMatMul<transA=1>(a, b)", a=(3,), b=TOKENS),
    fused("FusedMatMul<transBatchA=1>(a, b)", a=(4, 2, 3, 2), b=(2, 3, 2, 5)),
    fused("FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(a, b)", a=TOKENS, b=(5, 3, 4)),
    *(gemm(name) for name in ("Relu", "Tanh", "Sigmoid", "Softplus", "Softsign")),
    *(gemm(name, ", activation_alpha=0.3") for name in ("LeakyRelu", "Elu", "ThresholdedRelu")),
    *(
        gemm(name, ", activation_alpha=0.3, activation_beta=0.6")
        for name in ("HardSigmoid", "ScaledTanh", "ParametricSoftplus")
    ),
    gemm("Selu", ", activation_alpha=1.5, activation_gamma=1.1"),
    *(conv(name) for name in ("Relu", "Tanh", "Sigmoid")),
    conv("LeakyRelu", ", activation_params=[0.2]"),
    conv("Clip", ", activation_params=[-0.5, 1.0]"),
    conv("HardSigmoid", ", activation_params=[0.3, 0.4]"),
    fused("FusedConv<strides=[2]>(x, W)", x=(1, 2, 5), W=(3, 2, 2)),
    kernel("y, s = com.microsoft.CausalConvWithState(x, W)", x=(2, 2, 4), W=(2, 1, 3)),
    kernel(
        'y, s = com.microsoft.CausalConvWithState<activation="silu", dilation=2>(x, W, B, past)',
        outputs="y, s",
        x=(2, 2, 3),
        W=(2, 1, 3),
        B=(2,),
        past=(2, 2, 4),
    ),
    *NORMS,
    fused("SkipLayerNormalization(x, s, G)", x=TOKENS, s=(3, 4), G=(4,)),
    fused("SkipSimplifiedLayerNormalization(x, s, G)", x=(3, 4), s=(3, 4), G=(4,)),
    kernel("y = SimplifiedLayerNormalization(x, G)", x=TOKENS, G=(4,)),
    EMBEDDINGS[0],
]
COVERED = covered_by(CASES)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_matches_the_kernel(case, tmp_path):
    check_expansion(case, tmp_path)


@pytest.mark.parametrize("case", EMBEDDINGS, ids=repr)
def test_mask_index(case, tmp_path):
    check_forward(case, tmp_path, extra_outputs=["lengths"])


@pytest.mark.parametrize(
    "case",
    [
        fused("SkipLayerNormalization(x, s, G)", "y, mean, inverse", x=TOKENS, s=TOKENS, G=(4,)),
        fused(
            "SkipSimplifiedLayerNormalization(x, s, G)",
            "y, mean, inverse",
            x=TOKENS,
            s=TOKENS,
            G=(4,),
        ),
        kernel(
            "y, inverse = SimplifiedLayerNormalization(x, G)", outputs="y inverse", x=TOKENS, G=(4,)
        ),
    ],
    ids=repr,
)
def test_statistics(case, tmp_path):
    check_expansion(case, tmp_path)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize(
    "case", [*NORMS, SCALED_PRODUCT, QUICK_GELU, FAST_GELU, gemm("Softplus")], ids=repr
)
def test_other_float_types(case, dtype, tmp_path):
    check_in_dtype(case, dtype, tmp_path)


@pytest.mark.parametrize(
    ("node", "reason"),
    [
        ("Gelu<approximate=1>(x)", "approximate"),
        ("Gelu(x, x)", "index 1"),
        ("BiasGelu(x)", "B is missing"),
        ("FastGelu(x, x)", "rank 1"),
        ("FusedMatMul<transBatchA=1>(x, x)", "transBatch"),
        ('FusedGemm<activation="Wobble">(x, x)', "Wobble"),
        ("QuickGelu<alpha=1>(x)", "wrong type"),
        ("SkipLayerNormalization(x, x)", "gamma"),
        ("EmbedLayerNormalization(x)", "word_embedding"),
    ],
)
def test_refusals(node, reason, tmp_path):
    assert reason in refusal_of(f"y = com.microsoft.{node}", tmp_path, x=(2, 2))
