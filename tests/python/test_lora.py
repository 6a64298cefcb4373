"""--lora on each form of a product. The oracle is PyTorch, on the weight with the adapter added."""

import hashlib
from dataclasses import dataclass, field

import numpy as np
import onnx
import pytest
import torch
from generated_sets import generate, refusal, run_cli_on
from model_runs import assert_close, run
from model_structure import check_structure
from onnxruntime import quantization
from support import build_model, normal

RANK, ALPHA = 2, 3
OPTIONS = ["--loss", "mse", "--lora-rank", RANK, "--lora-alpha", ALPHA]
LEVELS = np.random.default_rng(0).integers(-100, 100, (4, 5)).astype(np.int8)
SCALES = np.linspace(0.01, 0.02, 5, dtype=np.float32)


@dataclass
class Form:
    """Nodes from x and W to y, and the same as a function of x and the matrix [inputs, outputs]."""

    nodes: str
    formula: object
    x: tuple = (3, 4)
    stored: np.ndarray = field(default_factory=lambda: normal(4, 5))
    transposed: bool = False
    matrix: np.ndarray | None = None
    others: dict = field(default_factory=dict)

    def model(self):
        graph = f"form (float[{', '.join(map(str, self.x))}] x) => (y) {{ {self.nodes} }}"
        return build_model(graph, {"W": self.stored} | self.others)

    def expected(self, a, b):
        """The inputs, then the output and the gradients of A and B."""
        stored = self.stored.T if self.transposed else self.stored
        matrix, x = stored if self.matrix is None else self.matrix, normal(*self.x, seed=1)
        a, b = (torch.tensor(factor, dtype=torch.float64, requires_grad=True) for factor in (a, b))
        y = self.formula(torch.tensor(x).double(), torch.tensor(matrix) + ALPHA / RANK * a @ b)
        target = normal(*y.shape, seed=2)
        ((y - torch.tensor(target)) ** 2).mean().backward()
        return {"x": x, "target": target}, y.detach().numpy(), a.grad.numpy(), b.grad.numpy()


def attention(x, w):
    q, k, v = (x @ w).chunk(3, -1)
    return torch.softmax(q @ k.mT / q.shape[-1] ** 0.5, -1) @ v


BY_OUTPUT = {"stored": normal(5, 4), "transposed": True}
FORMS = {
    "matmul": Form("y = MatMul(x, W)", torch.matmul, x=(2, 3, 4)),
    "vector": Form("y = MatMul(x, W)", torch.matmul, x=(4,)),
    "left": Form("y = MatMul(W, x)", lambda x, w: w.T @ x, x=(2, 4, 3), **BY_OUTPUT),
    "transpose": Form("t = Transpose(W) y = MatMul(x, t)", torch.matmul, **BY_OUTPUT),
    "cast": Form(
        "c = Cast<to=1>(W) y = MatMul(x, c)", torch.matmul, stored=normal(4, 5, dtype=np.float16)
    ),
    "gemm": Form(
        "y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, W, C)",
        lambda x, w: 0.5 * x.T @ w + 2,
        x=(4, 3),
        others={"C": np.ones(5, np.float32)},
        **BY_OUTPUT,
    ),
    "gemm_left": Form("y = Gemm<transA=1, transB=1>(W, x)", lambda x, w: w.T @ x.T),
    "tied": Form(
        "h = MatMul(x, W) r = Tanh(h) y = Gemm<transB=1>(r, W)",
        lambda x, w: torch.tanh(x @ w) @ w.T,
    ),
    "tied_left": Form(
        "h = MatMul(x, W) r = Transpose(h) y = MatMul(W, r)", lambda x, w: w @ (x @ w).T
    ),
    "loop": Form(
        """y = Loop<body = step (int64 i, bool go, float[3, 4] h) => (bool on, float[3, 4] next) {
            on = Identity(go) p = MatMul(h, W) next = Tanh(p) }>(two, , x)""",
        lambda x, w: torch.tanh(torch.tanh(x @ w) @ w),
        stored=normal(4, 4),
        others={"two": np.array(2)},
    ),
    "fused_matmul": Form(
        "y = com.microsoft.FusedMatMul<transB=1, alpha=0.25>(x, W)",
        lambda x, w: 0.25 * x @ w,
        **BY_OUTPUT,
    ),
    "fused_gemm": Form(
        'y = com.microsoft.FusedGemm<activation="Tanh">(x, W)', lambda x, w: torch.tanh(x @ w)
    ),
    "attention": Form(
        "y = com.microsoft.Attention<num_heads=1>(x, W)",
        attention,
        x=(2, 3, 4),
        stored=normal(4, 6) / 2,
    ),
    "dequantize": Form(
        "d = DequantizeLinear<axis=1>(W, S) y = MatMul(x, d)",
        torch.matmul,
        stored=LEVELS,
        matrix=LEVELS * SCALES,
        others={"S": SCALES},
    ),
}


