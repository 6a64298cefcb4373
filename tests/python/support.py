"""Builds models, runs the CLI and onnxruntime, and compares gradients with independent oracles."""

import functools
import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import safetensors.numpy
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

NEWEST_RUNNABLE_OPSET = 28  # The newest that onnxruntime loads.
TOLERANCE = {np.dtype(np.float16): 1e-2, np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-6}


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def uniform(low, high, *shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape), np.float32)


def build_model(graph, weights=None, *, opset=21, functions=""):
    """A model from the ONNX text of a graph, with `weights` (name: array) as initializers.

    The domains com.microsoft and local are imported where the text uses them.
    """
    imports = [f'"": {opset}']
    imports += [f'"{name}": 1' for name in ("com.microsoft", "local") if f"{name}." in graph]
    ir_version = max(8, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    header = f"<ir_version: {ir_version}, opset_import: [{', '.join(imports)}]>"
    model = onnx.parser.parse_model(f"{header}\n{graph}\n{functions}")
    for name, array in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def run_cli(*arguments):
    command = ["generate-artifacts", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


class Artifacts:
    """The folder that one run of the CLI wrote, and what the run printed."""

    def __init__(self, folder, process=None):
        self.folder = folder
        self.report = process and process.stdout
        self.warnings = process and process.stderr

    def path(self, kind):
        """`kind` is training, eval, optimizer or step."""
        return self.folder / f"{kind}_model.onnx"

    def model(self, kind):
        return onnx.load(self.path(kind))

    @property
    def manifest(self):
        return json.loads((self.folder / "manifest.json").read_text())

    @property
    def checkpoint(self):
        return safetensors.numpy.load_file(self.folder / "checkpoint.safetensors")

    def open(self):
        """The state, module and optimizer of onnxgrad.api."""
        from onnxgrad import api

        state = api.CheckpointState.load_checkpoint(self.folder / self.manifest["checkpoint"])
        module = api.Module(self.path("training"), state, self.path("eval"))
        return state, module, api.Optimizer(self.path("optimizer"), module)

    def run(self, feeds, kind="training", *, optimize=True):
        """Runs a model of target standard. What `feeds` lacks comes from the checkpoint."""
        ports = self.manifest["models"]["training"]["inputs"]
        loss_scale = {p["name"]: np.float32(0) for p in ports if p["role"] == "optimizer_state"}
        return run(self.path(kind), self.checkpoint | loss_scale | feeds, optimize=optimize)


def take_steps(module, optimizer, feeds, count):
    """The loss before each step on one batch."""
    losses = []
    for _ in range(count):
        losses.append(float(module(**feeds)))
        optimizer.step()
        module.lazy_reset_grad()
    return losses


def run_cli_on(model, folder, *options, target="standard"):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(model, onnx.ModelProto):
        onnx.save(model, folder / "model.onnx")
        model = folder / "model.onnx"
    return run_cli(model, "-o", folder / "artifacts", "--target", target, *options)


def generate(model, folder, *options, target="standard"):
    """Generates into folder/artifacts from a ModelProto or a path."""
    process = run_cli_on(model, folder, *options, target=target)
    assert process.returncode == 0, process.stderr
    return Artifacts(Path(folder) / "artifacts", process)


def refusal(model, folder, *options, target="standard"):
    """The message with which the CLI refuses the model."""
    process = run_cli_on(model, folder, *options, target=target)
    assert process.returncode == 1, process.stdout + process.stderr
    return process.stderr


def runner(model, *, optimize=True):
    """A function from feeds to outputs by name, on onnxruntime. It ignores surplus feeds."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    if not optimize:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    inputs = [value.name for value in session.get_inputs()]
    optional = {value.name for value in session.get_overridable_initializers()}
    outputs = [value.name for value in session.get_outputs()]

    def run_once(feeds):
        # Copies, since BatchNormalization in training mode may overwrite its inputs.
        names = [*inputs, *optional.intersection(feeds)]
        results = session.run(None, {name: np.array(feeds[name]) for name in names})
        return dict(zip(outputs, results, strict=True))

    return run_once


def run(model, feeds, *, optimize=True):
    return runner(model, optimize=optimize)(feeds)


def graphs_in(graph):
    """The graph and all its subgraphs."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def nodes_in(model):
    return [node for graph in graphs_in(model.graph) for node in graph.node]


def operators_in(model):
    """The operators' names as --list-ops spells them."""
    return {f"{node.domain}.{node.op_type}".lstrip(".") for node in nodes_in(model)}


def declared_shape(value_info):
    """Each dim as a number, a name or expression, or None."""
    dims = value_info.type.tensor_type.shape.dim
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in dims]


def assert_close(actual, expected, tolerance=1e-4, name=""):
    """Equal shapes, no NaN, and no error above `tolerance` relative to the largest element."""
    expected = np.asarray(expected, np.float64)
    assert np.shape(actual) == expected.shape, name
    scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), 0.1)
    np.testing.assert_allclose(
        actual, expected, rtol=0, atol=tolerance * scale, equal_nan=False, err_msg=name
    )


