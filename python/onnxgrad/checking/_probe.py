"""Tries inputs on a model, and tells how far they got."""

import re
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from onnxgrad.checking._graph import Array, Arrays, Graph, Runner, attributes_of, reads, with_nested
from onnxgrad.errors import ModelError

_POOLS = ("AveragePool", "LpPool", "MaxPool")


class Obstacle(ModelError):
    """Why a model does not run on some inputs."""

    def __init__(self, message: str, graph: Graph, position: int, nodes: list[NodeProto]) -> None:
        """`nodes` goes from the main graph down to the node that fails, which has `position`."""
        super().__init__(message)
        self.graph, self.position = graph, position
        self.operands = list(nodes[-1].input) if nodes else []
        self.wants_more = bool(nodes) and nodes[-1].op_type in (
            *_POOLS,
            "Conv",
            "Pad",
            "STFT",
            "TopK",
        )
        upstream = graph.nodes(nodes[0].output if nodes else graph.outputs)
        self.sources = {name for node in upstream for name in reads(node)}
        self.detail = re.sub(r"\S+\.(h|cc):\d+", "", message.rpartition("Status Message:")[2])


class Cramped(Obstacle):
    """A pooling window is larger than its input. onnxruntime lets that pass, but ONNX does not."""


class Probe:
    """Runs a copy of a graph whose nodes are numbered, as onnxruntime's errors name the node."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph.copy()
        self._runners: dict[tuple[str, ...], Runner] = {}
        order = graph.nodes([*graph.outputs, *graph.producers])
        self._nodes = list(with_nested(self._graph.put(n, n.input, n.output) for n in order))
        self._pooled_shapes: dict[str, str] = {}  # By the pool's output.
        for position, node in enumerate(self._nodes):
            node.name += f"#{position}"
            if node.op_type in _POOLS and node.output[0] in graph.producers:
                shape = self._graph.add("Shape", node.input[:1], TensorProto.INT64)
                self._pooled_shapes[node.output[0]] = shape

    def run(self, outputs: Sequence[str], feeds: Arrays) -> Arrays:
        """Raises Obstacle if a node fails."""
        if (key := tuple(outputs)) not in self._runners:
            self._runners[key] = self._graph.runner(outputs, in_order=True)
        try:
            return self._runners[key](feeds)
        except ModelError as error:
            found = [int(number) for number in re.findall(r"#(\d+)' Status", str(error))]
            nodes = [self._nodes[position] for position in found if position < len(self._nodes)]
            message = re.sub(r"#\d+'", "'", str(error))
            raise Obstacle(message, self._graph, max(found, default=0), nodes) from error

    def gives_numbers(self, outputs: Sequence[str], feeds: Arrays) -> bool:
        """Infinities among finite elements may be masks."""
        pools = [n for n in self._graph.nodes(outputs) if self._pooled_shapes.keys() & n.output]
        shapes = [self._pooled_shapes[node.output[0]] for node in pools]
        results = self.run([*outputs, *shapes], feeds)
        for node, shape in zip(pools, shapes):
            if not _window_fits(node, results[shape]):
                raise Cramped("", self._graph, self._nodes.index(node), [node])
        return all(
            np.isfinite(x).any() and not np.isnan(x).any() for x in results.values() if x.size
        )


def _window_fits(pool: NodeProto, shape: Array) -> bool:
    attributes = attributes_of(pool)
    extent = (np.array(attributes["kernel_shape"]) - 1) * attributes.get("dilations", 1) + 1
    padding = np.reshape(attributes.get("pads", [0, 0]), (2, -1)).sum(axis=0)
    return b"SAME" in attributes.get("auto_pad", b"") or bool((shape[2:] + padding >= extent).all())
