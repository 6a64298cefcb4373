"""onnxgrad.flower on Flower's own processes. The oracle is central training in PyTorch."""

import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import torch
from decoder_exports import with_genai
from federation import ROOT, Federation, kill, wait_for
from generated_sets import generate
from model_runs import run
from safetensors.numpy import load_file
from support import build_model, normal

from onnxgrad.__main__ import main

TRIAL, EXAMPLE = ROOT / "tests/federated/app", ROOT / "examples/federated"
LINEAR = """g (float[n, 4] x) => (float[n, 3] y) {
  moved = Add (x, frozen)
  y = Gemm (moved, w, b)
}"""
WEIGHTS = {"w": normal(4, 3), "b": normal(3, seed=1), "frozen": normal(4, seed=2)}
OPTIONS = ["--loss", "cross-entropy", "--optimizer", "sgd", "--requires-grad", "w", "b"]


def prepare(folder, sizes, faults=(), target="standard"):
    """Writes the artifacts and each node's data. The nodes with faults come last."""
    generate(build_model(LINEAR, WEIGHTS), folder, *OPTIONS, target=target)
    shares = []
    for node, size in enumerate([*sizes, *[5] * len(faults)]):
        shares.append({"x": normal(size, 4, seed=node), "labels": (np.arange(size) + node) % 3})
        np.savez(folder / f"{node}.npz", **shares[-1])
    (folder / "faults.json").write_text(json.dumps(dict(enumerate(faults, len(sizes)))))
    return shares


def central_loss(weights, shares):
    x, labels = (torch.tensor(np.concatenate([s[key] for s in shares])) for key in ("x", "labels"))
    scores = (x + torch.tensor(WEIGHTS["frozen"])) @ weights["w"] + weights["b"]
    return torch.nn.functional.cross_entropy(scores, labels)


def assert_equals_central(folder, *shares_of_each_round):
    weights = {name: torch.tensor(WEIGHTS[name], requires_grad=True) for name in "wb"}
    optimizer = torch.optim.SGD(weights.values(), lr=0.5)
    for shares in shares_of_each_round:
        optimizer.zero_grad()
        central_loss(weights, shares).backward()
        optimizer.step()
    trained = load_file(folder / "trained.safetensors")
    for name, weight in weights.items():
        np.testing.assert_allclose(trained[name], weight.detach(), rtol=0, atol=1e-5)
    return weights


def export(folder, name="tuned.onnx"):
    checkpoint = folder / "trained.safetensors"
    words = ["export", folder / "artifacts", "--checkpoint", checkpoint, "-o", folder / name]
    assert not main([*map(str, words)])
    return folder / name


def test_a_round_equals_the_central_step_and_bad_updates_are_named(tmp_path):
    reasons = {
        "missing": "'b' is missing",
        "stray": "'frozen' is no tensor that trains",
        "shape": "'b' is float32[1], not float[3]",
        "nan": "'b' holds a NaN or an infinity",
        "count": "'num-examples' is -5",
        "origin": "has other frozen weights or adapters than the server",
    }
    shares = prepare(tmp_path, [1, 7, 40], list(reasons))
    generate(build_model(LINEAR, WEIGHTS | {"frozen": normal(4)}), tmp_path / "other", *OPTIONS)
    with Federation(tmp_path / "home", simulated=len(shares)) as federation:
        log = federation.run(TRIAL, folder=tmp_path, nodes=len(shares))

    weights = assert_equals_central(tmp_path, shares[:3])
    assert [reason for reason in reasons.values() if reason not in log] == []
    assert len(set(re.findall(r"Refused the reply of node (\d+)", log))) == 5
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["travelled"] == ["b", "w"]
    assert result["eval_losses"] == pytest.approx([central_loss(weights, shares[:-1]).item()], 1e-5)
    x = shares[1]["x"]
    expected = (x + WEIGHTS["frozen"]) @ weights["w"].detach().numpy() + weights[
        "b"
    ].detach().numpy()
    np.testing.assert_allclose(run(export(tmp_path), {"x": x})["y"], expected, atol=1e-5)


def with_strategies(folder):
    """The tensors that each of strategies.py's runs ends with."""
    command = [ROOT / ".venv-flower/bin/python", ROOT / "tests/federated/strategies.py", folder]
    subprocess.run(command, check=True, env=os.environ | {"FLWR_TELEMETRY_ENABLED": "0"})
    return {path.stem: load_file(path) for path in folder.glob("*.safetensors")}


