"""A model as a map from each tensor to its source: easy to cut, rewire and run in part."""

import copy
import importlib.util
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from onnxgrad.checking._dims import declared_dims
from onnxgrad.errors import Error, ModelError

Array = NDArray[Any]
Arrays = dict[str, Array]
Runner = Callable[[Mapping[str, Array]], Arrays]

FLOAT_TYPES = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
SAMPLERS = frozenset(
    {
        "Bernoulli",
        "Multinomial",
        "RandomNormal",
        "RandomNormalLike",
        "RandomUniform",
        "RandomUniformLike",
    }
)


def with_nested(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those of their subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            yield from with_nested(attribute.g.node)


def reads(node: NodeProto) -> list[str]:
    """The node's inputs, and what its subgraphs read from outside."""
    names = [name for name in node.input if name]
    for body in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {name for inner in body.node for name in inner.output}
        own |= {value.name for value in body.input} | {value.name for value in body.initializer}
        used = [name for inner in body.node for name in reads(inner)]
        names += [name for name in used + [value.name for value in body.output] if name not in own]
    return names


def reads_elements(node: NodeProto) -> list[str]:
    """The same, without the tensors of which only the shape matters."""
    return [] if node.op_type in ("Shape", "Size") else reads(node)


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


class Graph:
    """The main graph of a model. Copies share nodes, so a node is replaced, never changed."""

    def __init__(self, model: onnx.ModelProto, folder: Path, label: str) -> None:
        """`folder` holds the model's external data, and `label` names it in messages."""
        self._model = model
        self._folder = folder
        self._fresh_names = 0
        self.label = label
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        graph = model.graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = {v.name: v for v in graph.input if v.name not in self.constants}
        self.outputs = [value.name for value in graph.output]
        self.producers = {name: node for node in graph.node for name in node.output if name}
        self._declared = {v.name: v for v in (*graph.value_info, *graph.input, *graph.output)}
        self.types: dict[str, int] = {
            name: value.type.tensor_type.elem_type for name, value in self._declared.items()
        } | {name: tensor.data_type for name, tensor in self.constants.items()}

    def __contains__(self, name: str) -> bool:
        return name in self.producers or name in self.constants or name in self.inputs

    @property
    def opset(self) -> int:
        return next((entry.version for entry in self._model.opset_import if not entry.domain), 0)

    def stored(self, name: str) -> TensorProto | None:
        """The tensor of an initializer or of a Constant node."""
        if (node := self.producers.get(name)) and node.op_type == "Constant":
            return next((a.t for a in node.attribute if a.name == "value"), None)
        return self.constants.get(name)

    def dims(self, name: str) -> list[int | str | None]:
        """Empty if the file does not tell."""
        if (tensor := self.stored(name)) is not None:
            return list(tensor.dims)
        return declared_dims(self._declared[name]) if name in self._declared else []

    def tensor_behind(self, name: str) -> str:
        """The name itself, or what ZipMap makes that list of dictionaries from."""
        node = self.producers.get(name)
        return str(node.input[0]) if node and node.op_type == "ZipMap" else name

    def copy(self) -> "Graph":
        twin = copy.copy(self)
        twin.constants, twin.inputs = dict(self.constants), dict(self.inputs)
        twin.producers, twin.types = dict(self.producers), dict(self.types)
        return twin

    def nodes(
        self,
        outputs: Iterable[str],
        stop_at: Collection[str] = (),
        follow: Callable[[NodeProto], list[str]] = reads,
    ) -> list[NodeProto]:
        """The nodes that `outputs` depend on, each after its sources."""
        order, seen = [], set(stop_at)
        stack = [(name, False) for name in reversed(list(outputs))]
        while stack:
            name, sources_are_done = stack.pop()
            if sources_are_done:
                order.append(self.producers[name])
            elif name not in seen and name in self.producers:
                node = self.producers[name]
                seen.update(node.output)
                stack.append((name, True))
                stack += [(source, False) for source in reversed(follow(node))]
        return order

    def sources(self, names: Collection[str], stop_at: Collection[str] = ()) -> set[str]:
        """`names`, and the tensors whose elements go into them."""
        nodes = self.nodes(names, stop_at, reads_elements)
        return {*names, *(name for node in nodes for name in reads_elements(node))}

    def dependents(self, names: Iterable[str], outputs: Iterable[str]) -> set[str]:
        """`names`, and the tensors on the way to `outputs` that their elements go into."""
        found = set(names)
        for node in self.nodes(outputs):
            if found.intersection(reads_elements(node)):
                found.update(filter(None, node.output))
        return found

    def fresh_name(self) -> str:
        self._fresh_names += 1
        return f"onnxgrad.checking:{self._fresh_names}"

    def put(self, node: NodeProto, inputs: Iterable[str], outputs: Iterable[str]) -> NodeProto:
        """Adds a copy of `node` with other inputs and outputs."""
        twin = copy.copy(node)
        twin.input[:], twin.output[:] = list(inputs), list(outputs)
        self.producers.update({name: twin for name in twin.output if name})
        return twin

    def add(self, op_type: str, inputs: Sequence[str], dtype: int, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output, whose element type is `dtype`."""
        name = self.fresh_name()
        self.producers[name] = helper.make_node(op_type, inputs, [name], name, **attributes)
        self.types[name] = dtype
        return name

    def cast(self, name: str, dtype: int) -> str:
        return name if self.types.get(name) == dtype else self.add("Cast", [name], dtype, to=dtype)

    def constant(self, array: Array) -> str:
        name = self.fresh_name()
        self.constants[name] = numpy_helper.from_array(np.asarray(array), name)
        self.types[name] = self.constants[name].data_type
        return name

    def replace(self, name: str, by: str) -> None:
        """Lets all readers of `name` get the value of `by`."""
        if node := self.producers.get(name):
            self.put(node, node.input, [self.fresh_name() if n == name else n for n in node.output])
        self.inputs.pop(name, None)
        self.constants.pop(name, None)
        self.producers[name] = helper.make_node("Identity", [by], [name], self.fresh_name())
        self.types[name] = self.types[by]

    def without_dropout(self) -> "Graph":
        twin = self.copy()
        for node in self.nodes(self.producers):
            if node.op_type == "Dropout":
                twin.put(node, node.input[:2], node.output)
        return twin

    def runner(
        self, outputs: Iterable[str], *, optimize: bool = False, in_order: bool = False
    ) -> Runner:
        """A function from feeds to those of `outputs` that numpy can hold. It ignores surplus."""
        session = self._session(
            list(dict.fromkeys(outputs)), "ALL" if optimize else None, in_order=in_order
        )
        inputs = [value.name for value in session.get_inputs()]
        names = [value.name for value in session.get_outputs() if _fits_numpy(value.type)]

        def run(feeds: Mapping[str, Array]) -> Arrays:
            try:
                results = (
                    session.run(names, {name: feeds[name] for name in inputs}) if names else []
                )
            except Exception as error:  # onnxruntime's exceptions have no narrower base.
                _raise_if_out_of_memory(error)
                raise ModelError(
                    f"{self.label} does not run on these inputs. Choose other sizes with `dim`, "
                    f"or give real ones with `inputs`. onnxruntime says: {error}"
                ) from error
            return dict(zip(names, results))

        return run

    def optimized(self, scratch: Path) -> "Graph":
        """The graph as onnxruntime rewrites it. Its weights go to the folder `scratch`."""
        # The highest level only adds memory layouts of its own, in which no tensor has a partner.
        self._session(self.outputs, "EXTENDED", scratch / "model.onnx")
        model = onnx.load(scratch / "model.onnx", load_external_data=False)
        return Graph(model, scratch, f"{self.label}, optimised")

    def extract(self, outputs: list[str]) -> onnx.ModelProto:
        nodes = self.nodes(outputs)
        used = {*outputs, *(name for node in nodes for name in reads(node))}
        model = onnx.ModelProto(
            ir_version=max(self._model.ir_version, 4),  # Before, initializers had to be inputs.
            opset_import=self._model.opset_import,
            functions=self._model.functions,
        )
        model.graph.name = "checked"
        model.graph.node.extend(nodes)
        model.graph.input.extend(value for name, value in self.inputs.items() if name in used)
        model.graph.initializer.extend(t for name, t in self.constants.items() if name in used)
        model.graph.sparse_initializer.extend(self._model.graph.sparse_initializer)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
        return model

    def _session(
        self,
        outputs: list[str],
        level: str | None,
        save_to: Path | None = None,
        in_order: bool = False,
    ) -> Any:
        if importlib.util.find_spec("onnxruntime") is None:
            raise Error("this check runs models, so it needs `pip install onnxruntime`")
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.graph_optimization_level = getattr(
            onnxruntime.GraphOptimizationLevel,
            f"ORT_ENABLE_{level}" if level else "ORT_DISABLE_ALL",
        )
        if in_order:
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        entries = {
            "session.model_external_initializers_file_folder_path": str(self._folder),
            "session.intra_op.allow_spinning": "0",  # numpy needs the cores between the runs.
        }
        if save_to is None:
            entries["session.disable_quant_qdq"] = "1"  # Its integer kernels round differently.
            entries["session.disable_qdq_constant_folding"] = "1"  # Weights stay packed.
        else:
            options.optimized_model_filepath = str(save_to)
            entries["session.optimized_model_external_initializers_file_name"] = "model.data"
        for key, value in entries.items():
            options.add_session_config_entry(key, value)
        try:
            return onnxruntime.InferenceSession(
                self.extract(outputs).SerializeToString(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:
            _raise_if_out_of_memory(error)
            raise ModelError(f"onnxruntime cannot load {self.label}: {error}") from error


def _raise_if_out_of_memory(error: Exception) -> None:
    signs = ("bad_alloc", "Failed to allocate memory")
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
        raise MemoryError from error


def _fits_numpy(runtime_type: str) -> bool:
    kinds = ["bool", "float16", "float", "double"]
    kinds += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    return runtime_type in (f"tensor({kind})" for kind in kinds)
