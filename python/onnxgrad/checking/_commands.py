"""`onnxgrad verify` and `onnxgrad compare`."""

import argparse
import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from onnxgrad.checking import Verdict, compare, verify
from onnxgrad.errors import Error, OptionError

_EXIT_CODES = {Verdict.AGREES: 0, Verdict.DISAGREES: 1, Verdict.UNDECIDED: 3}


def declare_verify(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if all agrees, 1 if not, and 3 if something stays undecided."
    parser.add_argument("directory", metavar="DIR", type=Path, help="or the path of a manifest")
    parser.add_argument(
        "--model", metavar="FILE", type=Path, help="the forward model, to check the loss against"
    )
    parser.add_argument(
        "--parameters", metavar="PATTERN", nargs="+", action="extend", help="check only these"
    )
    _declare_shared(parser, "relative to a gradient's norm (default 2e-3; 3e-2 in float16)")
    parser.set_defaults(run=_run_verify)


def declare_compare(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if the outputs agree, and 1 if not."
    for side in ("a", "b"):
        parser.add_argument(side, metavar=side.upper(), type=Path, help="a model, or artifacts")
    parser.add_argument(
        "--optimize", choices=["a", "b", "both"], help="let onnxruntime optimise this side first"
    )
    parser.add_argument("--pairs", action="store_true", help="list every pair of equal tensors")
    _declare_shared(
        parser, "relative to a tensor's largest element (default 1e-4; 1e-2 in float16)"
    )
    parser.set_defaults(run=_run_compare)


def _declare_shared(parser: argparse.ArgumentParser, tolerance_help: str) -> None:
    parser.add_argument(
        "--inputs", metavar="FILE", type=Path, help="an .npz file; what it lacks is made up"
    )
    parser.add_argument(
        "--dim",
        metavar="NAME=SIZE",
        type=_dim,
        nargs="+",
        action="extend",
        default=[],
        help="the size of a symbolic dimension",
    )
    parser.add_argument("--tolerance", metavar="X", type=float, help=tolerance_help)
    parser.add_argument("--seed", metavar="N", type=int, default=0, help="of what is made up")


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE, such as batch=8")
    return name, int(size)


def _show_progress(done: int, total: int) -> None:
    print(f"\rchecked {done} of {total}" if done < total else "\r\033[K", end="", file=sys.stderr)


def _with_flags(text: object) -> str:
    """The library's messages name keywords, in backquotes."""
    keyword = r"`(dim|inputs|model|parameters|stop_gradient)`"
    return re.sub(keyword, lambda found: "--" + found[1].replace("_", "-"), str(text))


@contextlib.contextmanager
def _errors_for_a_shell() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Error("interrupted") from None
    except Error as error:
        raise (OptionError if isinstance(error, OptionError) else Error)(
            _with_flags(error)
        ) from error
    except Exception as error:  # The files may come from anywhere, and be invalid in any way.
        raise Error(
            f"the check failed with {error!r}. See whether onnx.checker accepts the models."
        ) from error


@_errors_for_a_shell()
def _run_verify(flags: argparse.Namespace) -> None:
    findings = verify(
        flags.directory,
        model=flags.model,
        inputs=flags.inputs,
        dim=dict(flags.dim),
        parameters=flags.parameters,
        tolerance=flags.tolerance,
        seed=flags.seed,
        on_progress=_show_progress if sys.stderr.isatty() else None,
    )
    print(_with_flags(findings))
    if not findings:
        sys.exit(_EXIT_CODES[findings.verdict])


@_errors_for_a_shell()
def _run_compare(flags: argparse.Namespace) -> None:
    findings = compare(
        flags.a,
        flags.b,
        inputs=flags.inputs,
        dim=dict(flags.dim),
        optimize=flags.optimize,
        tolerance=flags.tolerance,
        seed=flags.seed,
    )
    print(findings.format(pairs=flags.pairs))
    if not findings:
        sys.exit(1)
