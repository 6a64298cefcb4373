"""Takes published files from many exporters through generation, training and export."""

import fnmatch
import shutil

import numpy as np
import onnx
import pytest
from generated_sets import generate
from model_runs import assert_close, run
from model_structure import graphs_in, nodes_in
from public_models import MODELS

import onnxgrad
from onnxgrad.api import CheckpointState, Module, Optimizer

STEPS = 3


class Trial:
    """One file's artifacts, made with the defaults, and a batch to train on."""

    def __init__(self, model, folder):
        self.model, self.path = model, model.fetch()
        self.artifacts = generate(self.path, folder, *model.options, target="ort")
        self.original = onnx.load(self.path)
        graph = self.original.graph
        weights = {tensor.name for tensor in graph.initializer}
        names = [value.name for value in graph.input if value.name not in weights]
        self.feeds = dict(zip(names, model.inputs, strict=True))
        self.outputs = self.run(self.path)
        self.prediction = model.loss_input or graph.output[0].name
        self.batch = [*model.inputs, self._make_target()]

    def run(self, path):
        outputs = run(path, self.feeds, optimize=False)
        return {name: _as_array(value) for name, value in outputs.items()}

    def _make_target(self):
        """It asks for a change, but needs no logarithm of a probability that rounds to zero."""
        y, axis = self.outputs[self.prediction], self.model.class_axis
        if self.model.loss == "cross-entropy":
            return np.argsort(y, axis).take(-2, axis)
        return np.asarray(y**2 if self.model.probabilities else y / 2)

    def true_loss(self, outputs):
        y = outputs[self.prediction].astype(np.float64)
        target, axis = self.batch[-1], self.model.class_axis
        if self.model.loss == "mse":
            return np.mean((y - target) ** 2)
        if self.model.loss == "bce-with-logits":
            y = np.clip(y, 1e-15, 1 - 1e-15)
            return -np.mean(target * np.log(y) + (1 - target) * np.log1p(-y))
        if not self.model.probabilities:
            y = np.exp(y) / np.exp(y).sum(axis, keepdims=True)
        return -np.log(np.take_along_axis(y, np.expand_dims(target, axis), axis)).mean()

    def load(self):
        state = CheckpointState.load_checkpoint(self.artifacts.folder / "checkpoint")
        return state, Module(self.artifacts.path("training"), state, self.artifacts.path("eval"))

    def export(self, folder, state=None):
        onnxgrad.export_model(self.artifacts.folder, folder / "exported.onnx", state)
        return folder / "exported.onnx"

    def tensors_matching(self, pattern):
        graphs = list(graphs_in(self.original.graph))
        names = [t.name for g in graphs for t in g.initializer if t.data_type == t.FLOAT]
        names += [n.output[0] for g in graphs for n in g.node if n.op_type == "Constant"]
        matches = set(fnmatch.filter(names, pattern))
        assert matches, f"the table's {pattern} matches nothing"
        return matches


def _as_array(output):
    """ZipMap gives a dictionary for each row."""
    return np.array([list(row.values()) for row in output]) if isinstance(output, list) else output


def _outline(model):
    """The nodes and their links, the declared types, the opsets and the metadata."""
    nodes = [(n.op_type, n.name, list(n.input), list(n.output)) for n in nodes_in(model)]
    graph = model.graph
    declared = [list(infos) for infos in (graph.input, graph.output, graph.value_info)]
    return nodes, declared, list(model.opset_import), list(model.metadata_props)


def _passes_checker(path):
    try:
        onnx.checker.check_model(path)
    except onnx.checker.ValidationError:
        return False
    return True


@pytest.fixture(scope="module", params=MODELS)
def trial(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    yield Trial(MODELS[request.param], folder)
    shutil.rmtree(folder)


def test_parameters_train_and_constants_do_not(trial):
    trainable = {entry["name"] for entry in trial.artifacts.manifest["parameters"]["trainable"]}
    warnings = trial.artifacts.warnings
    for pattern in trial.model.trains:
        assert not trial.tensors_matching(pattern) - trainable
    fixed = {name for pattern in trial.model.fixed for name in trial.tensors_matching(pattern)}
    assert not fixed & trainable
    if trial.model.placeholders:
        assert "ConstantOfShape" in warnings


def test_untrained_export_equals_the_original(trial, tmp_path):
    exported = trial.export(tmp_path)
    if _passes_checker(trial.path):
        onnx.checker.check_model(exported)
    assert _outline(onnx.load(exported)) == _outline(trial.original)
    outputs = trial.run(exported)
    assert list(outputs) == list(trial.outputs)
    for name, expected in trial.outputs.items():
        assert_close(outputs[name], expected, name=name)


def test_the_loss_is_the_true_one(trial):
    _, module = trial.load()
    expected = trial.true_loss(trial.outputs)
    assert float(module(*trial.batch)) == pytest.approx(expected, rel=1e-3, abs=1e-6)


def test_training_lowers_the_loss_of_the_export(trial, tmp_path):
    state, module = trial.load()
    optimizer = Optimizer(trial.artifacts.path("optimizer"), module)
    optimizer.set_learning_rate(trial.model.learning_rate)
    losses = []
    for _ in range(STEPS):
        losses.append(float(module(*trial.batch)))
        optimizer.step()
        module.lazy_reset_grad()
    outputs = trial.run(trial.export(tmp_path, state))
    assert np.isfinite(losses).all()
    # Placeholders give every class the same weights, so no step can favour one of them.
    if not trial.model.placeholders:
        assert losses[-1] < losses[0]
        assert trial.true_loss(outputs) < trial.true_loss(trial.outputs)
