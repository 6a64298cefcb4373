"""The command line of generate-artifacts: parsing, exit codes, streams and signals."""

import resource
import signal
import subprocess
import time
from pathlib import Path

import onnx
import pytest
from generated_sets import generate, run_cli, run_cli_on
from support import build_model, normal

LINEAR = "g (float[batch, 4] x) => (float[batch, 3] y) { y = Gemm(x, w, b) }"


def linear():
    return build_model(LINEAR, {"w": normal(4, 3), "b": normal(3)})


@pytest.fixture
def model(tmp_path):
    onnx.save(linear(), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--help", "--requires-grad"), ("--version", "generate-artifacts 0."), ("--list-ops", "Conv")],
)
def test_listings_need_no_model(flag, expected):
    process = run_cli(flag)
    assert (process.returncode, process.stderr) == (0, "")
    assert expected in process.stdout


def test_every_option_is_documented():
    flags = {
        word for word in run_cli("--help").stdout.replace(",", " ").split() if word[:2] == "--"
    }
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    assert not {flag for flag in flags if flag not in page}


@pytest.mark.parametrize(
    ("options", "blame"),
    [
        ("--no-such-option", "--no-such-option"),
        ("--target tflite", "ort|standard"),
        ("--loss cross_entropy", "cross-entropy"),
        ("--loss mse --loss l1", "--loss"),
        ("--requires-grad", "--requires-grad"),
        ("--class-axis 1.5", "not an integer"),
        ("--opset 99999999999", "out of range"),
        ("--eps tiny", "not a number"),
        ("--betas 0.9", "--betas"),
        ("--dim batch", "NAME=SIZE"),
        ("--dim batch=2 batch=3", "two sizes"),
        ("--loss cross-entropy --label-smoothing 2", "--label-smoothing"),
        ("[second].onnx", "[second].onnx"),
    ],
)
def test_bad_usage(options, blame, model, tmp_path):
    process = run_cli(model, "-o", tmp_path / "out", *options.split())
    assert (process.returncode, process.stdout) == (2, "")
    assert blame in process.stderr
    assert not (tmp_path / "out").exists()


def test_missing_model_is_bad_usage():
    process = run_cli("--loss", "mse")
    assert process.returncode == 2
    assert "MODEL" in process.stderr


def test_refusals_exit_with_one(model, tmp_path):
    for arguments in ([tmp_path / "absent.onnx"], [model, "--loss", "mse", "--frozen", "nobody"]):
        process = run_cli(*arguments, "--dry-run")
        assert (process.returncode, process.stdout) == (1, "")
        assert process.stderr.startswith("error: ")


def test_model_may_stand_anywhere(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--dry-run", "--loss", "mse", "--requires-grad", "w", "b"]
    reports = [run_cli(*options[:at], model, *options[at:]) for at in (0, 1, 3, len(options))]
    assert {process.returncode for process in reports} == {0}
    assert len({process.stdout for process in reports}) == 1


@pytest.mark.parametrize(
    "name", ["layer[0].w", "[a]", "[[a]]", "[a,b]", "a,b", "{}", "%%", "++", "a b=c"]
)
@pytest.mark.parametrize("joined", [False, True])
def test_names_arrive_unchanged(name, joined, tmp_path):
    model = linear()
    model.graph.initializer[0].name = model.graph.node[0].input[1] = name
    option = [f"--requires-grad={name}"] if joined else ["--requires-grad", name]
    assert list(generate(model, tmp_path, "--loss", "mse", *option).checkpoint) == [name]


def test_list_options_may_be_repeated(model, tmp_path):
    options = ["--requires-grad", "w", "--loss", "mse", "--requires-grad", "b"]
    assert set(generate(model, tmp_path, *options).checkpoint) == {"w", "b"}


def test_negative_numbers(model, tmp_path):
    options = ["--loss", "cross-entropy", "--class-axis", "-1", "--ignore-index", "-7"]
    feeds = {"x": normal(2, 4), "labels": [-7, -7]}
    assert generate(model, tmp_path, *options).run(feeds)["loss"] == 0


def test_warnings_go_to_stderr(model, tmp_path):
    process = run_cli_on(model, tmp_path, "--loss", "mse", "--no-decay", "*")
    assert process.returncode == 0
    assert process.stderr.startswith("warning: ") and "--weight-decay" in process.stderr
    assert "training_model.onnx" in process.stdout and "warning" not in process.stdout


def test_file_size_limit_is_an_error_not_a_signal(model, tmp_path):
    process = subprocess.run(
        ["generate-artifacts", model, "--loss", "mse", "-o", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64)),
        capture_output=True,
    )
    assert process.returncode == 1
    assert not list((tmp_path / "out").glob("*.onnx"))


def catches(process, number):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.split("SigCgt:")[1].split()[0], 16) >> (number - 1) & 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signal_cancels(number, tmp_path):
    chain = "".join(f"t{i + 1} = Tanh(t{i})\n" for i in range(50_000))
    graph = f"g (float[4] x) => (float[4] t50000) {{ t0 = Mul(x, w)\n{chain} }}"
    onnx.save(build_model(graph, {"w": normal(4)}), tmp_path / "long.onnx")
    command = [
        "generate-artifacts",
        tmp_path / "long.onnx",
        "--loss",
        "mse",
        "-o",
        tmp_path / "out",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while process.poll() is None and not catches(process, number):
            time.sleep(0.001)
        process.send_signal(number)
        assert process.wait() == 1
    assert not list((tmp_path / "out").glob("*"))