def check_structure(path):
    """What target standard promises of each model."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path, load_external_data=False)
    assert {node.domain for node in nodes_in(model)} <= {""}
    for graph in graphs_in(model.graph):
        names = [node.name for node in graph.node]
        assert len(set(names)) == len(names)
        typed = {v.name for v in (*graph.value_info, *graph.output) if _is_typed(v.type)}
        assert not {name for node in graph.node for name in node.output if name} - typed


def _is_typed(type_proto):
    kind = type_proto.WhichOneof("value")
    return bool(kind) and (kind != "tensor_type" or type_proto.tensor_type.elem_type != 0)


def check_shapes(model, feeds):
    """Runs the model unoptimized, and compares each declared shape with the real one.

    Returns all the values of the main graph by name.
    """
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    graph = exposed.graph
    declared = {value.name: value for value in (*model.graph.value_info, *model.graph.output)}
    tensors = {name: v for name, v in declared.items() if v.type.HasField("tensor_type")}
    produced = {name for node in graph.node for name in node.output}
    extra = (produced & tensors.keys()) - {value.name for value in graph.output}
    graph.output.extend(tensors[name] for name in sorted(extra))
    values = run(exposed, feeds, optimize=False) | feeds

    sizes, has_loop = {}, "Loop" in operators_in(model)
    for value in (*model.graph.input, *tensors.values()):
        if value.name not in values or not value.type.tensor_type.HasField("shape"):
            continue
        shape, real = declared_shape(value), np.shape(values[value.name])
        message = f"{value.name} is declared {shape} but is {real}, with {sizes}"
        assert len(shape) == len(real), message
        for dim, size in zip(shape, real, strict=True):
            # docs/shapes.md names the two kinds of empty tensor that differ from their shape.
            is_exempt = size == 0 and isinstance(dim, str) and (has_loop or "max(" in dim)
            assert dim is None or _size_of(dim, size, sizes) == size or is_exempt, message
    return values


def _size_of(dim, real_size, sizes):
    """Evaluates a dim. A name that is new stands for `real_size` from here on."""
    if isinstance(dim, int):
        return dim
    if dim.isidentifier() or dim in sizes:
        return sizes.setdefault(dim, real_size)
    return eval(dim, {"__builtins__": {"min": min, "max": max}}, sizes)


@dataclass
class Fixed:
    """An input of a Case that is an initializer and gets no gradient."""

    array: np.ndarray


class Case:
    """Some nodes in ONNX text, their inputs, and the oracle for their gradients.

        Case("y = Gather<axis=1>(x, i)", x=(2, 3), i=np.array([0, 2, 0]))

    An input is one of
      a tuple        the shape of a random tensor of `dtype`, which gets a gradient
      a float array  which gets a gradient
      another array  data: a graph input
      a list         a constant, int64 or float32; use Fixed(array) for others
    With symbolic shapes, each dim of each input has a name of its own, except that inputs with a
    capital initial stay static, and as weights stay initializers.
    The loss is a random weighting of `outputs`.

    `oracle` is one of
      "reference"    float64 finite differences on onnx.reference
      "onnxruntime"  finite differences on onnxruntime's forward kernels; keep inputs 0.01 off kinks
      a function     of float64 torch tensors: those inputs that its parameters name. It returns
                     the outputs, and PyTorch differentiates it
    """

    def __init__(
        self,
        nodes,
        *,
        outputs="y",
        opset=21,
        oracle="reference",
        dtype=np.float32,
        tolerance=None,
        functions="",
        options=(),
        **inputs,
    ):
        self.nodes = nodes
        self.outputs = outputs.replace(",", " ").split()
        self.opset = opset
        self.oracle = oracle
        self.functions = functions
        self.options = list(options)
        if opset > NEWEST_RUNNABLE_OPSET:
            self.options += ["--opset", NEWEST_RUNNABLE_OPSET]
        self.variables, self.data, self.constants = {}, {}, {}
        for seed, (name, value) in enumerate(inputs.items()):
            if isinstance(value, tuple):
                self.variables[name] = normal(*value, seed=seed, dtype=dtype)
            elif isinstance(value, Fixed):
                self.constants[name] = np.asarray(value.array)
            elif isinstance(value, list):
                array = np.array(value, None if value else np.int64)
                self.constants[name] = array.astype(dtype) if _is_float(array) else array
            else:
                group = self.variables if _is_float(np.asarray(value)) else self.data
                group[name] = np.asarray(value)
        self.tolerance = tolerance or max(
            2e-3 if oracle == "onnxruntime" else 0,
            *(TOLERANCE[array.dtype] for array in self.variables.values()),
        )

    def __repr__(self):
        """Serves as a test's id: parametrize(..., ids=repr)."""
        first = next(iter(self.variables.values()))
        text = " ".join(self.nodes.split()).removeprefix("y = ")[:100]
        return f"{text}-{self.opset}-{first.dtype}{list(first.shape)}"

    def forward_model(self):
        """The nodes alone, with all but the constants as inputs."""
        return self._model(self.variables | self.data, self.constants, symbolic=False)

    def _model(self, inputs, weights, symbolic, loss_nodes=""):
        outputs = "float loss" if loss_nodes else ", ".join(self.outputs)
        text = f"case () => ({outputs}) {{\n{self.nodes}\n{loss_nodes}\n}}"
        model = build_model(text, weights, opset=self.opset, functions=self.functions)
        for name, array in inputs.items():
            names = [f"{name}_{axis}" for axis in range(array.ndim)]
            shape = names if symbolic and name[0].islower() else array.shape
            element = helper.np_dtype_to_tensor_dtype(array.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return model

    def model(self, *, symbolic=False):
        """The nodes and the loss, whose weighting takes on each output's symbolic shape."""
        inputs = self.data | {
            k: v for k, v in self.variables.items() if symbolic and k[0].islower()
        }
        weights = {k: v for k, v in self.variables.items() if k not in inputs} | self.constants
        allow_zero = "<allowzero=1>" if self.opset >= 14 else ""
        lines = []
        for y, weighting in zip(self.outputs, self.expected.weightings, strict=True):
            weights[f"{y}_flat"] = weighting.ravel()
            lines += [
                f"{y}_float = Cast<to=1>({y})",
                f"{y}_dims = Shape({y})",
                f"{y}_weighting = Reshape{allow_zero}({y}_flat, {y}_dims)",
                f"{y}_weighted = Mul({y}_float, {y}_weighting)",
                f"{y}_total = ReduceSum<keepdims=0>({y}_weighted)",
            ]
        lines.append(f"loss = Sum({', '.join(f'{y}_total' for y in self.outputs)})")
        return self._model(inputs, weights, symbolic, "\n".join(lines))

    @functools.cached_property
    def expected(self):
        if callable(self.oracle):
            return _autograd(self)
        if self.oracle == "onnxruntime":
            forward = runner(self.forward_model(), optimize=False)
            return _finite_differences(self, forward, self.variables, step=2.0**-8)
        assert self.oracle == "reference"
        evaluator = ReferenceEvaluator(_in_float64(self.forward_model()))
        return _finite_differences(
            self,
            lambda feeds: dict(zip(self.outputs, evaluator.run(None, feeds), strict=True)),
            {name: array.astype(np.float64) for name, array in self.variables.items()},
            step=1e-6,
        )


@dataclass
class Expected:
    """An oracle's answer for a Case."""

    outputs: list
    weightings: list
    gradients: dict

    def assert_loss(self, loss, tolerance):
        pairs = zip(self.outputs, self.weightings, strict=True)
        terms = np.concatenate([np.ravel(y * weighting) for y, weighting in pairs])
        bound = max(tolerance, TOLERANCE[np.dtype(np.float32)]) * max(np.linalg.norm(terms), 0.1)
        assert abs(loss - terms.sum()) <= bound, f"the loss is {loss}, not {terms.sum()}"


def _is_float(array):
    return array.dtype.kind == "f"


def _weightings(outputs):
    return [normal(*y.shape, seed=100 + index) for index, y in enumerate(outputs)]


def _autograd(case):
    import inspect

    import torch

    arrays = case.variables | case.data | case.constants
    tensors = {
        name: torch.tensor(arrays[name], dtype=torch.float64 if _is_float(arrays[name]) else None)
        for name in inspect.signature(case.oracle).parameters
    }
    variables = [tensors[name].requires_grad_() for name in case.variables]
    outputs = case.oracle(**tensors)
    outputs = [outputs] if torch.is_tensor(outputs) else outputs
    weightings = _weightings(outputs)
    loss = sum((y * torch.tensor(w)).sum() for y, w in zip(outputs, weightings, strict=True))
    gradients = torch.autograd.grad(loss, variables, materialize_grads=True)
    return Expected(
        [y.detach().numpy() for y in outputs],
        weightings,
        {name: g.numpy() for name, g in zip(case.variables, gradients, strict=True)},
    )


def _finite_differences(case, forward, variables, step):
    def outputs_at(changed):
        feeds = {name: np.array(v) for name, v in (case.data | variables | changed).items()}
        results = forward(feeds)
        return [np.asarray(results[name], np.float64) for name in case.outputs]

    outputs = outputs_at({})
    weightings = _weightings(outputs)

    def loss_at(name, index, offset):
        moved = variables[name].copy()
        moved[index] += offset
        return sum(
            (y * w).sum() for y, w in zip(outputs_at({name: moved}), weightings, strict=True)
        )

    gradients = {name: np.zeros(array.shape) for name, array in variables.items()}
    for name, gradient in gradients.items():
        for index in np.ndindex(gradient.shape):
            rise = loss_at(name, index, step) - loss_at(name, index, -step)
            gradient[index] = rise / (2 * step)
    return Expected(outputs, weightings, gradients)


def _in_float64(model):
    narrow = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)
    for graph in graphs_in(model.graph):
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        for tensor in (*graph.initializer, *(a.t for a in attributes if a.HasField("t"))):
            if tensor.data_type in narrow:
                wide = numpy_helper.to_array(tensor).astype(np.float64)
                tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
        for attribute in attributes:
            if attribute.name == "to" and attribute.i in narrow:
                attribute.i = onnx.TensorProto.DOUBLE
    return model


def check_gradients(case, folder, *, symbolic=None):
    """Checks target standard against the case's oracle; by default static, then symbolic."""
    if symbolic is None:
        check_gradients(case, Path(folder) / "static", symbolic=False)
        check_gradients(case, Path(folder) / "symbolic", symbolic=True)
        return
    options = ["--optimizer", "none", "--requires-grad", *case.variables, *case.options]
    artifacts = generate(case.model(symbolic=symbolic), folder, *options)
    check_structure(artifacts.path("training"))
    check_structure(artifacts.path("eval"))
    feeds = artifacts.checkpoint | case.variables | case.data
    for results in (check_shapes(artifacts.model("training"), feeds), artifacts.run(feeds)):
        case.expected.assert_loss(results["loss"], case.tolerance)
        for name, gradient in case.expected.gradients.items():
            assert results[f"{name}_grad"].dtype == case.variables[name].dtype
            assert_close(results[f"{name}_grad"], gradient, case.tolerance, f"{name}_grad")