def test_fedprox_pulls_back_and_odd_replies_do_no_harm(tmp_path):
    shares = prepare(tmp_path, [4, 4, 4])
    results, expected = with_strategies(tmp_path), 0
    for share in shares:
        weights = {name: torch.tensor(WEIGHTS[name], requires_grad=True) for name in "wb"}
        optimizer = torch.optim.SGD(weights.values(), lr=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            pull = sum((weights[n] - torch.tensor(WEIGHTS[n])).square().sum() for n in weights)
            (central_loss(weights, [share]) + 0.7 / 2 * pull).backward()
            optimizer.step()
        expected += weights["w"].detach().numpy() / 3
    np.testing.assert_allclose(results["proximal"]["w"], expected, atol=1e-5)
    np.testing.assert_allclose(results["odd"]["w"], results["momentum"]["w"], atol=1e-5)


def test_running_statistics_travel_and_16_bit_weights_are_averaged(tmp_path):
    shares = prepare(tmp_path, [4, 12, 7])
    graph = """g (float[n, 4] x) => (float[n, 3] y) {
      small = Mul(x, frozen)
      normalized, m, v = BatchNormalization <momentum = 0.5, training_mode = 1> (
        small, scale, shift, mean, variance)
      half = Cast <to = 10> (normalized)
      scores = Gemm (half, w, b)
      y = Cast <to = 1> (scores)
    }"""
    weights = {name: WEIGHTS[name].astype(np.float16) for name in "wb"}
    weights |= dict.fromkeys(
        ["frozen", "scale", "shift", "mean", "variance"], np.float32([0.05] * 4)
    )
    generate(build_model(graph, weights), tmp_path, *OPTIONS, "scale", "shift")
    results = with_strategies(tmp_path)

    trained = results["proximal"]
    mean = 0.05 * np.concatenate([share["x"] for share in shares]).mean(0)
    np.testing.assert_allclose(trained["mean"], 0.25 * 0.05 + 0.75 * mean, atol=1e-6)
    assert trained["w"].dtype == np.float16 and (trained["w"] != weights["w"]).all()
    assert min(result["variance"].min() for result in results.values()) > 0


def restarts(job, folder):
    command = [ROOT / ".venv-flower/bin/python", ROOT / "tests/federated/restarts.py", job, folder]
    quiet = os.environ | {"FLWR_TELEMETRY_ENABLED": "0"}
    return json.loads(subprocess.check_output(command, env=quiet).splitlines()[-1])


def test_a_restarted_strategy_keeps_its_state(tmp_path):
    prepare(tmp_path, [4, 4, 4])
    for name in restarts("moments", tmp_path):
        whole, restarted = (
            load_file(tmp_path / f"{name}-{way}.safetensors") for way in ("whole", "restarted")
        )
        np.testing.assert_allclose(restarted["w"], whole["w"], atol=1e-5, err_msg=name)
        assert len(list(tmp_path.glob(f"{name}-restarted.*.npz"))) == 1


def test_the_privacy_budget_holds_across_restarts(tmp_path):
    prepare(tmp_path, [4, 4, 4])
    found = restarts("budget", tmp_path)
    assert found["whole"][0] == 2 and found["whole at 5"][0] == 4
    assert found["restarted"] == pytest.approx(found["whole"])
    assert found["released"] == pytest.approx(found["whole"])
    assert found["raised"] == pytest.approx(found["whole at 5"])
    assert "without privacy accounting" in found["unaccounted"]


@pytest.mark.parametrize("target", ["standard", "ort"])
def test_no_running_variance_becomes_negative(target, tmp_path):
    prepare(tmp_path, [4, 4, 4], target=target)
    graph = """g (float[n, 4] x) => (float[n, 3] y) {
      normalized, m, v = BatchNormalization <training_mode = 1> (x, scale, shift, mean, variance)
      y = Gemm (normalized, w, b)
    }"""
    weights = {name: WEIGHTS[name] for name in "wb"}
    weights |= dict.fromkeys(["scale", "shift", "mean", "variance"], np.ones(4, np.float32))
    generate(build_model(graph, weights), tmp_path, *OPTIONS, target=target)
    found = restarts("statistics", tmp_path)
    assert "running variances negative" in found["local noise"]
    assert found["rounds with a negative variance"] == 0


def test_the_example_starts_flower_without_usage_reports(tmp_path):
    (tmp_path / "flwr").write_text('#!/bin/sh\necho "$@"; /usr/bin/env\n')
    (tmp_path / "flwr").chmod(0o755)
    command = [sys.executable, EXAMPLE / "run.py", "--run-config", "rounds=1"]
    lines = subprocess.check_output(command, env={"PATH": str(tmp_path)}, text=True).splitlines()
    assert lines[0] == f"run {EXAMPLE} --stream --run-config rounds=1"
    off = {"FLWR_TELEMETRY_ENABLED=0", "RAY_USAGE_STATS_ENABLED=0", "ORT_DISABLE_TELEMETRY=1"}
    assert off <= set(lines)


def test_the_rounds_finish_although_a_node_is_killed(tmp_path):
    shares = prepare(tmp_path, [6, 11])
    with Federation(tmp_path / "home") as federation:
        _, doomed = federation.add_node(0), federation.add_node(1)
        running = federation.start(TRIAL, folder=tmp_path, rounds=2, pause_after=1, timeout=30)
        wait_for((tmp_path / "paused").exists)
        kill(doomed)
        (tmp_path / "go-on").touch()
        running.wait(120)

    assert_equals_central(tmp_path, shares, shares[:1])
    assert (tmp_path / "result.json").exists()


def test_a_restarted_server_goes_on_from_its_checkpoint(tmp_path):
    shares = prepare(tmp_path, [6, 11], target="ort")
    with Federation(tmp_path / "first", simulated=2) as federation:
        federation.start(TRIAL, folder=tmp_path, rounds=3, pause_after=2)
        wait_for((tmp_path / "paused").exists)
    assert not (tmp_path / "result.json").exists()
    for mark in tmp_path.glob("node-*"):
        mark.unlink()

    with Federation(tmp_path / "second", simulated=2) as federation:
        federation.run(TRIAL, folder=tmp_path, rounds=3)
        assert sorted(p.name for p in tmp_path.glob("node-*")) == [
            "node-0-round-3",
            "node-1-round-3",
        ]
        assert_equals_central(tmp_path, shares, shares, shares)

        generate(build_model(LINEAR, WEIGHTS | {"frozen": normal(4)}), tmp_path, *OPTIONS)
        assert "belongs to other artifacts" in federation.run(TRIAL, folder=tmp_path, rounds=4)
    assert_equals_central(tmp_path, shares, shares, shares)


def test_the_example_beats_each_client_alone(tmp_path):
    with Federation(tmp_path / "home", simulated=20) as federation:
        log = federation.run(EXAMPLE, output=tmp_path, rounds=4)

    last = json.loads((tmp_path / "rounds.json").read_text())["4"]
    best_alone = float(re.search(r"alone: [\d.]+% to ([\d.]+)%", log)[1])
    assert last["clients"] == 20 and 100 * last["accuracy"] > best_alone + 10
    assert (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    export(tmp_path)


def test_the_example_tunes_adapters(tmp_path):
    model = with_genai("llama", tmp_path).parent
    tokens = ["<end>", "<user>", "<assistant>", *"abcdefghijklmnopqrstuvwxyz "]
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(tokens)}, []))
    letters.add_special_tokens(tokens[:3])
    # The model's context is short, so its tokenizer reads twelve letters of each message.
    letters.normalizer = tokenizers.normalizers.Replace(tokenizers.Regex("(?<=.{12}).+"), "")
    letters.save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    (model / "chat_template.jinja").write_text(
        "{% for m in messages %}<{{ m.role }}>{{ m.content | trim }}<end>{% endfor %}"
        "{% if add_generation_prompt %}<assistant>{% endif %}"
    )
    with Federation(tmp_path / "home", simulated=2) as federation:
        config = {"rounds": 2, "lr": 0.01, "baselines": False}
        federation.run(EXAMPLE, output=tmp_path, language_model=model, **config)

    rounds = json.loads((tmp_path / "rounds.json").read_text())
    assert rounds["2"]["eval_loss"] < rounds["0"]["eval_loss"] - 0.01
    assert all(".lora_" in name for name in load_file(tmp_path / "trained.safetensors"))
    export(tmp_path)
