"""Makes up plausible values for the inputs that the user does not give."""

import functools
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto, numpy_helper

from onnxgrad.checking._dims import named_dims, size_of, symbols_in
from onnxgrad.checking._graph import (
    FLOAT_TYPES,
    Array,
    Arrays,
    Graph,
    attributes_of,
    reads,
    with_nested,
)
from onnxgrad.checking._inputs import conform, dtype_of
from onnxgrad.checking._limits import check_input_fits
from onnxgrad.checking._probe import Probe
from onnxgrad.checking._subject import Subject
from onnxgrad.errors import OptionError

BATCH_SIZE = 2
_LENGTH = 7
_IMAGE_SIZE = 32  # Survives the five halvings of a common backbone.
_SAMPLE_RATE = 16000

_KEEPS_ELEMENTS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class Choice:
    """How a guess departs from the defaults."""

    sizes: Mapping[str, int] = field(default_factory=dict)  # By symbol.
    # By input: the value of each integer, or the upper bound of positive floats.
    levels: Mapping[str, int] = field(default_factory=dict)


class InputMaker:
    """Gives each input of a subject a value: the user's, else the checkpoint's, else a new one."""

    def __init__(self, subject: Subject, given: Arrays, dim: Mapping[str, int]) -> None:
        self._subject, self._inputs = subject, subject.graph.inputs
        self.dims = named_dims(self._inputs.values())
        self._known, self._pinned = dict(subject.state), dict(dim)
        for name in (name for name in self._inputs if name in given):
            self._known[name] = conform(given[name], self._inputs[name])
            for declared, size in zip(self.dims[name], self._known[name].shape):
                if isinstance(declared, str):
                    self._pinned[declared] = size
        self.missing = [name for name in self._inputs if name not in self._known]
        self.free: dict[str, int] = {}  # The symbols that are ours to choose, with their defaults.
        self.kinds: dict[str, tuple[int, int]] = {}  # Symbols of one kind tend to be equal.
        for name in self.missing:
            for axis, declared in enumerate(self.dims[name]):
                is_spatial = axis >= 2 and len(self.dims[name]) >= 4
                default = BATCH_SIZE if axis == 0 else _IMAGE_SIZE if is_spatial else _LENGTH
                if isinstance(declared, str) and declared not in self._pinned:
                    for symbol in (s for s in symbols_in(declared) if s not in self._pinned):
                        self.free.setdefault(symbol, default)
                        self.kinds.setdefault(
                            symbol, (default, len(self.dims[name]) if axis else 0)
                        )

    @functools.cached_property
    def probe(self) -> Probe:
        return Probe(self._subject.graph)

    def sizes(self, choice: Choice) -> dict[str, int]:
        sizes = {**self.free, **choice.sizes, **self._pinned}
        # A decoder's mask covers the cache and the new tokens, whatever its dim is called.
        masks = [name for name in self.missing if "mask" in name.lower()]
        others = [d for name, dims in self.dims.items() if name not in masks for d in dims]
        past = next((d for d in others if "past" in str(d) and d in sizes), None)
        for total in (self.dims[name][-1] for name in masks if past and self.dims[name]):
            if isinstance(total, str) and total not in (*others, *choice.sizes, *self._pinned):
                sizes[total] = sizes[str(past)] + self._length(sizes)
        return sizes

    def count_elements(self, choice: Choice) -> int:
        sizes = self.sizes(choice)
        return sum(math.prod(size_of(d, sizes) for d in self.dims[name]) for name in self.missing)

    def other_levels(self, name: str, choice: Choice) -> list[int]:
        """What to try for an input whose usual values do not run."""
        if dtype_of(self._inputs[name]).kind == "f":
            return [1]
        compared = _compared_with(self._subject.graph, name)
        return [*compared, 1, 0, self._length(self.sizes(choice))]

    def make(self, choice: Choice, rng: np.random.Generator) -> Arrays:
        feeds, sizes = dict(self._known), self.sizes(choice)
        for name in self.missing:
            value = self._inputs[name]
            if dtype_of(value).kind not in "fiub" or not value.type.tensor_type.HasField("shape"):
                raise OptionError(
                    f"cannot make up the input {name!r}, for want of a shape or a plain number "
                    "type; give it with `inputs`"
                )
            made = self._make_target(name, feeds, rng)
            if made is None:
                made = self._make_data(name, sizes, choice.levels.get(name), rng)
            feeds[name] = np.asarray(made).astype(dtype_of(value))
        return feeds

    def _length(self, sizes: Mapping[str, int]) -> int:
        """The length of the first batch of sequences among the inputs."""
        sequences = (self.dims[n] for n in self._subject.data_inputs if len(self.dims[n]) >= 2)
        dims = next(sequences, [1, 1])[1:]
        return size_of(next((d for d in dims if isinstance(d, str)), dims[0]), sizes)

    def _make_data(
        self, name: str, sizes: Mapping[str, int], level: int | None, rng: np.random.Generator
    ) -> Array:
        graph, dtype, words = self._subject.graph, dtype_of(self._inputs[name]), name.lower()
        shape = [size_of(dim, sizes) for dim in self.dims[name]]
        check_input_fits(name, shape)
        if level is not None:
            return rng.uniform(0.1, level, shape) if dtype.kind == "f" else np.full(shape, level)
        if "mask" in words:
            return np.ones(shape)
        if rows := _table_size(graph, name):
            if "position" in words and shape:
                return np.broadcast_to(np.arange(shape[-1]) % rows, shape)
            return rng.integers(rows, size=shape)
        if dtype.kind == "f":
            return rng.normal(size=shape)
        if "position" in words and shape:
            return np.broadcast_to(np.arange(shape[-1]), shape)
        if len(shape) <= 1 and re.search(r"len(s|gths?)?(\b|_)", words):
            return np.full(shape, self._length(sizes))
        if math.prod(shape) == 1 and re.fullmatch(r"sr|sampl\w*rate", words):
            return np.full(shape, _SAMPLE_RATE)
        return rng.integers(256 if dtype == np.uint8 else 2, size=shape)

    def _make_target(self, name: str, feeds: Arrays, rng: np.random.Generator) -> Array | None:
        """Labels or a target to fit the prediction, whose size may show only in a run."""
        loss = self._subject.loss
        if "reduction" not in loss or self._subject.roles.get(name) != "loss_input":
            return None
        if self._prediction is None:
            return None
        probe, tensor = self._prediction
        shape = list(probe.run([tensor], feeds)[tensor].shape)
        if len(shape) - ("class_axis" in loss) != len(self.dims[name]):
            return None
        if "class_axis" in loss:
            return rng.integers(max(shape.pop(loss["class_axis"]), 1), size=shape)
        return (rng.uniform if loss["type"] == "bce-with-logits" else rng.normal)(size=shape)

    @functools.cached_property
    def _prediction(self) -> tuple[Probe, str] | None:
        """The tensor that a built-in loss reads, and a model that computes it."""
        subject, graph = self._subject, self._subject.graph
        if subject.load_eval is not None and "activation" in subject.loss:
            # The raw scores may have another layout, and only the eval model goes beyond them.
            whole = subject.load_eval()
            if (name := whole.tensor_behind(subject.loss["reads"])) in whole.producers:
                return Probe(whole), name
        # The nodes of a built-in loss are named "loss/...", and the prediction is what enters them.
        of_model = {n for n, node in graph.producers.items() if not node.name.startswith("loss/")}
        of_data = graph.dependents(graph.inputs, [subject.loss["output"]])
        entering = {
            name
            for node in graph.nodes([subject.loss["output"]], stop_at=of_model)
            for name in reads(node)
            if name in of_model and name in of_data and graph.types.get(name) in FLOAT_TYPES
        }
        used = (name for node in graph.nodes(entering) for name in reads(node))
        if len(entering) != 1 or any(subject.roles.get(name) == "loss_input" for name in used):
            return None
        return self.probe, entering.pop()