def trained_adapter(artifacts, name="W"):
    """Values for A and B; at the initial B of zero, the gradient of A would be zero."""
    names = [f"{name}.lora_A", f"{name}.lora_B"]
    return {name: normal(*artifacts.checkpoint[name].shape, seed=3) / 2 for name in names}


@pytest.mark.parametrize("name", FORMS)
def test_output_and_gradients(name, tmp_path):
    form = FORMS[name]
    artifacts = generate(
        form.model(), tmp_path, *OPTIONS, "--lora", "W", "--additional-output", "y"
    )
    check_structure(artifacts.path("training"))
    assert sorted(artifacts.checkpoint) == ["W.lora_A", "W.lora_B"]
    adapter = trained_adapter(artifacts)
    feeds, y, a_grad, b_grad = form.expected(*adapter.values())
    # Unoptimized, as onnxruntime would quantize the input of a product with a quantized weight.
    results = artifacts.run(feeds | adapter, optimize=False)
    assert_close(results["y"], y)
    assert_close(results["W.lora_A_grad"], a_grad)
    assert_close(results["W.lora_B_grad"], b_grad)
    assert_close(artifacts.run(feeds | adapter, "eval", optimize=False)["y"], y)


def two_layers(element="float", dtype=np.float32):
    return build_model(
        f"""mlp ({element}[batch, 64] x) => ({element}[batch, 3] y) {{
            p = MatMul(x, "fc1.weight") h = Add(p, "fc1.bias") r = Tanh(h)
            y = MatMul(r, "fc2.weight") unused = MatMul(x, "probe.weight") }}""",
        {
            "fc1.weight": normal(64, 8, dtype=dtype) / 8,
            "fc1.bias": normal(8, dtype=dtype),
            "fc2.weight": normal(8, 3, dtype=dtype),
            "probe.weight": normal(64, 2, dtype=dtype),
        },
    )


FEEDS = {"x": normal(5, 64), "target": normal(5, 3)}


def trainable(artifacts):
    return [entry["name"] for entry in artifacts.manifest["parameters"]["trainable"]]


def test_starts_as_the_original_model(tmp_path):
    artifacts = generate(two_layers(), tmp_path, "--loss", "mse", "--lora", "fc*")
    assert artifacts.manifest["lora"] == {"rank": 8, "alpha": 16, "seed": 0}
    assert trainable(artifacts) == [f"fc{i}.weight.lora_{side}" for i in "12" for side in "AB"]
    a, b = (artifacts.checkpoint[f"fc1.weight.lora_{side}"] for side in "AB")
    assert (a.shape, b.shape) == ((64, 8), (8, 8))
    assert not b.any()
    assert -1 / 8 < a.min() < -0.12 and 0.12 < a.max() < 1 / 8 and abs(a.mean()) < 0.01
    y = run(two_layers(), FEEDS)["y"]
    assert_close(artifacts.run(FEEDS)["loss"], np.mean((y - FEEDS["target"]) ** 2))


