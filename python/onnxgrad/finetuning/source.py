"""A model's folder, as ONNX Runtime GenAI, Optimum or Transformers.js lay it out."""

import contextlib
import enum
import fnmatch
import functools
import hashlib
import json
import re
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub

from onnxgrad.errors import FileAccessError, InvalidFileError, OptionError
from onnxgrad.finetuning.outline import Dims, Outline

# Other forms of the same weights. In a tuned folder they would still be the untuned ones.
_WEIGHTS = ["*.onnx", "*.onnx[._]data*", "*.ort", "*.safetensors", "*.bin", "*.gguf", "*.h5"]
_WEIGHTS += ["*.msgpack", "*.ot", "*.pt", "*.pth", "*.tflite", "*.mlmodel", "*.index.json"]
_USUAL_LENGTH = 2048
_USUAL_NAMES = ["encoder_model.onnx", "model.onnx", "decoder_model_merged.onnx"]
_USUAL_NAMES += ["decoder_model.onnx"]
# The files of one model differ in this part of their names. The first that is there trains.
_PARTS = ["encoder_model", "decoder_model", "decoder_model_merged", "decoder_with_past_model"]
_PART_NAME = re.compile(rf"(.*/)?({'|'.join(sorted(_PARTS, key=len, reverse=True))})([^/]*\.onnx)")
_ENCODER_HEADS = re.compile("For(MaskedLM|PreTraining|QuestionAnswering|.*Classification)")


class Kind(enum.Enum):
    DECODER = "a decoder of text"
    TEXT_TO_TEXT = "an encoder of text with its decoders"
    SPEECH = "Whisper's encoder with its decoders"
    TEXT_ENCODER = "an encoder of text"
    IMAGE_ENCODER = "an encoder of pictures"
    OTHER = "of another kind"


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
    other_files: tuple[str, ...] = ()  # Beside it: an encoder's decoders, or a decoder's forms.

    @property
    def model(self) -> Path:
        return self.folder / self.model_file

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        return read_json(self.folder / "config.json")

    @functools.cached_property
    def outline(self) -> Outline:
        return Outline.of(self.model)

    @property
    def main_output(self) -> tuple[str, Dims]:
        outputs = self.outline.outputs
        return ("logits", outputs["logits"]) if "logits" in outputs else next(iter(outputs.items()))

    @functools.cached_property
    def kind(self) -> Kind:
        inputs = self.outline.inputs
        if not self.outline.outputs:
            return Kind.OTHER
        if _is_encoder_file(self.model_file) and self.other_files:
            if "input_features" in inputs and self.config.get("model_type") == "whisper":
                return Kind.SPEECH
            return Kind.TEXT_TO_TEXT if "input_ids" in inputs else Kind.OTHER
        if set(inputs) == {"pixel_values"}:
            return Kind.IMAGE_ENCODER
        if "input_ids" not in inputs or {"pixel_values", "encoder_hidden_states"} & set(inputs):
            return Kind.OTHER
        return Kind.DECODER if self._scores_next_tokens() else Kind.TEXT_ENCODER

    def describe(self) -> str:
        inputs, outputs = (
            ", ".join([*names][:4]) for names in (self.outline.inputs, self.outline.outputs)
        )
        return f"{self.kind.value} (from {inputs or 'nothing'} to {outputs or 'nothing'})"

    def _scores_next_tokens(self) -> bool:
        name, dims = self.main_output
        is_features = "hidden" in name or "embed" in name
        has_other_head = _ENCODER_HEADS.search(str(self.config.get("architectures")))
        is_bidirectional = "token_type_ids" in self.outline.inputs and not any(
            name.startswith("past") for name in self.outline.inputs
        )
        return not (is_features or len(dims) == 2 or has_other_head or is_bidirectional)

    @staticmethod
    def find(name: str, model_file: str | None) -> "Source":
        if Path(name).is_file():
            raise OptionError(
                f"{name!r} is a file. Give the folder that holds tokenizer.json, and name the "
                "model in it with --model-file."
            )
        if not Path(name).is_dir():
            return _download(name, model_file)
        if (Path(name) / "losses.csv").exists() and (tuned := Path(name) / "model").is_dir():
            raise OptionError(f"{name!r} is the output of a run. Give its model, {str(tuned)!r}.")
        return _in_folder(name, Path(name), model_file)

    def digest(self) -> str:
        """Of the model and the data files that are named after it."""
        return self._digest(name for name in self.files() if name.startswith(self.model_file))

    def digest_of_other_data(self) -> str:
        beside = PurePosixPath(self.model_file).parent
        data = {str(beside / name) for name in self.outline.data_files}
        return self._digest(
            name for name in self.files() if name in data and not name.startswith(self.model_file)
        )

    def digest_of_other_files(self) -> str:
        return self._digest(name for name in self.files() if name.startswith(self.other_files))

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
        config = self.config | read_json(self.folder / "genai_config.json").get("model", {})
        keys = ("context_length", "max_position_embeddings", "n_positions")
        context = min((int(config[key]) for key in keys if config.get(key)), default=sys.maxsize)
        if wanted and wanted > context:
            raise OptionError(f"the model sees {context} tokens, so give --max-length {context}.")
        return LengthLimit(wanted or min(context, _USUAL_LENGTH), context, cuts=bool(wanted))


def _in_folder(name: str, folder: Path, model_file: str | None) -> Source:
    decoder = read_json(folder / "genai_config.json").get("model", {}).get("decoder", {})
    files = _files_in(folder)
    chosen = _choose(name, files, model_file or decoder.get("filename"))
    return _narrowed(folder, _files_of_model(chosen, files))


def _narrowed(folder: Path, model_files: list[str]) -> Source:
    """GenAI's repositories hold each variant in a subfolder that is complete in itself."""
    model = folder / model_files[0]
    if (model.parent / "genai_config.json").exists():
        return Source(model.parent, model.name)
    return Source(folder, model_files[0], tuple(model_files[1:]))


def _is_encoder_file(name: str) -> bool:
    return PurePosixPath(name).name.startswith(_PARTS[0])


def _files_of_model(chosen: str, files: list[str]) -> list[str]:
    """The files of the chosen one's precision, the encoder first. A lone decoder is as chosen."""
    if not (parts := _PART_NAME.fullmatch(chosen)):
        return [chosen]
    names = [f"{parts[1] or ''}{part}{parts[3]}" for part in _PARTS]
    found = [name for name in names if name in files]
    return found if _is_encoder_file(found[0]) else [chosen, *(n for n in found if n != chosen)]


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
            f"{source!r} holds no ONNX model. Make one with `optimum-cli export onnx` or `python "
            "-m onnxruntime_genai.models.builder`, or choose a model that comes with one."
        )
    if not wanted and len(_files_of_model(models[0], files)) == len(models):
        return models[0]
    raise OptionError(
        f"{source!r} has no {wanted or 'model.onnx'!r}. Give --model-file with one of: "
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
    chosen = _files_of_model(_choose(name, files, model_file), files)
    needed = [file for file in files if file.startswith(tuple(chosen)) or not is_weights(file)]
    return _narrowed(Path(huggingface_hub.snapshot_download(name, allow_patterns=needed)), chosen)
