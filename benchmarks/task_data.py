"""Small data sets for each task of `onnxgrad finetune`, from what a developer's machine has:
the functions of Python's standard library, and the handwritten digits of scikit-learn."""

import ast
import csv
import json
import random
import re
import subprocess
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

PACKAGES = ("asyncio", "email", "importlib", "logging", "unittest", "xml")


class Function(NamedTuple):
    package: str
    name: str
    summary: str
    statement: str  # One of its body.


def functions() -> list[Function]:
    found = {}
    for package in PACKAGES:
        for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
            for node in ast.walk(ast.parse(path.read_bytes())) if "test" not in path.parts else ():
                if isinstance(node, ast.FunctionDef) and (text := ast.get_docstring(node)):
                    summary, name = " ".join(text.split()[:16]), node.name.strip("_")
                    statement = ast.unparse(node.body[-1]).splitlines()[0]
                    found[name] = Function(package, name, summary, statement)
    return random.Random(0).sample(list(found.values()), len(found))


def _tagged(function: Function) -> dict[str, Any]:
    """The words of a statement without its punctuation. Those that were called are the entities."""
    words = re.findall(r"(\w+)(\(?)", function.statement)[:16] or [("pass", "")]
    return {"tokens": [w for w, _ in words], "tags": ["B-CALL" if c else "O" for _, c in words]}


_RECORDS: dict[str, Callable[[Function, Function], dict[str, Any]]] = {
    "chat": lambda f, _: {"prompt": f"{f.package}.{f.name}:", "completion": f" {f.summary}"},
    "preferences": lambda f, other: {
        "prompt": f"{f.package}.{f.name}:",
        "chosen": f" {f.summary}",
        "rejected": f" {other.summary}",
    },
    "text-to-text": lambda f, _: {"prompt": f.summary, "completion": f.name.replace("_", " ")},
    "text-classes": lambda f, _: {"text": f.summary, "label": f.package},
    "token-classes": lambda f, _: _tagged(f),
    "embeddings": lambda f, _: {"anchor": f.summary, "positive": f.statement[:60]},
}


def write(task: str, path: Path, part: slice) -> Path:
    """Writes that part of the task's examples, and returns what --data takes."""
    if task == "image-classes":
        pixels, digits = load_digits(return_X_y=True)
        for index in np.random.default_rng(0).permutation(len(digits))[part]:
            (path / str(digits[index])).mkdir(parents=True, exist_ok=True)
            picture = Image.fromarray((pixels[index].reshape(8, 8) * 15).astype(np.uint8))
            picture.save(path / str(digits[index]) / f"{index}.png")
    elif task == "speech":
        _speak(
            [f.name for f in functions() if re.fullmatch("[a-z]+(_[a-z]+)+", f.name)][part], path
        )
    else:
        chosen = functions()[part]
        records = (_RECORDS[task](f, other) for f, other in zip(chosen, chosen[1:] + chosen[:1]))
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def _speak(names: Sequence[str], folder: Path) -> None:
    folder.mkdir()
    rows = [(f"{name}.wav", name.replace("_", " ")) for name in names]
    for file, words in rows:
        subprocess.run(["espeak-ng", "-w", folder / file, words], check=True)
    with (folder / "metadata.csv").open("w", newline="") as table:
        csv.writer(table).writerows([("file_name", "text"), *rows])
