"""`onnxgrad inspect`: tells what a model can train, and a command to start from."""

import argparse
from pathlib import Path

from onnxgrad import _core


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path)
    parser.add_argument("--json", action="store_true", help="print all of it, for a program")
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    print(_core.inspect_model(flags.model, flags.json), end="")
