"""Adds each step's gradients to those of the steps before."""

from collections.abc import Mapping

import onnx
from onnxruntime import SessionOptions

from onnxgrad.api._buffer import Buffer, Device, element_type
from onnxgrad.api._session import BoundModel, open_session, providers_for


class Accumulator:
    """Adds `addends` to the totals in place. It is a model, so that it runs on any device."""

    def __init__(self, totals: Mapping[str, Buffer], device: Device, threads: int) -> None:
        self.addends = {name: Buffer(b.shape, b.dtype, device) for name, b in totals.items()}
        reads: dict[str, Buffer] = {}
        writes, nodes = {}, []
        for index, (name, total) in enumerate(totals.items()):
            operands, result = [f"total{index}", f"addend{index}"], f"sum{index}"
            reads.update(zip(operands, (total, self.addends[name])))
            writes[result] = total
            nodes.append(onnx.helper.make_node("Add", operands, [result]))
        graph = onnx.helper.make_graph(nodes, "accumulate", _declared(reads), _declared(writes))
        opsets = [onnx.helper.make_opsetid("", 18)]
        model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
        options = SessionOptions()
        options.intra_op_num_threads = threads
        session = open_session(model.SerializeToString(), options, providers_for(device))
        self._model = BoundModel(session, reads, writes)

    def add(self) -> None:
        self._model.run()


def _declared(buffers: Mapping[str, Buffer]) -> list[onnx.ValueInfoProto]:
    return [
        onnx.helper.make_tensor_value_info(name, element_type(buffer.dtype), buffer.shape)
        for name, buffer in buffers.items()
    ]