def test_initial_values_follow_from_the_seed_and_the_name_alone(tmp_path):
    def initial(*options):
        artifacts = generate(two_layers(), tmp_path, "--loss", "mse", "--lora", *options)
        return hashlib.sha256(artifacts.checkpoint["fc2.weight.lora_A"]).hexdigest()[:16]

    # Recorded, so that a platform or a change that gives other values is noticed.
    assert initial("fc2.weight") == initial("fc*", "--seed", 0) == "b723595c84972190"
    assert len({initial("fc*", "--seed", seed) for seed in (0, 1, 2**32)}) == 3


def test_other_lists_apply_too(tmp_path):
    options = ["--lora", "fc*", "--requires-grad", "*.bias", "--frozen", "fc1*.lora_A"]
    assert trainable(generate(two_layers(), tmp_path, "--loss", "mse", *options)) == [
        "fc1.bias",
        "fc1.weight.lora_B",
        "fc2.weight.lora_A",
        "fc2.weight.lora_B",
    ]


def test_half_precision_model_gets_float32_adapters(tmp_path):
    options = [*OPTIONS, "--lora", "fc1.weight"]
    half = generate(two_layers("float16", np.float16), tmp_path / "half", *options)
    full = generate(two_layers(), tmp_path / "full", *options)
    adapter = trained_adapter(full, "fc1.weight")
    adapter["fc1.weight.lora_A"] /= 8
    results = half.run({k: v.astype(np.float16) for k, v in FEEDS.items()} | adapter)
    for name in adapter:
        assert results[f"{name}_grad"].dtype == np.float32
        assert_close(results[f"{name}_grad"], full.run(FEEDS | adapter)[f"{name}_grad"], 0.01)


def test_dynamically_quantized_weights(tmp_path):
    onnx.save(two_layers(), tmp_path / "float.onnx")
    path = tmp_path / "int8.onnx"
    quantization.quantize_dynamic(tmp_path / "float.onnx", path, reduce_range=True)
    quantized = generate(path, tmp_path / "int8", *OPTIONS, "--lora", "fc1.weight")
    full = generate(two_layers(), tmp_path / "float", *OPTIONS, "--lora", "fc1.weight")
    stored = {t.name: t.data_type for t in quantized.model("training").graph.initializer}
    assert stored["fc1.weight_quantized"] == onnx.TensorProto.INT8
    adapter = {name: value / 4 for name, value in trained_adapter(full, "fc1.weight").items()}
    renamed = {name.replace("weight", "weight_quantized"): v for name, v in adapter.items()}
    expected, results = full.run(FEEDS | adapter), quantized.run(FEEDS | renamed)
    for name, new_name in zip(adapter, renamed, strict=True):
        assert_close(results[f"{new_name}_grad"], expected[f"{name}_grad"], 0.1)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [
        ("fc", "try '*fc*'"),
        ("fc1.wieght", "Did you mean 'fc1.weight'"),
        ("*.bias", "matches no weight matrix of a MatMul or Gemm, only 'fc1.bias'"),
        ("probe.*", "--lora: the loss depends on no parameter that 'probe.*' matches"),
    ],
)
def test_refused_patterns(pattern, message, tmp_path):
    assert message in refusal(two_layers(), tmp_path, "--loss", "mse", "--lora", "fc*", pattern)


def test_name_clash_is_refused(tmp_path):
    model = two_layers()
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(2), "fc1.weight.lora_B"))
    assert "'fc1.weight.lora_B' already" in refusal(model, tmp_path, *OPTIONS, "--lora", "fc*")


@pytest.mark.parametrize(
    "options", ["--lora fc* --lora-rank 0", "--lora fc* --lora-alpha 0", "--lora-rank 4"]
)
def test_bad_options(options, tmp_path):
    process = run_cli_on(two_layers(), tmp_path, "--loss", "mse", *options.split())
    assert process.returncode == 2
    assert options.split()[-2] in process.stderr
