"""Writes the folder that stands in for the source: the tuned model, and what a server reads."""

import filecmp
import fnmatch
import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import onnxgrad
from onnxgrad.finetuning.files import replacing
from onnxgrad.finetuning.source import Source, is_weights, read_json

# The folder is made to be shipped, and any file that is not known here may be private.
_CONFIGS = ("genai", "generation", "tokenizer", "preprocessor", "processor", "quantize", "ort")
_SERVED = [f"{kind}_config.json" for kind in _CONFIGS]
_SERVED += ["config.json", "special_tokens_map.json", "added_tokens.json"]
_SERVED += ["tokenizer.*", "vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken"]
_SERVED += ["tekken.json", "chat_template.json", "*.jinja"]
_SERVED += ["configuration_*.py", "tokenization_*.py", "processing_*.py"]
_SERVED += ["readme.md", "licen[cs]e*", "notice*", "use_policy*"]
# Transformers.js finds a model's file by the "dtype" of its config.
_DTYPE_OF_SUFFIX = {"quantized": "q8"} | {
    dtype: dtype for dtype in ("fp16", "int8", "uint8", "q4", "q4f16", "bnb4")
}


def write_tuned_folder(
    source: Source, artifacts: Path, checkpoint: Path, folder: Path, private: Sequence[Path]
) -> list[str]:
    """Returns the names of the files that were left out, as copies of `private` always are."""
    left_out, private = [], [path for path in private if path.exists()]
    for name in source.files():
        original, copy = source.folder / name, folder / name
        if is_weights(name):
            continue
        if _is_served(name) and not any(filecmp.cmp(original, path) for path in private):
            _copy(original, copy)
        else:
            left_out.append(name)
            # Earlier releases copied every file.
            if copy.is_file() and filecmp.cmp(original, copy, shallow=False):
                copy.unlink()
    onnxgrad.export_model(artifacts, folder / source.model_file, checkpoint, model=source.model)
    _point_configs_at(folder, source.model_file)
    return left_out


def _is_served(name: str) -> bool:
    leaf = PurePosixPath(name).name.lower()
    return any(fnmatch.fnmatchcase(leaf, pattern) for pattern in _SERVED)


def _copy(original: Path, copy: Path) -> None:
    """Mends a copy that is cut short, and keeps one that was edited."""
    content = original.read_bytes()
    if not copy.exists() or content.startswith(copy.read_bytes()):
        with replacing(copy) as draft:
            draft.write_bytes(content)


def _point_configs_at(folder: Path, model_file: str) -> None:
    """The source's configs may name variants and data files that the tuned folder lacks."""
    model = folder / model_file
    config = read_json(folder / "config.json")
    for_web = dict(config.get("transformers.js_config", {}))
    has_data = model.with_name(f"{model.name}_data").exists()
    if "use_external_data_format" in for_web:
        for_web["use_external_data_format"] = {model.name: 1} if has_data else False
    if "dtype" in for_web:
        for_web["dtype"] = _DTYPE_OF_SUFFIX.get(model.stem.rpartition("_")[2], "fp32")
    if "device_config" in for_web:
        for_web["device_config"] = {
            device: {k: v for k, v in own.items() if k not in ("dtype", "use_external_data_format")}
            for device, own in for_web["device_config"].items()
        }
    if for_web != config.get("transformers.js_config", {}):
        _write_json(folder / "config.json", config | {"transformers.js_config": for_web})

    config = read_json(folder / "genai_config.json")
    decoder = config.get("model", {}).get("decoder", {})
    if decoder.get("filename", model_file) != model_file:
        decoder["filename"] = model_file
        _write_json(folder / "genai_config.json", config)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as draft:
        draft.write_text(json.dumps(content, indent=2) + "\n")
