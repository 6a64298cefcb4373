"""Real architectures from both exporters: gradients, the choice of parameters, and shapes."""

import re

import onnx
import pytest
from generated_sets import generate
from model_runs import assert_close
from model_structure import check_shapes, check_structure, declared_shape, operators_in
from ort_training import Job, needs_runtime, run_jobs
from real_models import ARCHITECTURES, Export

import onnxgrad

EXPORTS = [f"{name}-{exporter}" for name in ARCHITECTURES for exporter in ("script", "dynamo")]


@pytest.fixture(scope="module", params=EXPORTS)
def export(request, tmp_path_factory):
    architecture, exporter = request.param.split("-")
    path = tmp_path_factory.mktemp(request.param) / "model.onnx"
    return Export(architecture, exporter == "dynamo", path)


@pytest.fixture(scope="module")
def artifacts(export):
    return generate(export.path, export.path.parent, "--loss", export.module.loss)


def assert_matches_pytorch(export, batch, results):
    _, loss, gradient = batch
    assert_close(results["loss"], loss)
    assert_close(export.gradient_from(results), gradient)


def test_gradients_on_target_standard(export, artifacts):
    for kind in ("training", "eval", "optimizer"):
        check_structure(artifacts.path(kind))
    for batch in export.batches:
        assert_matches_pytorch(export, batch, artifacts.checkpoint | artifacts.run(batch[0]))


@needs_runtime
def test_gradients_on_target_ort(export, tmp_path):
    options = ["--loss", export.module.loss]
    jobs = [
        Job(generate(export.path, tmp_path / str(index), *options, target="ort"), batch[0])
        for index, batch in enumerate(export.batches)
    ]
    run_jobs(jobs)
    for job, batch in zip(jobs, export.batches, strict=True):
        assert_matches_pytorch(export, batch, job.results())


def test_exactly_the_modules_parameters_train(export, artifacts):
    outputs = {value.name for value in artifacts.model("training").graph.output}
    trained = {
        name: export.positions(weight)
        for name, weight in artifacts.checkpoint.items()
        if f"{name}_grad" in outputs
    }
    assert not [name for name, positions in trained.items() if positions.min() < 0]
    assert len(set().union(*trained.values())) == len(export.values)


def test_shapes_of_the_training_model_are_the_real_ones(export, artifacts):
    for feeds, _, _ in export.batches:
        check_shapes(artifacts.model("training"), artifacts.checkpoint | feeds)


def test_infer_shapes_resolves_every_dim_correctly(export):
    model = onnx.load(export.path)
    del model.graph.value_info[:]
    inferred = onnxgrad.infer_shapes(model)
    for feeds, _, _ in export.batches:
        check_shapes(inferred, feeds)
    known = {*export.module.axes.values(), "min", "max"}
    for value in inferred.graph.value_info:
        if value.type.HasField("tensor_type"):
            assert value.type.tensor_type.HasField("shape"), value.name
            names = set(re.findall(r"[A-Za-z_]\w*", str(declared_shape(value))))
            assert names <= known, value.name


@pytest.mark.parametrize("kind", ["training", "eval"])
def test_dimension_names_survive(export, artifacts, kind):
    shapes = {value.name: declared_shape(value) for value in artifacts.model(kind).graph.input}
    first = next(iter(shapes.values()))
    assert {axis: first[axis] for axis in export.module.axes} == export.module.axes
    assert shapes["labels"][0] == "batch"


def test_pinned_dims_fold_all_shape_arithmetic(export, tmp_path):
    batch = export.batches[0]
    shape = next(iter(batch[0].values())).shape
    pins = [f"{name}={shape[axis]}" for axis, name in export.module.axes.items()]
    pinned = generate(export.path, tmp_path, "--loss", export.module.loss, "--dim", *pins)
    for kind in ("training", "eval"):
        assert not {"Shape", "Size"} & operators_in(pinned.model(kind))
    assert_matches_pytorch(export, batch, pinned.checkpoint | pinned.run(batch[0]))
