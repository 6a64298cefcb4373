"""Reads a LoRA adapter that PEFT saved, and finds its matrices' places in a set of artifacts."""

import contextlib
import hashlib
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgrad.api import CheckpointState
from onnxgrad.errors import InvalidFileError, ModelError, UnknownNameError
from onnxgrad.finetuning.source import Kind, Source, read_json
from onnxgrad.manifest import read_manifest

Matrix = NDArray[np.float32]

_CONFIG, _TENSORS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR_NAME = re.compile(
    r"base_model\.model\.(?P<module>\w[\w.]*)\.lora_(?:([AB])\.weight|embedding_([AB]))"
)
_ENCODER = re.compile(r"^(model\.)?encoder\.")
# PEFT's variants are off by default, so any other entry that is set is refused, also a future one.
_UNDERSTOOD_ENTRIES = {"peft_type", "r", "lora_alpha", "use_rslora", "init_lora_weights", "bias"}
_UNDERSTOOD_ENTRIES |= {"target_modules", "exclude_modules", "layers_to_transform"}
_ENTRIES_WITHOUT_EFFECT = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version"}
_ENTRIES_WITHOUT_EFFECT |= {"task_type", "inference_mode", "lora_dropout", "fan_in_fan_out"}
_ENTRIES_WITHOUT_EFFECT |= {"megatron_core", "qalora_group_size", "layers_pattern", "eva_config"}
_ENTRIES_WITHOUT_EFFECT |= {"runtime_config"}
# The other starts, such as PiSSA's, also change the model's own weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE = "Merge it with PEFT's merge_and_unload(), and export that model to ONNX."
_OTHER_MODEL = "Give the ONNX export of the model that it was trained on"