def _readers(graph: Graph, name: str) -> list[tuple[NodeProto, int]]:
    """The nodes that get the input's elements as they are, and at which of their inputs."""
    aliases, found = {name}, []
    for node in with_nested(graph.nodes(graph.outputs)):
        if node.op_type in _KEEPS_ELEMENTS and aliases.intersection(node.input[:1]):
            aliases.update(node.output)
        else:
            found += [(node, index) for index, source in enumerate(node.input) if source in aliases]
    return found


def _table_size(graph: Graph, name: str) -> int | None:
    """The number of rows of the smallest table in which the input is looked up."""
    sizes = []
    for node, index in _readers(graph, name):
        if node.op_type == "Gather" and index == 1:
            axis = attributes_of(node).get("axis", 0)
            sizes += [d for d in graph.dims(node.input[0])[axis:][:1] if isinstance(d, int)]
    return min(sizes, default=None)


def _compared_with(graph: Graph, name: str) -> list[int]:
    """The constants for which the model tests the input."""
    tensors = [
        graph.stored(node.input[1 - index])
        for node, index in _readers(graph, name)
        if node.op_type == "Equal"
    ]
    small = (t for t in tensors if t is not None and 0 < math.prod(t.dims) <= 8)
    return [
        int(number)
        for t in small
        if t.data_type not in FLOAT_TYPES
        for number in numpy_helper.to_array(t).flat
    ]
