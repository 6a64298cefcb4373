"""Target standard with pinned dims, on compilers and on runtimes other than onnxruntime."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_mlir
import pytest
import torch
from generated_sets import generate
from model_runs import assert_close, run
from model_structure import check_structure
from onnx.reference import ReferenceEvaluator
from real_models import ARCHITECTURES, VOCABULARY, Classifier, Export
from support import build_model, normal
from torch import nn

KINDS = ("training", "eval", "optimizer")
# docs/runtimes.md names these.
UNAVOIDABLE = {"Cast from BOOL to FLOAT", "Cast from INT64 to FLOAT", "Cast from INT64 to BOOL"}


class RmsNormMlp(Classifier):
    axes = {0: "batch"}

    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(5, 8)
        self.scale = nn.Parameter(torch.ones(8))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        x = self.hidden(x).relu()
        return self.head(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.scale)

    def batch(self, batch, _):
        return {"x": torch.randn(batch, 5)}, torch.randint(3, (batch,))


TOKENS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 6))
MASK = np.array([[1, 1, 1, 1, 1, 0], [1, 1, 1, 1, 1, 1]])
CASES = {
    "mlp": (["--dim", "batch=4"], {"x": normal(4, 5), "labels": np.array([2, 0, -100, 1])}),
    "llama": (
        ["--dim", "batch=2", "sequence=6", "--lora", "*q_proj*", "*v_proj*", "--lora-rank", 2],
        {"input_ids": TOKENS, "attention_mask": MASK, "labels": np.where(MASK, TOKENS, -100)},
    ),
}


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """A function from a case and an exporter to the artifacts, and feeds for all their models."""

    @functools.cache
    def build_once(case, dynamo):
        folder = tmp_path_factory.mktemp(case)
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(ARCHITECTURES, "mlp", lambda: RmsNormMlp().eval())
            model = Export(case, dynamo, folder / "model.onnx").path
        options, data = CASES[case]
        artifacts = generate(model, folder, "--loss", "cross-entropy", *options)
        feeds = data | {"learning_rate": np.array(0.01, np.float32), "step": np.array(3)}
        for name, weight in artifacts.checkpoint.items():
            noise = normal(*weight.shape, seed=len(feeds))
            feeds[name] = weight + noise / 10  # Behind a zero lora_B, all gradients would be zero.
            feeds |= {f"{name}_grad": noise, f"{name}_exp_avg": noise / 2}
            feeds[f"{name}_exp_avg_sq"] = noise**2
        return artifacts, feeds

    return build_once


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_only_what_onnx_mlir_lists(build, case, dynamo):
    artifacts, _ = build(case, dynamo)
    for kind in KINDS:
        check_structure(artifacts.path(kind))
    found = {kind: onnx_mlir.unsupported(artifacts.model(kind)) for kind in KINDS}
    assert all(uses <= UNAVOIDABLE for uses in found.values()), found


def on_reference(path, feeds, _):
    return ReferenceEvaluator(onnx.load(path)).run(None, feeds)


def on_openvino(path, feeds, _):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "openvino_telemetry", None)  # Or the import reports itself.
        import openvino
    # Where the processor has bfloat16, OpenVINO would compute in that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return openvino.Core().compile_model(str(path), "CPU", settings)(feeds).to_tuple()


def on_iree(path, feeds, scratch):
    import iree.runtime

    tools = Path(sys.executable).parent
    source, program = scratch / f"{path.stem}.mlir", scratch / f"{path.stem}.vmfb"
    target = ["--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"]
    for command in (
        [tools / "iree-import-onnx", path, "-o", source],
        [
            tools / "iree-compile",
            source,
            "-o",
            program,
            *target,
            "--iree-llvmcpu-target-cpu=generic",
        ],
    ):
        process = subprocess.run(command, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stderr[:4000]
    module = iree.runtime.load_vm_flatbuffer(program.read_bytes(), driver="local-sync")
    results = module[path.stem.removesuffix("_model")](*feeds.values())
    return [np.array(r.to_host()) for r in (results if isinstance(results, tuple) else [results])]


@pytest.mark.parametrize("runtime", [on_reference, on_openvino, on_iree])
@pytest.mark.parametrize("case", CASES)
def test_results_match_onnxruntime(build, case, runtime, tmp_path):
    artifacts, feeds = build(case, True)
    for kind in ("training", "optimizer"):
        path, inputs = artifacts.path(kind), artifacts.model(kind).graph.input
        expected = run(path, feeds)
        results = runtime(path, {value.name: feeds[value.name] for value in inputs}, tmp_path)
        for (name, array), result in zip(expected.items(), results, strict=True):
            size = np.abs(array).max()
            assert size > 0, name
            assert_close(result / size, array / size, name=name)


GUARDED = """g (int64[n, t] input_ids, int64[n, t] attention_mask) => (float[n, t, 5] y) {
    e = Gather(table, input_ids)  y = MatMul(e, head) }"""
GOOD_BATCH = {"input_ids": [[1, 2, 3]], "attention_mask": [[1, 1, 1]], "labels": [[1, 2, 3]]}


@pytest.mark.parametrize(
    ("flags", "fault"),
    [
        ("cross-entropy", {"input_ids": [[1, 7, 3]]}),
        ("cross-entropy", {"input_ids": [[1, -8, 3]]}),
        ("cross-entropy", {"labels": [[1, 5, 3]]}),
        ("causal-lm --no-cache", {"attention_mask": [[0, 1, 1]]}),
        ("ctc", {"labels": [[1, 5, 3]]}),
        ("ctc", {"labels": [[1, 0, 3]]}),
    ],
)
def test_the_guards_hold_where_an_index_out_of_range_passes(flags, fault, tmp_path):
    model = build_model(GUARDED, {"table": normal(7, 4), "head": normal(4, 5)})
    artifacts = generate(model, tmp_path, "--dim", "n=1", "t=3", "--loss", *flags.split())
    for batch, is_good in (GOOD_BATCH, True), (GOOD_BATCH | fault, False):
        feeds = artifacts.checkpoint | {name: np.array(rows) for name, rows in batch.items()}
        loss, *gradients = on_openvino(artifacts.path("training"), feeds, None)
        assert np.isfinite(loss) == is_good
        assert all(np.isfinite(gradient).all() for gradient in gradients) == is_good
