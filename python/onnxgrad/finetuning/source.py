"""The folder of a language model, as ONNX Runtime GenAI, Optimum or Transformers.js lay it out."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub
import onnx
from google.protobuf.message import DecodeError

from onnxgrad.errors import FileAccessError, InvalidFileError, OptionError

# Other forms of the same weights. In a tuned folder they would still be the untuned ones.
_WEIGHTS = ["*.onnx", "*.onnx[._]data*", "*.ort", "*.safetensors", "*.bin", "*.gguf", "*.h5"]
_WEIGHTS += ["*.msgpack", "*.ot", "*.pt", "*.pth", "*.tflite", "*.mlmodel", "*.index.json"]
_USUAL_LENGTH = 2048
_USUAL_NAMES = ["model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"]


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InvalidFileError(f"{str(path)!r} is damaged: {error}. Download it again.") from error


@dataclass(frozen=True)
class LengthLimit:
    tokens: int  # Of one example.
    context: int = sys.maxsize  # The most that the model sees.
    cuts: bool = False  # Whether the user asked that longer examples lose their ends.


@dataclass(frozen=True)
class Source:
    folder: Path
    model_file: str  # Within the folder.

    @property
    def model(self) -> Path:
        return self.folder / self.model_file

    @staticmethod
    def find(name: str, model_file: str | None) -> "Source":
        if Path(name).is_file():
            raise OptionError(
                f"{name!r} is a file. Give the folder that holds tokenizer.json, and name the "
                "model in it with --model-file."
            )
        if not Path(name).is_dir():
            return _download(name, model_file)
        return _in_folder(name, Path(name), model_file)

    @functools.cached_property
    def outline(self) -> onnx.GraphProto:
        """The outputs, and the weights without their values. Empty for a damaged file."""
        try:
            graph = onnx.load(self.model, load_external_data=False).graph
        except DecodeError:  # Generation tells what is wrong with it.
            return onnx.GraphProto()
        outline = onnx.GraphProto(output=graph.output)
        for tensor in graph.initializer:
            outline.initializer.add(name=tensor.name, external_data=tensor.external_data)
        return outline

    def digest(self) -> str:
        """Of the model and the data files that are named after it."""
        return self._digest(name for name in self.files() if name.startswith(self.model_file))

    def digest_of_other_data(self) -> str:
        entries = (entry for tensor in self.outline.initializer for entry in tensor.external_data)
        beside = PurePosixPath(self.model_file).parent
        data = {str(beside / e.value) for e in entries if e.key == "location"}
        return self._digest(
            name for name in self.files() if name in data and not name.startswith(self.model_file)
        )

    def files(self) -> list[str]:
        return _files_in(self.folder)

    def _digest(self, names: Iterable[str]) -> str:
        digest = hashlib.sha256()
        for name in names:
            with (self.folder / name).open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
        return digest.hexdigest()

    def length_limit(self, wanted: int | None) -> LengthLimit:
        config = read_json(self.folder / "config.json")
        config |= read_json(self.folder / "genai_config.json").get("model", {})
        keys = ("context_length", "max_position_embeddings", "n_positions")
        context = min((int(config[key]) for key in keys if config.get(key)), default=sys.maxsize)
        if wanted and wanted > context:
            raise OptionError(f"the model sees {context} tokens, so give --max-length {context}.")
        return LengthLimit(wanted or min(context, _USUAL_LENGTH), context, cuts=bool(wanted))


def _in_folder(name: str, folder: Path, model_file: str | None) -> Source:
    decoder = read_json(folder / "genai_config.json").get("model", {}).get("decoder", {})
    return _narrowed(
        folder, _choose(name, _files_in(folder), model_file or decoder.get("filename"))
    )


def _narrowed(folder: Path, model_file: str) -> Source:
    """GenAI's repositories hold each variant in a subfolder that is complete in itself."""
    model = folder / model_file
    is_complete = (model.parent / "genai_config.json").exists()
    return Source(model.parent, model.name) if is_complete else Source(folder, model_file)


def _files_in(folder: Path) -> list[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(p.as_posix() for p in paths if not any(part[0] == "." for part in p.parts))


def is_weights(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in _WEIGHTS)


def _choose(source: str, files: list[str], wanted: str | None) -> str:
    models = [name for name in files if name.endswith(".onnx")]
    for name in [wanted] if wanted else _USUAL_NAMES:
        for path in (name, f"onnx/{name}"):
            if path in models:
                return path
    if not models:
        raise OptionError(
            f"{source!r} holds no ONNX model. Make one with `python -m "
            "onnxruntime_genai.models.builder`, or choose a model that comes with one."
        )
    if len(models) == 1 and not wanted:
        return models[0]
    raise OptionError(
        f"{source!r} has no {wanted or _USUAL_NAMES[0]!r}. Give --model-file with one of: "
        + ", ".join(map(repr, models))
    )


def _download(name: str, model_file: str | None) -> Source:
    """Fetches the one model with its data, and the files that are no weights."""
    try:
        files = huggingface_hub.list_repo_files(name)
    except Exception as error:  # Those of the hub's client and of its transport share no base.
        with contextlib.suppress(OSError, ValueError):  # Not in the cache, or no name of the hub.
            cached = huggingface_hub.snapshot_download(
                name, local_files_only=True, allow_patterns=[]
            )
            return _in_folder(name, Path(cached), model_file)
        raise FileAccessError(
            f"{name!r} is no folder here, and the Hugging Face hub does not serve it: {error}\n"
            "Check the spelling and the connection; a gated model needs `hf auth login`."
        ) from error
    chosen = _choose(name, files, model_file)
    needed = [file for file in files if file.startswith(chosen) or not is_weights(file)]
    return _narrowed(Path(huggingface_hub.snapshot_download(name, allow_patterns=needed)), chosen)