class PeftAdapter:
    def __init__(self, folder: Path, source: Source) -> None:
        self._folder = folder
        for name in (_CONFIG, _TENSORS):
            if not (folder / name).is_file():
                raise InvalidFileError(
                    f"--adapter: there is no {str(folder / name)!r}. Give the folder that PEFT's "
                    "save_pretrained() wrote, with safe_serialization=True."
                )
        self._config = config = read_json(folder / _CONFIG)
        self._check_config()
        self.rank: int = config["r"]
        # rsLoRA divides by the root of the rank.
        self.alpha: float = config["lora_alpha"] * self.rank ** (
            0.5 * bool(config.get("use_rslora"))
        )
        self._modules = self._read_modules()
        if source.kind in (Kind.TEXT_TO_TEXT, Kind.SPEECH):
            # The file of an encoder names its layers from the encoder.
            self._modules = {_ENCODER.sub("", name): m for name, m in self._modules.items()}

    def describe(self) -> str:
        base = self._config.get("base_model_name_or_path")
        text = f"{self._folder}, of rank {self.rank} on {len(self._modules)} layers"
        return f"{text}, trained on {base!r}" if base else text

    def digest(self) -> str:
        return hashlib.sha256((self._folder / _TENSORS).read_bytes()).hexdigest()

    def patterns(self) -> list[str]:
        """For `--lora`. A target without a number means every block, so a deeper model shows."""
        config, targets = self._config, self._config["target_modules"]
        is_narrowed = config.get("exclude_modules") or config.get("layers_to_transform") is not None
        if isinstance(targets, str) or is_narrowed:
            return sorted(self._modules)
        leaves = tuple(f".{target}" for target in targets if not re.search(r"\b\d+\b", target))
        return sorted(
            {re.sub(r"\.\d+(?=\.)", ".*", m) if m.endswith(leaves) else m for m in self._modules}
        )

    @contextlib.contextmanager
    def blamed_for_unknown_layers(self) -> Iterator[None]:
        """Around a generation with `patterns`, whose own message would speak of `--lora`."""
        try:
            yield
        except UnknownNameError as error:
            if unknown := re.findall(r"'([^']+)' matches no weight", str(error)):
                raise self._refusal(
                    f"adapts layers that the model lacks: {_some(unknown)}. {_OTHER_MODEL}."
                ) from error
            raise

    def weights_for(self, artifacts: Path, state: CheckpointState) -> dict[str, Matrix]:
        """By the names in `state`, for a set that was generated with `patterns`."""
        adapters = read_manifest(artifacts / "manifest.json").adapters
        if nameless := [adapter.weight for adapter in adapters if not adapter.module]:
            raise self._refusal(
                f"cannot be placed, since the model does not tell the modules of {_some(nameless)}."
                f" Keep a GenAI model beside its genai_config.json. Or else: {_MERGE}"
            )
        modules = {adapter.module for adapter in adapters}
        if left := self._modules.keys() - modules:
            raise self._refusal(
                f"adapts {_some(left)}, which the model lacks, or where it has adapters already. "
                f"{_OTHER_MODEL}."
            )
        if missing := modules - self._modules.keys():
            raise self._refusal(
                f"targets {_some(missing)}, but holds nothing for that. {_OTHER_MODEL}."
            )

        weights: dict[str, Matrix] = {}
        for module, matrices in self._modules.items():
            # Several, where the export has cut the module's weight into pieces. They share A.
            pieces = [adapter for adapter in adapters if adapter.module == module]
            axis = 0 if pieces[0].kind == "convolution" else 1  # That of B's outputs.
            a, b = (matrices[side] if axis == 0 else matrices[side].T for side in "AB")
            own_a = state.parameters[pieces[0].a].data
            own_bs = [state.parameters[piece.b].data for piece in pieces]
            shapes = own_a.shape, np.concatenate(own_bs, axis).shape
            if (a.shape, b.shape) != shapes:
                raise self._refusal(
                    f"has matrices of {a.shape} and {b.shape} for {module!r}, but at its rank of "
                    f"{self.rank} the model needs {shapes[0]} and {shapes[1]}. {_OTHER_MODEL}."
                )
            ends = np.cumsum([own.shape[axis] for own in own_bs])
            for piece, part in zip(pieces, np.split(b, ends[:-1], axis), strict=True):
                weights[piece.a], weights[piece.b] = map(np.ascontiguousarray, (a, part))
        return weights

    def _check_config(self) -> None:
        config = self._config
        usual: dict[str, tuple[Any, ...]] = {
            "peft_type": ("LORA",),
            "bias": ("none",),
            "init_lora_weights": _PLAIN_STARTS,
        }
        known = _UNDERSTOOD_ENTRIES | _ENTRIES_WITHOUT_EFFECT
        others = [key for key in usual if config.get(key, usual[key][0]) not in usual[key]]
        if others := others or [key for key, value in config.items() if value and key not in known]:
            entries = ", ".join(f"{key!r} = {config[key]!r:.80}" for key in others)
            raise self._refusal(f"is no plain LoRA, since it has {entries}. {_MERGE}")
        rank, alpha, targets = (config.get(key) for key in ("r", "lora_alpha", "target_modules"))
        if not (
            (isinstance(rank, int) and rank > 0)
            and (isinstance(alpha, int | float) and 0 < alpha < math.inf)
            and (isinstance(targets, str | list) and all(isinstance(t, str) for t in targets))
        ):
            raise InvalidFileError(
                f"{str(self._folder / _CONFIG)!r} needs 'target_modules', and a positive 'r' and "
                "'lora_alpha'. Save the adapter again."
            )

    def _read_modules(self) -> dict[str, dict[str, Matrix]]:
        """Each module's "A" and "B", in PEFT's layout."""
        modules: dict[str, dict[str, Matrix]] = {}
        others = []
        for name, tensor in CheckpointState.load_checkpoint(self._folder / _TENSORS).parameters:
            found = _TENSOR_NAME.fullmatch(name)
            if found and self._is_target(found["module"]):
                matrix = np.array(tensor.data, np.float32)
                if not np.isfinite(matrix).all():
                    raise self._refusal(f"has a NaN or an infinity in {name!r}. Train it again.")
                modules.setdefault(found["module"], {})[found[2] or found[3]] = matrix
            else:
                others.append(name)
        if others:
            remedy = _MERGE
            if all(name.endswith(".base_layer.weight") for name in others):
                remedy = (
                    "If those are unchanged, save it with save_embedding_layers=False. "
                    f"Or else: {_MERGE}"
                )
            raise self._refusal(f"holds {_some(others)} beside its targets' matrices. {remedy}")
        if halves := [module for module, matrices in modules.items() if len(matrices) < 2]:
            raise self._refusal(f"lacks A or B of {_some(halves)}. Save it again.")
        if not modules:
            raise self._refusal("holds no tensors. Save it again.")
        return modules

    def _is_target(self, module: str) -> bool:
        targets = self._config["target_modules"]
        if not isinstance(targets, str):
            return f".{module}".endswith(tuple(f".{target}" for target in targets))
        try:
            return targets == "all-linear" or bool(re.fullmatch(targets, module))
        except re.error as error:
            raise self._refusal(f"has bad 'target_modules': {error}. Save it again.") from error

    def _refusal(self, text: str) -> ModelError:
        return ModelError(f"the adapter {str(self._folder)!r} {text}")


def _some(names: Iterable[str]) -> str:
    first, *others = sorted(names)
    return f"{first!r} and {len(others)} more" if others else repr(first)
