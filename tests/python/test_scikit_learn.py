"""Training what scikit-learn's converters write."""

import numpy as np
import onnx
import onnxruntime.datasets
import pytest
import safetensors.numpy
import skl2onnx
import torch
from generated_sets import generate
from model_runs import assert_close, run
from model_structure import check_structure
from ort_training import Job, needs_runtime, run_jobs
from sklearn import compose, impute, linear_model, neural_network, pipeline, preprocessing, svm
from support import normal

import onnxgrad
from onnxgrad.api import CheckpointState, Module, Optimizer

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = normal(30, 4)
CLASSES = (X @ normal(4, 3)).argmax(1)
NAMES = np.array(["low", "mid", "top"])[CLASSES]
NUMBERS = X @ normal(4, 2) + normal(30, 2, seed=1)


def scaled(*steps):
    return pipeline.make_pipeline(preprocessing.StandardScaler(), *steps)


def by_columns(last):
    parts = [
        ("a", preprocessing.RobustScaler(), [0, 2]),
        ("b", preprocessing.Normalizer(), [1, 3]),
        ("c", preprocessing.Binarizer(), [0]),
        ("d", impute.SimpleImputer(), [2, 3]),
    ]
    return pipeline.make_pipeline(compose.ColumnTransformer(parts), last)


MODELS = {
    "logistic": (scaled(linear_model.LogisticRegression()), CLASSES + 3),
    "logistic of strings": (by_columns(linear_model.LogisticRegression()), NAMES),
    "binary logistic": (linear_model.LogisticRegression(), CLASSES % 2),
    "linear svm": (svm.LinearSVC(), NAMES),
    "binary ridge": (linear_model.RidgeClassifier(), CLASSES % 2),
    "sgd": (linear_model.SGDClassifier(loss="log_loss", alpha=0.1, random_state=0), CLASSES),
    "regression": (scaled(linear_model.LinearRegression()), NUMBERS[:, 0]),
    "two targets": (by_columns(linear_model.Ridge()), NUMBERS),
    "mlp": (scaled(neural_network.MLPClassifier([5], max_iter=20, random_state=0)), NAMES),
    "binary mlp": (neural_network.MLPClassifier([5], max_iter=20, random_state=0), CLASSES % 2),
    "mlp regression": (neural_network.MLPRegressor(max_iter=20, random_state=0), NUMBERS[:, 0]),
}


def converted(name):
    estimator, answers = MODELS[name]
    return skl2onnx.to_onnx(estimator.fit(X, answers), X[:1])


def scores_of(model):
    """The name of the last float tensor, and its value."""
    zipped = [node.input[0] for node in model.graph.node if node.op_type == "ZipMap"]
    name = zipped[0] if zipped else model.graph.output[-1].name
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    if zipped:
        exposed.graph.output.add(name=name)
    return name, run(exposed, {"X": X})[name]


