"""Each task of `onnxgrad finetune` beside PyTorch: the held-out result, and the processor's time.

    python benchmarks/tasks.py MODELS [TASK...]

MODELS keeps the exports, and the older packages that Optimum needs. Speech needs espeak-ng. Each
side is one process on one thread, from its start to its measured result.
"""

import argparse
import csv
import os
import re
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import task_data

HERE = Path(__file__).parent


class Case(NamedTuple):
    model: str
    exported_for: str
    examples: int
    held_out: int
    steps: int


_GPT = ("distilbert/distilgpt2", "text-generation-with-past")
_MINI_LM = ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction")
CASES = {
    "chat": Case(*_GPT, 80, 12, 20),
    "preferences": Case(*_GPT, 40, 12, 10),
    "text-to-text": Case("google-t5/t5-small", "text2text-generation-with-past", 160, 24, 20),
    "speech": Case("openai/whisper-tiny", "automatic-speech-recognition-with-past", 12, 6, 6),
    "text-classes": Case(*_MINI_LM, 400, 150, 50),
    "token-classes": Case(*_MINI_LM, 240, 64, 30),
    "embeddings": Case(*_MINI_LM, 320, 48, 20),
    "image-classes": Case("facebook/dinov2-small", "feature-extraction", 50, 20, 4),
}


def exported(case: Case, models: Path) -> Path:
    folder, packages = models / f"{case.model.split('/')[1]}-optimum", models / "site"
    if not packages.exists():
        install = [
            "install",
            "-q",
            "--no-deps",
            "-r",
            str(HERE.parent / "requirements/optimum.txt"),
        ]
        subprocess.run([sys.executable, "-m", "pip", *install, "--target", packages], check=True)
    if not folder.exists():
        export = ["optimum.exporters.onnx", "-m", case.model, "--task", case.exported_for]
        command = [sys.executable, "-m", *export, "--library-name", "transformers", str(folder)]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(packages)}, check=True)
    return folder


def timed(*arguments: object) -> tuple[str, float]:
    """What Python prints with these arguments, and the seconds that the processor works on it."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    threads = dict.fromkeys(["OMP_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS"], "1")
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, env=os.environ | threads, capture_output=True, text=True)
    if process.returncode:
        sys.exit(process.stderr[-2000:])
    return process.stdout, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def row(task: str, models: Path, scratch: Path) -> str:
    case, out = CASES[task], scratch / "out"
    source, end = exported(case, models), case.examples + case.held_out
    data = task_data.write(task, scratch / "training", slice(case.examples))
    held_out = task_data.write(task, scratch / "held_out", slice(case.examples, end))
    options = ["--data", data, "--eval-data", held_out, "--steps", case.steps, "-o", out]
    options += ["--language", "en"] * (task == "speech")
    printed, seconds = timed("-m", "onnxgrad", "finetune", source, *options)
    figures = re.findall(r"^held out +(.*): (\S+) before, (\S+) after", printed, re.MULTILINE)
    kept = re.search(r"^kept +step (\d+)", printed, re.MULTILINE)
    with (out / "losses.csv").open() as file:
        losses = [line["held_out_loss"] for line in csv.DictReader(file)]
    ours = [f"{name} {before} to {after}" for name, before, after in figures]
    ours.append(f"loss {float(losses[0]):.3f} to {float(losses[int(kept[1]) if kept else -1]):.3f}")
    peer = timed(HERE / "task_peer.py", task, case.model, source, data, held_out, case.steps)
    return f"| {task} | {', '.join(ours)} | {peer[0].strip()} | {seconds:.0f} | {peer[1]:.0f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("tasks", nargs="*", metavar="TASK", default=list(CASES))
    flags = parser.parse_args()
    print("| Task | onnxgrad | PyTorch | Our seconds | PyTorch's |\n|---|---|---|---|---|")
    for task in flags.tasks:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(task, flags.models, Path(scratch)), flush=True)


if __name__ == "__main__":
    main()
