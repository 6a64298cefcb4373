"""Runs the files of a folder as a server does: for `onnxgrad try`, and to measure a result."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from onnxgrad.errors import ModelError
from onnxgrad.finetuning.loop import Batch
from onnxgrad.finetuning.memory import free_memory
from onnxgrad.finetuning.source import Source, read_json

Arrays = dict[str, NDArray[Any]]
_NUMPY_TYPES = {"float": "float32", "double": "float64"}


class Session:
    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 3
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:  # onnxruntime's exceptions share no base.
            raise ModelError(f"onnxruntime cannot load {str(path)!r}: {error}") from error
        self.inputs = {port.name: port.shape for port in self._session.get_inputs()}
        self._types = {port.name: port.type[7:-1] for port in self._session.get_inputs()}

    def run(self, batch: Batch) -> Arrays:
        """Takes what it reads from `batch`, in the types that it declares."""
        if missing := [name for name in self.inputs if name not in batch]:
            raise ModelError(f"the model also takes {missing[0]!r}, which no task feeds.")
        feeds = {n: np.asarray(batch[n], _NUMPY_TYPES.get(t, t)) for n, t in self._types.items()}
        try:
            outputs = self._session.run(None, feeds)
        except Exception as error:
            raise ModelError(f"onnxruntime fails on the input: {error}") from error
        return {port.name: output for port, output in zip(self._session.get_outputs(), outputs)}


class Writer:
    """Lets a decoder write, behind its encoder if it has one. It takes the likeliest tokens."""

    def __init__(self, source: Source) -> None:
        has_encoder = source.model.name.startswith("encoder")
        decoders = [*source.other_files] if has_encoder else [source.model_file]
        merged = next((name for name in decoders if "_merged" in name), decoders[0])
        self._encoder = Session(source.model) if has_encoder else None
        self._decoder = Session(source.folder / merged)
        genai = read_json(source.folder / "genai_config.json").get("model", {})
        self._head_size = genai.get("decoder", {}).get("head_size", 0)

    def encode(self, inputs: Batch) -> Arrays:
        """The context for the other methods, from one example's inputs."""
        assert self._encoder
        states = next(iter(self._encoder.run(inputs).values()))
        return {
            "encoder_hidden_states": states,
            "encoder_attention_mask": np.ones(states.shape[:2]),
        }

    def scores(self, tokens: Sequence[int], context: Arrays | None = None) -> NDArray[np.float32]:
        """For each position, those of the token after it."""
        outputs = self._step(tokens, 0, (context or {}) | self._empty_cache())
        return np.asarray(_scores_in(outputs), np.float32)

    def write(
        self,
        prompt: Sequence[int],
        stops: Collection[int],
        most: int,
        context: Arrays | None = None,
    ) -> list[int]:
        """The tokens that follow the prompt, without the one that stops them."""
        tokens, cache, cached = list(prompt), self._empty_cache(), 0
        for _ in range(most):
            outputs = self._step(tokens, cached, (context or {}) | cache)
            if (token := int(_scores_in(outputs)[-1].argmax())) in stops:
                break
            for name in cache:
                # What a decoder keeps of its encoder comes from the first step alone.
                if cached and ".encoder." in name:
                    continue
                if (present := re.sub("^past(_key_values)?", "present", name)) not in outputs:
                    raise ModelError(f"the model takes {name!r}, but has no output {present!r}.")
                cache[name] = outputs[present]
            cached = len(tokens) if cache else 0
            tokens.append(token)
        return tokens[len(prompt) :]

    def _step(self, tokens: Sequence[int], cached: int, given: Arrays) -> Arrays:
        positions = np.arange(cached, len(tokens))
        inputs = {
            "input_ids": np.array([tokens[cached:]]),
            "attention_mask": np.ones((1, len(tokens))),
            "position_ids": positions[None],
            "cache_position": positions,
            "use_cache_branch": np.array([cached > 0]),
        }
        return self._decoder.run(given | inputs)

    def _empty_cache(self) -> Arrays:
        def empty(dims: list[Any]) -> NDArray[Any]:
            sizes = [size if isinstance(size, int) else 0 for size in dims]
            return np.zeros([1, *sizes[1:-1], sizes[-1] or self._head_size])

        inputs = self._decoder.inputs.items()
        return {name: empty(dims) for name, dims in inputs if name.startswith("past")}


def can_serve(source: Source, memory_budget: int | None) -> bool:
    """A large model may train in less memory than it takes to serve."""
    size = sum(
        (source.folder / name).stat().st_size
        for name in source.files()
        if name.startswith(source.model_file)
    )
    return 3 * size < (memory_budget or free_memory())


def log_softmax(scores: NDArray[Any]) -> NDArray[np.float64]:
    shifted = np.asarray(scores, np.float64) - scores.max(-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


def _scores_in(outputs: Arrays) -> NDArray[Any]:
    return np.asarray(outputs.get("logits", next(iter(outputs.values())))[0])