def assert_same_outputs(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        if isinstance(value, list):
            assert [list(row) for row in found[name]] == [list(row) for row in value]
            assert_close(*([list(row.values()) for row in rows] for rows in (found[name], value)))
        elif value.dtype.kind == "f":
            assert_close(found[name], value)
        else:
            np.testing.assert_array_equal(found[name], value)


@pytest.mark.parametrize("name", MODELS)
def test_trains_and_exports(name, tmp_path):
    model = converted(name)
    output, scores = scores_of(model)
    artifacts = generate(model, tmp_path, "--loss", "mse", "--loss-input", output)
    check_structure(artifacts.path("training"))
    feeds = {"X": X, "target": np.roll(scores, 1, 0)}
    results = artifacts.run(feeds)
    assert_close(results["loss"], np.mean((scores - feeds["target"]) ** 2))
    stepped = {k: v - 0.01 * results[f"{k}_grad"] for k, v in artifacts.checkpoint.items()}
    assert artifacts.run(feeds | stepped, "eval")["loss"] < results["loss"]

    onnxgrad.export_model(artifacts.folder, tmp_path / "exported.onnx")
    assert_same_outputs(run(tmp_path / "exported.onnx", feeds), run(model, feeds))


def test_gradients_are_pytorchs_and_labels_follow_the_weights(tmp_path):
    model = converted("logistic")
    scaler, classifier = MODELS["logistic"][0]
    output, scores = scores_of(model)
    artifacts = generate(model, tmp_path, "--loss", "mse", "--loss-input", output)
    weights = {
        "LinearClassifier.coefficients": torch.tensor(classifier.coef_).requires_grad_(),
        "LinearClassifier.intercepts": torch.tensor(classifier.intercept_).requires_grad_(),
    }
    assert artifacts.checkpoint.keys() == weights.keys()
    x = scaler.transform(X)
    torch.nn.functional.linear(torch.tensor(x), *weights.values()).softmax(
        1
    ).square().mean().backward()
    results = artifacts.run({"X": X, "target": np.zeros_like(scores)})
    for name, weight in weights.items():
        assert_close(100 * results[f"{name}_grad"], 100 * weight.grad, name=name)

    w, b = normal(3, 4), normal(3)
    safetensors.numpy.save_file(
        dict(zip(weights, (w, b), strict=True)), tmp_path / "new.safetensors"
    )
    onnxgrad.export_model(artifacts.folder, tmp_path / "new.onnx", tmp_path / "new.safetensors")
    labels = run(tmp_path / "new.onnx", {"X": X})["output_label"]
    np.testing.assert_array_equal(labels, (x @ w.T + b).argmax(1) + 3)


def test_weights_are_chosen_by_names_that_no_other_tensor_has(tmp_path):
    model = converted("regression")
    taken = "LinearRegressor.coefficients"
    model.graph.node[-1].output[0] = model.graph.output[0].name = taken
    artifacts = generate(model, tmp_path, "--loss", "mse", "--frozen", "LinearRegressor.intercepts")
    assert list(artifacts.checkpoint) == [f"{taken}_1"]


def test_the_example_that_ships_with_onnxruntime(tmp_path):
    # It declares two features, but has coefficients for four.
    path, feeds = onnxruntime.datasets.get_example("logreg_iris.onnx"), {"float_input": X[:3, :2]}
    options = ["--loss", "mse", "--loss-input", "probability_tensor_normalized"]
    onnxgrad.export_model(generate(path, tmp_path, *options).folder, tmp_path / "exported.onnx")
    assert_same_outputs(run(tmp_path / "exported.onnx", feeds), run(path, feeds))


@needs_runtime
def test_trains_on_the_training_runtime(tmp_path):
    jobs = []
    for name in ("logistic of strings", "two targets", "mlp"):
        model = converted(name)
        output, scores = scores_of(model)
        options = ["--loss", "mse", "--loss-input", output]
        artifacts = generate(model, tmp_path / name, *options, target="ort")
        target = np.roll(scores, 1, 0)
        job = Job(artifacts, {"X": X, "target": target}, learning_rate=0.001)
        jobs.append((job, np.mean((scores - target) ** 2)))
    run_jobs(job for job, _ in jobs)
    for job, loss in jobs:
        assert_close(job.results()["loss"], loss)
        assert job.results()["eval_loss"] < loss


@pytest.mark.parametrize("name", ["logistic of strings", "binary logistic", "sgd", "binary mlp"])
def test_cross_entropy_is_that_of_the_probabilities_before_and_after(name, tmp_path):
    model, labels = converted(name), np.unique(MODELS[name][1], return_inverse=True)[1]

    def log_loss(model):
        return -np.log(scores_of(model)[1][np.arange(len(X)), labels]).mean()

    artifacts = generate(model, tmp_path, "--loss", "cross-entropy")
    state = CheckpointState.load_checkpoint(artifacts.folder / "checkpoint.safetensors")
    module = Module(artifacts.path("training"), state, artifacts.path("eval"))
    optimizer = Optimizer(artifacts.path("optimizer"), module)
    optimizer.set_learning_rate(0.03)
    assert_close(module.eval()(X, labels), log_loss(model))
    for _ in range(20):
        module.train()(X, labels)
        optimizer.step()
        module.lazy_reset_grad()
    onnxgrad.export_model(artifacts.folder, tmp_path / "tuned.onnx", state)
    assert_close(module.eval()(X, labels), log_loss(onnx.load(tmp_path / "tuned.onnx")))
    assert module(X, labels) < log_loss(model)
