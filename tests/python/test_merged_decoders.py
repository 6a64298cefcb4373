"""Optimum's merged decoders: their names, and a branch with a cache that has its own weights."""

import numpy as np
import onnx
import pytest
from generated_sets import generate, refusal
from model_runs import assert_close, run
from support import build_model, normal

import onnxgrad

BRANCH = """(float[b, s, 16] logits{n}) {{
    ["Identity_0"] "late.weight" = Identity("norm.weight_merged_1")
    ["/embed/Gather"] e{n} = Gather("embed.weight_merged_0", input_ids)
    ["/norm/LayerNormalization"] n{n} = LayerNormalization(e{n}, "norm.weight_merged_1")
    ["/fc/MatMul"] h{n} = MatMul(n{n}, {fc})
    ["/late/LayerNormalization"] l{n} = LayerNormalization(h{n}, "late.weight")
    ["/head/MatMul"] logits{n} = MatMul(l{n}, "onnx::MatMul_9_merged_2") }}"""
IDS = np.array([[1, 5, 3, 9, 2]])
OPTIONS = ["--no-cache", "--loss", "causal-lm"]


def merged_decoder(copy, *, in_branches=False):
    with_cache, plain = (BRANCH.format(n=n, fc=f'"onnx::MatMul_{n}"') for n in (1, 2))
    table = normal(16, 8)
    model = build_model(
        f"""g (int64[b, s] input_ids, bool[1] use_cache_branch) => (float[b, s, 16] logits) {{
            logits = If(use_cache_branch) <then_branch = with_cache () => {with_cache},
                                           else_branch = plain () => {plain}> }}""",
        {
            "embed.weight_merged_0": table,
            "norm.weight_merged_1": np.ones(8, np.float32),
            "onnx::MatMul_9_merged_2": table.T,
        },
    )
    for n, weight in enumerate([copy, normal(8, 8)]):
        graph = model.graph.node[0].attribute[n].g if in_branches else model.graph
        graph.initializer.append(onnx.numpy_helper.from_array(weight, f"onnx::MatMul_{n + 1}"))
    return model


@pytest.mark.parametrize("target", ["standard", "ort"])
@pytest.mark.parametrize("in_branches", [False, True])
@pytest.mark.parametrize("choice", [[], ["--lora", "all-linear"]], ids=["whole", "adapters"])
def test_both_branches_are_the_trained_model(choice, in_branches, target, tmp_path):
    model = merged_decoder(normal(8, 8), in_branches=in_branches)
    outputs = ["--additional-output", "logits"]
    artifacts = generate(model, tmp_path, *OPTIONS, *choice, *outputs, target=target)
    state, module, optimizer = artifacts.open()
    optimizer.set_learning_rate(0.02)
    for _ in range(5):
        module(input_ids=IDS, labels=IDS)
        optimizer.step()
        module.lazy_reset_grad()
    trained = module(input_ids=IDS, labels=IDS)[1]
    onnxgrad.export_model(artifacts.folder, tmp_path / "tuned.onnx", state)
    for use in (False, True):
        feeds = {"input_ids": IDS, "use_cache_branch": np.array([use])}
        assert np.abs(run(model, feeds)["logits"] - trained).max() > 0.1
        assert_close(run(tmp_path / "tuned.onnx", feeds)["logits"], trained)


def test_a_branch_with_other_numbers_is_refused(tmp_path):
    model = merged_decoder(normal(8, 8, seed=1))
    assert "'onnx::MatMul_1'" in refusal(model, tmp_path, *OPTIONS)
    generate(model, tmp_path, *OPTIONS, "--frozen", "fc.weight")


def test_patterns_find_the_names_from_before_the_merge(tmp_path):
    def trainable(*options):
        artifacts = generate(merged_decoder(normal(8, 8)), tmp_path, *OPTIONS, *options)
        entries = artifacts.manifest["parameters"]["trainable"]
        return {entry.get("original_name", entry["name"]) for entry in entries}

    every = {"embed.weight", "norm.weight", "late.weight", "fc.weight"}
    assert trainable("--requires-grad", "*.weight") == every
    assert trainable("--frozen", "norm.weight", "embed.*") == {"late.weight", "fc.weight"}
    assert trainable("--requires-grad", "onnx::MatMul_1") == {"fc.weight"}
