"""The operators of ai.onnx.ml against onnxruntime's kernels."""

import numpy as np
import onnx
import pytest
import torch
from expansion_support import check_expansion, covered_by, refusal_of
from generated_sets import generate
from gradient_oracles import Case, check_gradients
from model_runs import assert_close, run
from model_structure import check_shapes, declared_shape, operators_in
from support import build_model, normal, uniform

import onnxgrad

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]


def with_ml(model):
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    return model


class MlCase(Case):
    def __init__(self, nodes, **arguments):
        super().__init__(nodes.replace("@", "ai.onnx.ml."), oracle="onnxruntime", **arguments)

    def _model(self, *arguments, **keywords):
        return with_ml(super()._model(*arguments, **keywords))


def floats(count, seed=0):
    return str([round(float(number), 2) for number in uniform(0.05, 0.3, count, seed=seed)])


def weights(scores, transform):
    return (
        f"coefficients={floats(3 * scores)}, intercepts={floats(scores)}, "
        f'post_transform="{transform}"'
    )


def support_vectors(kernel, count):
    return (
        f'kernel_type="{kernel}", kernel_params=[0.7, 0.4, 3.0], '
        f"support_vectors={(normal(3 * count).astype(float)).round(2).tolist()}"
    )


def svm_classifier(kernel, counts, more=""):
    classes = len(counts)
    coefficients = normal((classes - 1) * sum(counts)).astype(float).round(2).tolist()
    return (
        f"SVMClassifier<{support_vectors(kernel, sum(counts))}, vectors_per_class={counts}, "
        f"coefficients={coefficients}, rho={floats(classes * (classes - 1) // 2)}, "
        f"classlabels_ints={list(range(5, 5 + classes))}{more}>"
    )


# With these, all scores lie where the probit is defined, and below where onnxruntime's is noisy.
SMALL = uniform(0.05, 0.3, 4, 3)
CLASSIFIERS = [
    *(f"LinearClassifier<{weights(3, t)}, classlabels_ints=[7, 2, 5]>" for t in TRANSFORMS),
    *(f'LinearClassifier<{weights(1, t)}, classlabels_strings=["a", "b"]>' for t in TRANSFORMS[:4]),
    svm_classifier("RBF", [2, 1]),
    svm_classifier("POLY", [1, 2, 2]),
    svm_classifier("LINEAR", [1, 2, 1, 2], ', post_transform="SOFTMAX"'),
]
CASES = [
    MlCase("y = @Scaler<offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, 1.5]>(x)", x=(2, 3)),
    MlCase("y = @Scaler<offset=[1.0], scale=[0.5]>(x)", x=(3,)),
    MlCase("y = @Scaler<offset=[1.0], scale=[0.5]>(x)", x=(2, 2, 3), dtype=np.float64),
    MlCase(
        "m = Mul(x, keep)  y = @Imputer<imputed_value_floats=[4.0, 5.0, 6.0]>(m)",
        x=(2, 3),
        keep=[[1.0, 0.0, 1.0], [0.0, 1.0, 0.0]],
    ),
    MlCase(
        "m = Add(x, gaps)  y = @Imputer<imputed_value_floats=[4.0], replaced_value_float=nan>(m)",
        x=(2, 3),
        gaps=[0.0, np.nan, 0.0],
    ),
    *(
        MlCase(
            f'm = Mul(x, keep)  y = @Normalizer<norm="{norm}">(m)',
            x=np.array([[1, -3, 2], [-1, -2, -4], [1, 2, 3]], np.float32),
            keep=[[1.0], [1.0], [0.0]],
        )
        for norm in ("MAX", "L1", "L2")
    ),
    *(
        MlCase("y = @ArrayFeatureExtractor(x, i)", x=shape, i=np.array([[0, 2], [2, 1]]))
        for shape in [(3,), (2, 3), (2, 2, 3)]
    ),
    MlCase(
        "y = @FeatureVectorizer<inputdimensions=[2, 5, 1]>(a, b, c)",
        a=(2, 3),
        b=(2, 2, 2),
        c=(2, 1),
    ),
    MlCase("y = @FeatureVectorizer<inputdimensions=[3]>(x)", x=(3,)),
    *(MlCase(f"label, y = @{node}(x)", x=SMALL) for node in CLASSIFIERS),
    *(
        MlCase(
            f"y = @LinearRegressor<{weights(targets, transform)}, targets={targets}>(x)", x=SMALL
        )
        for targets in (1, 2)
        for transform in TRANSFORMS
    ),
    MlCase(f"y = @LinearRegressor<coefficients={floats(3)}>(x)", x=(3,)),
    *(
        MlCase(
            f"y = @SVMRegressor<{support_vectors(kernel, 2)}, n_supports=2, "
            "coefficients=[0.5, -1.5], rho=[0.3]>(x)",
            x=SMALL,
        )
        for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ),
]
COVERED = {name for name in covered_by(CASES) if name.startswith("ai.onnx.ml.")}


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_matches_the_kernel(case, tmp_path):
    check_expansion(case, tmp_path)


