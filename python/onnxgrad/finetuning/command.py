"""The options of `onnxgrad finetune`."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from onnxgrad.errors import Error


def _number(
    kind: type[float], is_valid: Callable[[float], bool], what: str
) -> Callable[..., float]:
    def number(text: str) -> float:
        if not is_valid(value := kind(text)):
            raise argparse.ArgumentTypeError(f"{text} is not {what}")
        return value

    return number


_COUNT = _number(int, lambda value: value > 0, "positive")
_POSITIVE = _number(float, lambda value: 0 < value < math.inf, "positive")
_SHARE = _number(float, lambda value: 0 <= value < 1, "at least 0 and below 1")
_SEED = _number(int, lambda value: 0 <= value < 2**32, "from 0 to 2^32 - 1")


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="FOLDER", help="the model's folder, or its name on the Hugging Face hub")
    add("--data", metavar="FILE", type=Path, required=True, help="the examples, as JSON Lines")
    add("-o", "--output", metavar="OUT", type=Path, required=True, help="the folder to write")
    add("--model-file", metavar="FILE", help="which ONNX file in FOLDER (default: model.onnx)")
    add("--steps", metavar="N", type=_COUNT, help="default: three passes over the examples")
    add("--batch-size", metavar="N", type=_COUNT, default=4, help="default: 4")
    add("--learning-rate", metavar="X", type=_POSITIVE, default=3e-4, help="default: 3e-4")
    add(
        "--max-length",
        metavar="N",
        type=_COUNT,
        help="cut examples after N tokens (default: cut none, and refuse a chat of over 2048)",
    )
    add("--ignore-keys", metavar="KEY", nargs="+", default=[], help="of the examples, not to learn")
    add("--new-examples", action="store_true", help="go on with the run in OUT on other examples")
    held_out = parser.add_mutually_exclusive_group().add_argument
    held_out("--eval-data", metavar="FILE", type=Path, help="examples to evaluate on")
    held_out(
        "--hold-out",
        metavar="SHARE",
        type=_SHARE,
        help="of the examples, to evaluate on (default: 0.1, or none of fewer than 20)",
    )
    add("--lora", metavar="PATTERN", nargs="+", default=["all-linear"], help="default: all-linear")
    add("--lora-rank", metavar="N", type=_COUNT, default=8, help="default: 8")
    add("--lora-alpha", metavar="X", type=_POSITIVE, help="default: twice the rank")
    add("--recompute", action="store_true", help="save memory, at some cost in time")
    add("--seed", metavar="N", type=_SEED, default=0, help="for the adapters and the order")
    add("--device", default="cpu", help="cpu, cuda or cuda:N")
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    try:
        from onnxgrad.finetuning.run import finetune
    except ModuleNotFoundError as error:
        raise Error(
            f"finetune needs {error.name}. Install the extra: pip install 'onnxgrad[finetune]'"
        ) from error
    finetune(flags)
