"""Tiny models of each kind as Optimum exports them, and the programs that serve such folders."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
from decoder_exports import optimum_packages
from onnxruntime.quantization import quantize_dynamic
from public_models import CACHE

PROGRAMS = Path(__file__).with_name("task_programs")
TRANSFORMERS_JS = "@huggingface/transformers@4.3.2"


def _cached(name, fill):
    """A folder that is made once, also by tests that run in parallel."""
    folder = CACHE.parent / name
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            draft = folder.with_name(f"{name}-draft")
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            fill(draft)
            draft.rename(folder)
    return folder


def _output_of(command, **options):
    words = list(map(str, command))
    process = subprocess.run(words, capture_output=True, text=True, timeout=600, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def _with_optimum(program, *arguments):
    environment = os.environ | {"PYTHONPATH": str(optimum_packages())}
    return _output_of([sys.executable, PROGRAMS / program, *arguments], env=environment)


def exported(name):
    """The ONNX folder. PyTorch's lies beside it, with "-torch" at the end of its name."""
    recipe = (PROGRAMS / "export.py").read_bytes() + optimum_packages().name.encode()
    version = hashlib.sha256(recipe).hexdigest()[:8]
    return _cached(f"tasks-{version}", lambda folder: _with_optimum("export.py", folder)) / name


def for_the_web(name, folder):
    """The same as Transformers.js's models have it: in onnx/, and quantized to 8 bits too."""
    shutil.copytree(exported(name), folder)
    (folder / "onnx").mkdir()
    for model in sorted(folder.glob("*.onnx")):
        quantize_dynamic(
            model,
            folder / "onnx" / f"{model.stem}_quantized.onnx",
            op_types_to_quantize=["MatMul"],
            extra_options={"EnableSubgraph": True},
        )
        model.rename(folder / "onnx" / model.name)
    return folder


def served_by_optimum(requests):
    """Each request has a pipeline's "task", a "folder" and an "input". Gives the answers."""
    return json.loads(_with_optimum("serve.py", json.dumps(requests, default=str)).splitlines()[-1])


def served_by_transformers_js(requests):
    def install(folder):
        _output_of(["npm", "install", "--ignore-scripts", "--prefix", folder, TRANSFORMERS_JS])

    packages = _cached(f"transformers-js-{TRANSFORMERS_JS.rpartition('@')[2]}", install)
    # A program that comes through stdin finds the packages of its working folder.
    command = ["node", "--input-type=module", "-", json.dumps(requests, default=str)]
    output = _output_of(command, input=(PROGRAMS / "serve.mjs").read_text(), cwd=packages)
    return json.loads(output.splitlines()[-1])
