"""The whole journey, from a downloaded ONNX file to a tuned one, with PyTorch out of reach."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "sentence_embeddings.py"


def test_the_exported_model_keeps_what_was_learned(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('this example must do without PyTorch')")
    paths = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    process = subprocess.run(
        [sys.executable, EXAMPLE, "-o", tmp_path / "tuned.onnx"],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr

    rows = re.findall(r"held-out score +(\S+)% +mean lead (\S+)", process.stdout)
    downloaded, *_, trained, exported = [tuple(map(float, row)) for row in rows]
    assert trained[0] >= downloaded[0] + 30
    assert exported == pytest.approx(trained, abs=1e-4)
    graph = onnx.load(tmp_path / "tuned.onnx").graph
    assert [value.name for value in graph.output] == ["last_hidden_state"]
    assert not [tensor.name for tensor in graph.initializer if "lora" in tensor.name]
