"""Tries inputs on a model, and tells how far they got."""

import re
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from onnxgrad.checking._graph import Arrays, Graph, Runner, reads, with_nested
from onnxgrad.errors import ModelError

_WINDOWED = ("AveragePool", "Conv", "LpPool", "MaxPool", "STFT")


class Obstacle(ModelError):
    """Why a model does not run on some inputs."""

    def __init__(self, message: str, graph: Graph, position: int, nodes: list[NodeProto]) -> None:
        """`nodes` goes from the main graph down to the node that fails, which has `position`."""
        super().__init__(message)
        self.graph, self.position = graph, position
        self.operands = list(nodes[-1].input) if nodes else []
        self.wants_more = bool(nodes) and nodes[-1].op_type in (*_WINDOWED, "Pad")
        upstream = graph.nodes(nodes[0].output if nodes else graph.outputs)
        self.sources = {name for node in upstream for name in reads(node)}
        self.detail = re.sub(r"\S+\.(h|cc):\d+", "", message.rpartition("Status Message:")[2])


class Probe:
    """Runs a copy of a graph whose nodes are numbered, as onnxruntime's errors name the node."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph.copy()
        self._runners: dict[tuple[str, ...], tuple[Runner, dict[str, NodeProto]]] = {}
        order = graph.nodes([*graph.outputs, *graph.producers])
        self._nodes = list(with_nested(self._graph.put(n, n.input, n.output) for n in order))
        for position, node in enumerate(self._nodes):
            node.name += f"#{position}"

    def run(self, outputs: Sequence[str], feeds: Arrays) -> Arrays:
        """Raises Obstacle if a node fails, or if a window finds no place in its input."""
        run, counters = self._prepare(tuple(outputs))
        try:
            results = run(feeds)
        except ModelError as error:
            found = [int(number) for number in re.findall(r"#(\d+)' Status", str(error))]
            nodes = [self._nodes[position] for position in found]
            message = re.sub(r"#\d+'", "'", str(error))
            raise Obstacle(message, self._graph, max(found, default=0), nodes) from error
        for counter, node in counters.items():
            if not results[counter]:
                name, _, position = node.name.rpartition("#")
                raise Obstacle(
                    f"{self._graph.label} gets too short an input at node {name!r} "
                    f"({node.op_type}). Choose larger sizes with `dim`, or give real `inputs`.",
                    self._graph,
                    int(position),
                    [node],
                )
        return {name: results[name] for name in outputs if name in results}

    def gives_numbers(self, outputs: Sequence[str], feeds: Arrays) -> bool:
        """Infinities among finite elements may be masks."""
        results = [x for x in self.run(outputs, feeds).values() if x.size]
        return all(np.isfinite(x).any() and not np.isnan(x).any() for x in results)

    def _prepare(self, outputs: tuple[str, ...]) -> tuple[Runner, dict[str, NodeProto]]:
        if outputs not in self._runners:
            counters = {
                self._graph.add("Size", node.output[:1], TensorProto.INT64): node
                for node in self._graph.nodes(outputs)
                if node.op_type in _WINDOWED and not node.domain
            }
            run = self._graph.runner([*outputs, *counters], in_order=True)
            self._runners[outputs] = run, counters
        return self._runners[outputs]
