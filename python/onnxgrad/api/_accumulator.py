"""Adds each step's gradients to those of the steps before."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnxruntime import SessionOptions

from onnxgrad.api._buffer import Array, Buffer, Device, element_type
from onnxgrad.api._session import BoundModel, open_session, providers_for


class Accumulator:
    """Adds `addends` to the totals in place. It is a model, so that it runs on any device."""

    def __init__(self, totals: Mapping[str, Buffer], device: Device, threads: int) -> None:
        self._totals = totals
        self.addends = {name: Buffer(b.shape, b.dtype, device) for name, b in totals.items()}
        # What rounding has cut off each 16-bit total. Without it, a sum stalls after some steps.
        self._remainders = {
            name: np.zeros(total.shape, np.float32)
            for name, total in totals.items()
            if total.dtype.itemsize == 2
        }
        reads: dict[str, Buffer] = {}
        writes, nodes = {}, []
        for index, (name, total) in enumerate(totals.items()):
            if name in self._remainders:
                continue
            operands, result = [f"total{index}", f"addend{index}"], f"sum{index}"
            reads.update(zip(operands, (total, self.addends[name])))
            writes[result] = total
            nodes.append(onnx.helper.make_node("Add", operands, [result]))
        self._model = None
        if nodes:
            graph = onnx.helper.make_graph(nodes, "accumulate", _declared(reads), _declared(writes))
            opsets = [onnx.helper.make_opsetid("", 18)]
            model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
            options = SessionOptions()
            options.intra_op_num_threads = threads
            session = open_session(model.SerializeToString(), options, providers_for(device))
            self._model = BoundModel(session, reads, writes)

    def restart(self) -> None:
        for remainder in self._remainders.values():
            remainder[...] = 0

    def add(self) -> None:
        if self._model is not None:
            self._model.run()
        with np.errstate(over="ignore", invalid="ignore"):  # The optimizer deals with those.
            for name, remainder in self._remainders.items():
                exact = self._exact(name) + self.addends[name].view().astype(np.float32)
                self._totals[name].write(exact)
                remainder[...] = exact - self._totals[name].view().astype(np.float32)

    def scale(self, factor: float) -> None:
        """Puts that multiple of the totals into `addends`, which are free between two steps."""
        with np.errstate(over="ignore", invalid="ignore"):
            for name, addend in self.addends.items():
                addend.write(self._exact(name) * factor)

    def _exact(self, name: str) -> Array:
        total = self._totals[name].view()
        if name not in self._remainders:
            return total
        return np.asarray(total.astype(np.float32) + self._remainders[name])


def _declared(buffers: Mapping[str, Buffer]) -> list[onnx.ValueInfoProto]:
    return [
        onnx.helper.make_tensor_value_info(name, element_type(buffer.dtype), buffer.shape)
        for name, buffer in buffers.items()
    ]
