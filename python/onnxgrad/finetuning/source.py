"""The folder of a language model, as ONNX Runtime GenAI, Optimum or Transformers.js lay it out."""

import fnmatch
import hashlib
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub

from onnxgrad.errors import FileAccessError, InvalidFileError, OptionError

# Other forms of the same weights. In a tuned folder they would still be the untuned ones.
_WEIGHTS = ["*.onnx", "*.onnx[._]data*", "*.ort", "*.safetensors", "*.bin", "*.gguf", "*.h5"]
_WEIGHTS += ["*.msgpack", "*.ot", "*.pt", "*.pth", "*.tflite", "*.mlmodel", "*.index.json"]
_USUAL_LENGTH = 1024
_USUAL_NAMES = ["model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx"]


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InvalidFileError(f"{str(path)!r} is damaged: {error}. Download it again.") from error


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
        folder = Path(name)
        decoder = read_json(folder / "genai_config.json").get("model", {}).get("decoder", {})
        chosen = _choose(name, _files_in(folder), model_file or decoder.get("filename"))
        return _narrowed(folder, chosen)

    def digest(self) -> str:
        """Of the model and its data files."""
        digest = hashlib.sha256()
        for name in _files_in(self.folder):
            if name.startswith(self.model_file):
                with (self.folder / name).open("rb") as file:
                    while chunk := file.read(1 << 20):
                        digest.update(chunk)
        return digest.hexdigest()

    def checked_length(self, wanted: int | None) -> int:
        """The most tokens of an example, within the model's context."""
        config = read_json(self.folder / "config.json")
        config |= read_json(self.folder / "genai_config.json").get("model", {})
        keys = ("context_length", "max_position_embeddings", "n_positions")
        context = min((int(config[key]) for key in keys if key in config), default=sys.maxsize)
        if wanted and wanted > context:
            raise OptionError(f"the model sees {context} tokens, so give --max-length {context}.")
        return wanted or min(context, _USUAL_LENGTH)

    def copy_all_but_weights(self, destination: Path) -> None:
        for name in _files_in(self.folder):
            if not _is_weights(name) and not (destination / name).exists():
                (destination / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.folder / name, destination / name)


def _narrowed(folder: Path, model_file: str) -> Source:
    """GenAI's repositories hold each variant in a subfolder that is complete in itself."""
    model = folder / model_file
    is_complete = (model.parent / "genai_config.json").exists()
    return Source(model.parent, model.name) if is_complete else Source(folder, model_file)


def _files_in(folder: Path) -> list[str]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return sorted(p.as_posix() for p in paths if not any(part[0] == "." for part in p.parts))


def _is_weights(name: str) -> bool:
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
        raise FileAccessError(
            f"{name!r} is no folder here, and the Hugging Face hub does not serve it: {error}\n"
            "Check the spelling and the connection; a gated model needs `hf auth login`."
        ) from error
    chosen = _choose(name, files, model_file)
    needed = [file for file in files if file.startswith(chosen) or not _is_weights(file)]
    return _narrowed(Path(huggingface_hub.snapshot_download(name, allow_patterns=needed)), chosen)
