"""A tuned decoder keeps its cache. The oracle is transformers with the adapter that PEFT loads."""

import numpy as np
import onnx
import onnxruntime
import peft
import pytest
import torch
from decoder_exports import make_model, with_genai, with_optimum
from generated_sets import generate, take_steps
from model_runs import assert_close
from support import build_model, normal
from test_export_adapters import operators, randomized, run_with_adapter
from test_export_original import save

import onnxgrad

IDS = np.array([[3, 14, 15, 9, 26]])
OPTIONS = ["--no-cache", "--loss", "causal-lm", "--lora-rank", 4, "--lora-alpha", 2, "--lora"]


def prompt(session, length):
    """Feeds for that many tokens, and an empty cache."""
    known = {
        "input_ids": IDS[:, :length],
        "attention_mask": np.ones((1, length), np.int64),
        "position_ids": np.arange(length)[None],
        "use_cache_branch": np.array([False]),
    }
    return {
        port.name: known[port.name]
        if port.name in known
        else np.zeros((1, port.shape[1], 0, 16), np.float32)
        for port in session.get_inputs()
    }


def last_logits_through_the_cache(path):
    session = onnxruntime.InferenceSession(path)
    names = [port.name.replace("present", "past_key_values") for port in session.get_outputs()]
    cache = dict(zip(names, session.run(None, prompt(session, 4)), strict=True))
    feeds = prompt(session, 5)
    step = {"input_ids": IDS[:, 4:], "position_ids": [[4]], "use_cache_branch": [True]} | cache
    return session.run(["logits"], {k: np.array(step.get(k, v)) for k, v in feeds.items()})[0][:, 0]


def export_all(path, folder, *patterns):
    artifacts = generate(path, folder, *OPTIONS, *patterns)
    trained = save(randomized(artifacts), folder)
    for name, kind in (("tuned.onnx", "onnx"), ("switch", "onnx-adapter"), ("peft", "peft")):
        report = onnxgrad.export_model(artifacts.folder, folder / name, trained, format=kind)
        assert not report.warnings
    return artifacts


@pytest.mark.parametrize(
    ("architecture", "patterns", "added"),
    [
        ("llama", ["all-linear"], {}),
        ("llama", ["*v_proj*", "*embed_tokens*", "lm_head"], {"Gather": 1, "MatMul": 3, "Add": 2}),
        ("phi3", ["all-linear"], {}),
        ("granitemoehybrid", ["all-linear"], {}),
        ("gpt2", ["all-linear"], {}),
    ],
)
def test_all_formats_agree_with_peft(architecture, patterns, added, tmp_path):
    is_merged = architecture == "gpt2"
    path = with_optimum(tmp_path)["gpt2"] if is_merged else with_genai(architecture, tmp_path)
    export_all(path, tmp_path, *patterns)
    model = peft.PeftModel.from_pretrained(make_model(architecture), tmp_path / "peft")
    expected = model(torch.tensor(IDS)).logits.detach().numpy()

    original, tuned = onnx.load(path), onnx.load(tmp_path / "tuned.onnx")
    assert (tuned.graph.input, tuned.graph.output) == (original.graph.input, original.graph.output)
    assert operators(tuned) - operators(original) == added
    assert_close(last_logits_through_the_cache(tmp_path / "tuned.onnx"), expected[:, -1])
    session = onnxruntime.InferenceSession(path)
    idle, active = run_with_adapter(tmp_path / "switch", prompt(session, 5))
    assert_close(idle, session.run(["logits"], prompt(session, 5))[0])
    assert_close(active, expected)


def test_a_merged_decoder_trains_whole_as_its_module_does(tmp_path):
    """Its fresh norms are merged, and its head is a copy of the embedding."""
    options = ["--no-cache", "--loss", "causal-lm", "--optimizer", "sgd"]
    artifacts = generate(with_optimum(tmp_path)["gpt2"], tmp_path, *options)
    state, module, optimizer = artifacts.open()
    optimizer.set_learning_rate(0.01)
    batch = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "labels": IDS}
    take_steps(module, optimizer, batch, 30)
    onnxgrad.export_model(artifacts.folder, tmp_path / "tuned.onnx", state)

    model, ids = make_model("gpt2"), torch.tensor(IDS)
    descent = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(30):
        descent.zero_grad()
        model(ids, labels=ids).loss.backward()
        descent.step()
    expected = model(ids).logits.detach().numpy()[:, -1]
    assert_close(last_logits_through_the_cache(tmp_path / "tuned.onnx"), expected)


def test_peft_gets_no_names_that_are_only_assumed(tmp_path):
    path = with_genai("llama", tmp_path)
    path.with_name("genai_config.json").write_text('{"model": {"type": "gemma3_vl_text"}}')
    artifacts = generate(path, tmp_path, *OPTIONS, "*q_proj*")
    trained = save(randomized(artifacts), tmp_path)
    with pytest.raises(onnxgrad.Error, match="which one PyTorch module"):
        onnxgrad.export_model(artifacts.folder, tmp_path / "peft", trained, format="peft")


@pytest.mark.parametrize(
    ("other", "task"),
    [("past_key_values", "CAUSAL_LM"), ("encoder_hidden_states", None), ("pixel_values", None)],
)
def test_only_a_model_of_tokens_alone_is_a_causal_lm_to_peft(other, task, tmp_path):
    model = build_model(
        f"""g (int64[b, s] input_ids, float[b, s, 4] {other}) => (float[b, s, 9] logits) {{
            e = Gather(table, input_ids)  h = Add(e, {other})
            logits = MatMul(h, "fc.weight") }}""",
        {"table": normal(9, 4), "fc.weight": normal(4, 9)},
    )
    artifacts = generate(model, tmp_path, "--loss", "causal-lm", "--lora", "fc.weight")
    trained = save(randomized(artifacts), tmp_path)
    onnxgrad.export_model(artifacts.folder, tmp_path / "peft", trained, format="peft")
    assert peft.PeftConfig.from_pretrained(tmp_path / "peft").task_type == task


def test_a_quantized_layer_gains_three_nodes(tmp_path):
    # At this level, MatMulNBits does not quantize its input.
    path = with_genai("llama", tmp_path, precision="int4", accuracy_level=1)
    artifacts = export_all(path, tmp_path, "all-linear", "*embed_tokens*")
    layers = len({adapter["weight"] for adapter in artifacts.manifest["adapters"]})
    assert (operators(onnx.load(tmp_path / "tuned.onnx")) - operators(onnx.load(path))).total() == (
        3 * layers
    )
    session = onnxruntime.InferenceSession(tmp_path / "tuned.onnx")
    [logits] = session.run(["logits"], prompt(session, 5))
    batch = {"input_ids": IDS, "attention_mask": np.ones_like(IDS), "labels": IDS}
    loss = torch.nn.functional.cross_entropy(torch.tensor(logits[0, :-1]), torch.tensor(IDS[0, 1:]))
    assert_close(loss, artifacts.run(batch | randomized(artifacts), "eval")["loss"])
    assert_close(run_with_adapter(tmp_path / "switch", prompt(session, 5))[1], logits)
