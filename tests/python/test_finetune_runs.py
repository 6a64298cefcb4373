"""`finetune` loses no work and ships only what it should, whatever happens to a run."""

import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import termios
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from letter_models import TEMPLATE, chat, write_letter_model, write_lines
from released_sets import RELEASES
from safetensors.numpy import load_file

from onnxgrad.__main__ import main
from onnxgrad.api import Optimizer
from onnxgrad.finetuning.saved_run import locked

COMMAND = [sys.executable, "-m", "onnxgrad", "finetune"]
USUAL = ["--data", "data.jsonl", "-o", "out"]
RELEASED = "--data examples.jsonl --steps 8 --batch-size 2 --learning-rate 0.02 --hold-out 0.2"
RELEASED = ["finetune", "base", "-o", "out", "--lora-rank", "2", *RELEASED.split()]


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_letter_model(Path("base"))
    write_lines(Path("data.jsonl"), [chat("sky", "blue"), chat("grass", "green")])


def finetune(*options, source="base"):
    return main(["finetune", source, *USUAL, *map(str, options)])


def losses_in(path="out/losses.csv"):
    with open(path) as file:
        return np.array([[float(cell or 0) for cell in row] for row in [*csv.reader(file)][1:]])


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def after_each_step(monkeypatch, act):
    step = Optimizer.step
    monkeypatch.setattr(Optimizer, "step", lambda self, scale: (step(self, scale), act(self)))


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Three of eight steps that release 7fa2308 took, and the losses of all eight."""
    monkeypatch.chdir(shutil.copytree(RELEASES / "7fa2308/tuning", tmp_path / "released"))


@pytest.mark.filterwarnings("ignore:.*without the chat template")
@pytest.mark.parametrize("options", [[], ["--recompute"]])
def test_a_released_run_resumes_as_if_never_stopped(options, released):
    assert main([*RELEASED, *options]) == 0
    np.testing.assert_allclose(losses_in(), losses_in("uninterrupted_losses.csv"), rtol=1e-5)
    tuned, base = (onnxruntime.InferenceSession(f"{f}/model.onnx") for f in ("out/model", "base"))
    feeds = {"input_ids": np.int64([[1, 5]])}
    assert np.abs(tuned.run(None, feeds)[0] - base.run(None, feeds)[0]).max() > 0.01


def test_a_released_run_with_nan_weights_ships_nothing(released, capsys):
    path = Path("out/trained.safetensors")
    good = load_file(path)["mix.lora_B"]
    path.write_bytes(path.read_bytes().replace(good.tobytes(), (good * np.nan).tobytes()))
    assert main([*RELEASED, "--steps", "3"]) == 1
    assert "NaN" in capsys.readouterr().err and not Path("out/model").exists()


def test_nan_weights_replace_no_good_result(monkeypatch, capsys):
    assert finetune("--steps", 2) == 0
    good = contents("out")

    def spoil(optimizer):
        parameter = optimizer._module._state.parameters["up.lora_B"]
        parameter.data = parameter.data * np.nan

    after_each_step(monkeypatch, spoil)
    assert finetune("--steps", 3) == 1
    assert "NaN" in capsys.readouterr().err and contents("out") == good


@pytest.mark.filterwarnings("ignore:step . is skipped")
@pytest.mark.parametrize(
    ("overflows", "steps", "status"), [(2, 1, 0), (3, 1, 1), (3, 2, 0), (9, 5, 1)]
)
def test_overflows_are_tried_again_but_not_for_ever(overflows, steps, status, monkeypatch):
    norms = iter([np.inf] * overflows)
    monkeypatch.setattr(Optimizer, "grad_norm", property(lambda _: next(norms, 1.0)))
    assert finetune("--steps", steps) == status
    assert Path("out/model").exists() == (status == 0)


def read_until_a_step_is_shown(descriptor):
    shown = b""
    while b", training" not in shown:
        shown += os.read(descriptor, 4096) or pytest.fail(shown.decode())


def test_a_closed_terminal_saves_the_run():
    terminal, inside = os.openpty()
    termios.tcsetwinsize(inside, (24, 200))
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], inside)
    with subprocess.Popen([*COMMAND, "base", *USUAL, "--steps", "20000"], **streams) as run:
        os.close(inside)
        read_until_a_step_is_shown(terminal)
        os.close(terminal)
        run.send_signal(signal.SIGHUP)
        run.send_signal(signal.SIGHUP)
    taken = len(losses_in())
    assert run.returncode != 0 and 0 < taken < 20000
    assert finetune("--steps", taken + 1) == 0 and len(losses_in()) == taken + 1


def test_a_closed_pipe_saves_the_run():
    command = [*COMMAND, "base", *USUAL, "--steps", "20000"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as run:
        read_until_a_step_is_shown(run.stderr.fileno())
        run.stderr.close()
    assert 0 < len(losses_in()) < 20000 and Path("out/trained.safetensors").exists()


def test_a_second_run_in_the_folder_is_refused():
    with locked(Path("out")):
        second = subprocess.run([*COMMAND, "base", *USUAL], capture_output=True, text=True)
    assert second.returncode == 1 and "another run" in second.stderr
    assert not Path("out/artifacts").exists()
    assert finetune("--steps", 1) == 0


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--steps", 3, "--learning-rate", 0.1], "new learning rate"),
        (["--steps", 2], "new steps"),
        (["--steps", 3, "--eval-data", "other.jsonl"], "new held out examples"),
        (["--steps", 5, "--data", "other.jsonl"], "--new-examples"),
    ],
)
def test_a_finished_run_ignores_no_option(options, cause, capsys):
    write_lines(Path("other.jsonl"), [chat("snow", "white")])
    assert finetune("--steps", 3, "--eval-data", "data.jsonl") == 0
    finished = contents("out")
    assert finetune("--steps", 3, "--eval-data", "data.jsonl") == 0
    assert finetune("--eval-data", "data.jsonl", *options) == 2
    assert cause in capsys.readouterr().err and contents("out") == finished
    assert finetune(*options, "--steps", 5, "--new-examples") == 0
    assert losses_in()[-1, 0] == 5


def test_an_edited_list_of_weights_is_refused(capsys):
    Path("list").write_text("up\n")
    assert finetune("--steps", 1, "--lora", "@list") == 0
    assert finetune("--steps", 2, "--lora", "@list") == 0
    before = contents("out")
    Path("list").write_text("up\ndown\n")
    assert finetune("--steps", 3, "--lora", "@list") == 2
    assert "--lora" in capsys.readouterr().err and contents("out") == before


def test_a_run_resumes_offline_on_another_day():
    repository, commit = Path("hub/models--someone--letters").resolve(), "c" * 40
    write_letter_model(repository / "snapshots" / commit, "{{ strftime_now('%d') }}" + TEMPLATE)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    for zone, steps in (("WEST+12", "1"), ("EAST-12", "2")):
        offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(repository.parent), "TZ": zone}
        command = [*COMMAND, "someone/letters", *USUAL, "--steps", steps]
        subprocess.run(command, check=True, env=os.environ | offline)
    assert len(losses_in()) == 2


def test_a_second_tuning_trains_the_old_adapter_and_new_ones():
    assert finetune("--steps", 3, "--lora", "*") == 0
    for patterns, adapted in (("all-linear", {"up", "down", "table"}), ("up", {"up"})):
        out = f"again-{len(adapted)}"
        assert finetune("--steps", 1, "--lora", patterns, "-o", out, source="out/model") == 0
        names = load_file(f"{out}/artifacts/checkpoint.safetensors")
        assert set(names) == {f"{weight}.lora_{side}" for weight in adapted for side in "AB"}


def test_the_shipped_folder_holds_no_examples_and_whole_files(capsys):
    served = {"config.json", "model.onnx", "tokenizer.json", "tokenizer_config.json", "LICENSE"}
    Path("base/LICENSE").write_text("free")
    for name in ("older.jsonl", "patients.csv", "vocab.txt"):
        shutil.copy("data.jsonl", f"base/{name}")
    assert finetune("--steps", 1) == 0
    assert set(os.listdir("out/model")) == served
    assert "older.jsonl, patients.csv" in capsys.readouterr().out

    whole = contents("out/model")
    shutil.copy("base/older.jsonl", "out/model")  # Release 7fa2308 left both of these.
    os.truncate("out/model/tokenizer.json", 100)
    assert finetune("--steps", 1) == 0
    assert contents("out/model") == whole


def test_the_configs_name_the_files_that_are_there():
    model = onnx.load("base/model.onnx")
    for tensor, suffix in zip(model.graph.initializer, ["", "_1", "_2"]):
        onnx.external_data_helper.set_external_data(tensor, f"model_q4.onnx_data{suffix}")
    onnx.save(model, "base/model_q4.onnx")
    for_web = {"dtype": "fp16", "use_external_data_format": {"model.onnx": 2, "model_q4.onnx": 3}}
    Path("base/config.json").write_text(json.dumps({"transformers.js_config": for_web}))
    Path("base/genai_config.json").write_text('{"model": {"decoder": {"filename": "model.onnx"}}}')
    assert finetune("--steps", 1, "--model-file", "model_q4.onnx") == 0
    assert json.loads(Path("out/model/config.json").read_text())["transformers.js_config"] == {
        "dtype": "q4",
        "use_external_data_format": {"model_q4.onnx": 1},
    }
    assert [path.name for path in Path("out/model").glob("*_data*")] == ["model_q4.onnx_data"]
    assert "model_q4.onnx" in Path("out/model/genai_config.json").read_text()


def test_the_command_turns_telemetry_off_before_onnxruntime_loads():
    program = """if True:
        import os, sys
        def tell(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
                os._exit(0)
        sys.addaudithook(tell)
        import runpy
        runpy.run_module("onnxgrad", run_name="__main__")"""
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    command = [sys.executable, "-c", program, "finetune", "base", *USUAL]
    assert subprocess.check_output(command, env=environment) == b"1\n"
