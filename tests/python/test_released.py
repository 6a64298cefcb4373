"""The promises: what a release stored still opens, and the library exports what it declares."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from generated_sets import generate, run_cli
from model_runs import assert_close
from released_sets import RELEASES, SETS, resume_and_export, train

import onnxgrad

FOLDERS = sorted(path.parent for path in RELEASES.glob("*/*/manifest.json"))
each_set = pytest.mark.parametrize("folder", FOLDERS, ids=lambda f: f"{f.parent.name}-{f.name}")


@each_set
def test_a_released_set_resumes_and_exports_as_it_did(folder, tmp_path):
    expected = json.loads((folder.parent / "results.json").read_text())[folder.name]
    found = resume_and_export(folder, tmp_path)
    for key in ("losses", "exported"):
        assert_close(found.pop(key), expected.pop(key), 1e-5, key)
    assert found == expected


@each_set
def test_a_released_manifest_is_read_whole(folder):
    written = json.loads((folder / "manifest.json").read_text())
    manifest = onnxgrad.read_manifest(folder / "manifest.json")
    assert (manifest.loss, manifest.optimizer) == (written["loss"], written["optimizer"])
    assert manifest.lora == written.get("lora", {})
    assert manifest.models.keys() == written["models"].keys()
    for kind, model in written["models"].items():
        ports = [*manifest.models[kind].inputs, *manifest.models[kind].outputs]
        expected = [
            (p["name"], p["role"], p.get("of", "")) for p in model["inputs"] + model["outputs"]
        ]
        assert [(p.name, p.role, p.of) for p in ports] == expected
        states = {"", "exp_avg", "exp_avg_sq", "momentum", "row_var", "col_var", "variance"}
        assert {p.state for p in ports} <= states
        assert all(p.state for p in ports if p.of and p.role.endswith("optimizer_state"))


def test_a_released_set_knows_its_original_by_the_shorter_fingerprint(tmp_path):
    folder = RELEASES / "7fa2308" / "standard"
    report = onnxgrad.export_model(folder, tmp_path / "tuned.onnx", folder / "trained")
    assert not report.warnings


def test_a_released_checkpoint_goes_on_in_a_set_that_is_generated_anew(tmp_path):
    release = RELEASES / "7fa2308"
    results = json.loads((release / "results.json").read_text())
    artifacts = generate(
        release / "model.onnx", tmp_path, "--loss", "mse", *SETS["standard"].split()[2:]
    )
    _, losses, _ = train(artifacts.folder, release / "standard" / "trained")
    assert_close(losses, results["standard"]["losses"], 1e-5)


def test_an_adopted_set_keeps_its_coupled_decay(tmp_path):
    folder = RELEASES / "7fa2308" / "standard-decay"
    assert run_cli("--adopt", folder, "-o", tmp_path, "--target", "standard").returncode == 0
    expected = json.loads((folder.parent / "results.json").read_text())[folder.name]["losses"]
    assert_close(train(tmp_path, folder / "trained")[1], expected, 1e-5)


def test_only_the_public_headers_symbols_are_exported():
    linked = subprocess.check_output(["ldd", shutil.which("generate-artifacts")], text=True)
    library = re.search(r"libonnxgrad\.so\.0 => (\S+)", linked)[1]
    symbols = subprocess.check_output(["nm", "-DC", "--defined-only", library], text=True)
    headers = "".join(p.read_text() for p in (Path(__file__).parents[2] / "include").rglob("*.h"))
    public = set(re.findall(r"\w+", re.sub("//.*", "", headers)))
    assert "onnxgrad::GenerateArtifacts(" in symbols
    for symbol in symbols.splitlines():
        name = re.search(r" onnxgrad::([\w:]+)", symbol)
        assert name and set(name[1].split("::")) <= public, symbol