TREE = (
    "nodes_treeids=[0, 0, 0], nodes_nodeids=[0, 1, 2], nodes_featureids=[0, 0, 0], "
    'nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values=[0.0, 0.0, 0.0], '
    "nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0], "
    "$_treeids=[0, 0], $_nodeids=[1, 2], $_ids=[0, 1], $_weights=[0.5, 0.75]"
)
TREE_REGRESSOR = f"TreeEnsembleRegressor<{TREE.replace('$', 'target')}, n_targets=2>"
WITH_PROBABILITIES = svm_classifier("RBF", [2, 1], ", prob_a=[-1.0], prob_b=[0.1]")
FEEDS = {
    "x": 3 * normal(40, 3),
    "i": np.arange(120).reshape(40, 3) % 5,
    "s": np.array([["a", "b", "c"]] * 40, object),
}
# Each of these can be spelled in ai.onnx.
SPELLED = [
    *(f"y, scores = {node}(x)" for node in CLASSIFIERS),
    "y = Binarizer<threshold=0.5>(x)",
    "y = Scaler<offset=[0.5], scale=[1.5]>(i)",
    "y = Imputer<imputed_value_int64s=[7, 8, 9], replaced_value_int64=2>(i)",
    "y = OneHotEncoder<cats_int64s=[3, 1]>(i)",
    "y = OneHotEncoder<cats_int64s=[-1, 0, 2]>(x)",
    "y = LabelEncoder<keys_int64s=[3, 1], values_floats=[0.5, 1.5], default_float=4.0>(i)",
    "y = LabelEncoder<keys_int64s=[3, 1], values_int64s=[8, 9]>(i)",
    'y = LabelEncoder<keys_int64s=[3, 1], values_strings=["p", "q"]>(i)',
    'y = CategoryMapper<cats_int64s=[3, 1], cats_strings=["p", "q"], default_string="r">(i)',
]
KEPT = [
    f"y = {TREE_REGRESSOR}(x)",
    f"l, y = TreeEnsembleClassifier<{TREE.replace('$', 'class')}, classlabels_int64s=[1, 2, 3]>(x)",
    f"l, y = {WITH_PROBABILITIES}(x)",
    'y = OneHotEncoder<cats_strings=["a", "c"]>(s)',
    'y = LabelEncoder<keys_strings=["a", "c"], values_int64s=[4, 5]>(s)',
    'y = CategoryMapper<cats_int64s=[3, 1], cats_strings=["a", "c"]>(s)',
]


@pytest.mark.parametrize("node", SPELLED + KEPT, ids=lambda node: node[:60])
def test_shapes_and_values_beside_the_gradient(node, tmp_path):
    graph = f"""g (float[n, 3] x, int64[n, 3] i, string[n, 3] s) => (float loss, y) {{
        {node.replace(" = ", " = ai.onnx.ml.", 1)}
        loss = ReduceSum<keepdims=0>(w)
    }}"""
    model = with_ml(build_model(graph, {"w": normal(2)}))
    expected = run(model, FEEDS)["y"]
    inferred = onnxgrad.infer_shapes(model)
    assert declared_shape(inferred.graph.output[1]) == ["n", *expected.shape[1:]]
    check_shapes(inferred, FEEDS)

    artifacts = generate(model, tmp_path, "--additional-output", "y")
    found = artifacts.run(FEEDS)["y"]
    assert found.dtype == expected.dtype
    (assert_close if found.dtype.kind == "f" else np.testing.assert_array_equal)(found, expected)
    is_kept = any("." in name for name in operators_in(artifacts.model("training")))
    assert is_kept == (node in KEPT)


@pytest.mark.parametrize(
    ("node", "columns"),
    [
        ("DictVectorizer<int64_vocabulary=[4, 2, 9]>", 3),
        ('CastMap<map_form="SPARSE", max_map=6>', 6),
    ],
)
def test_shapes_of_what_reads_a_map(node, columns):
    graph = f"g (map(int64, float) m) => (y) {{ y = ai.onnx.ml.{node}(m) }}"
    output = onnxgrad.infer_shapes(with_ml(build_model(graph))).graph.output[0]
    assert output.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
    assert declared_shape(output) == [1, columns]


def test_probit_is_smooth_at_one_half(tmp_path):
    node = 'y = @LinearRegressor<coefficients=[1.0], post_transform="PROBIT">(x)'
    case = MlCase(node, x=np.array([[0.5], [0.5001], [0.46], [0.56]], np.float32))
    case.oracle = lambda x: torch.special.ndtri(x)
    check_gradients(case, tmp_path)


def test_a_tree_is_flat(tmp_path):
    nodes = f"t = @{TREE_REGRESSOR}(x)  y = Mul(t, x)"
    case = MlCase(nodes, x=np.array([[-1, 2], [1, 3]], np.float32))
    artifacts = generate(case.model(), tmp_path, "--requires-grad", "x")
    assert_close(artifacts.run({})["x_grad"], case.expected.gradients["x"], case.tolerance)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (f"l, y = {WITH_PROBABILITIES}(x)", "prob_a"),
        ("y = Scaler<offset=[1.0, 2.0], scale=[1.0, 2.0]>(x)", "2 numbers"),
        ("y = LinearRegressor<coefficients=[1.0, 2.0]>(x)", "2 features"),
        ("y = LinearRegressor<coefficients=[1.0, 2.0, 3.0], targets=0>(x)", "0 scores"),
        (f"l, y = LinearClassifier<{weights(3, 'NONE')}, classlabels_ints=[1]>(x)", "1 label"),
        (f"y = LinearRegressor<{weights(1, 'CUBIC')}>(x)", "CUBIC"),
    ],
)
def test_refusals(nodes, reason, tmp_path):
    nodes = nodes.replace(" = ", " = ai.onnx.ml.", 1)
    assert reason in refusal_of(nodes, tmp_path, x=(2, 3))
