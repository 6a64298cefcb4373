"""`onnxgrad export`: writes a model for inference with the trained weights."""

import argparse
from pathlib import Path

from onnxgrad.export import FORMATS, export_model


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("artifacts", metavar="DIR", type=Path, help="artifacts of either target")
    parser.add_argument(
        "-o",
        "--output",
        metavar="OUT",
        type=Path,
        required=True,
        help="the model to write, or the folder for another --format",
    )
    parser.add_argument(
        "--checkpoint",
        metavar="FILE",
        type=Path,
        help="the trained weights (default: those in DIR)",
    )
    parser.add_argument(
        "--output-name",
        metavar="NAME",
        nargs="+",
        action="extend",
        help="tensors to output (default: the original model's outputs)",
    )
    parser.add_argument("--prefix", metavar="TEXT", default="", help="that of the artifacts' files")
    parser.add_argument(
        "--keep-adapters", action="store_true", help="do not merge LoRA adapters into the weights"
    )
    parser.add_argument(
        "--external-data", action="store_true", help="put the weights into OUT.data at any size"
    )
    parser.add_argument(
        "--model", metavar="FILE", type=Path, help="the original model, if it has moved"
    )
    parser.add_argument(
        "--format", choices=FORMATS, default="onnx", help="a whole model (default), or adapters"
    )
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    report = export_model(
        flags.artifacts,
        flags.output,
        flags.checkpoint,
        output_names=flags.output_name,
        prefix=flags.prefix,
        keep_adapters=flags.keep_adapters,
        external_data=flags.external_data,
        model=flags.model,
        format=flags.format,
    )
    print(f"weights  {report.checkpoint}")
    for kind, entries in (("input", report.inputs), ("output", report.outputs)):
        for entry in entries:
            print(f"{kind:8} {entry.name!r}: {entry.type}")
    folder = flags.output.parent if flags.format == "onnx" else flags.output
    for file in report.files:
        print(f"wrote    {folder / file.name} ({file.size:,} bytes)")
