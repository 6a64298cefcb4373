"""onnxgrad.api on the artifacts of both targets, against PyTorch."""

import gc
import resource
import shutil
import signal

import numpy as np
import onnx
import pytest
import safetensors.numpy
import small_models
from generated_sets import generate
from model_runs import assert_close
from onnxruntime import OrtValue, SessionOptions
from optimizer_oracles import LEARNING_RATE, OPTIMIZERS, ORT_OPTIMIZERS, train_in_torch
from small_models import (
    MLP_FEEDS,
    MLP_WEIGHTS,
    NORM_FEEDS,
    NORM_WEIGHTS,
    mlp,
    mlp_gradient,
    mlp_loss,
)
from support import build_model, normal

from onnxgrad import _core, errors
from onnxgrad.api import CheckpointState, LinearLRScheduler, Module, Optimizer

BATCH = tuple(MLP_FEEDS.values())


@pytest.fixture(params=["ort", "standard"])
def target(request):
    return request.param


@pytest.fixture
def artifacts(target, tmp_path):
    return generate(mlp(), tmp_path, "--loss", "mse", target=target)


def load(artifacts, checkpoint=None, **options):
    path = checkpoint or artifacts.folder / artifacts.manifest["checkpoint"]
    state = CheckpointState.load_checkpoint(path)
    module = Module(artifacts.path("training"), state, artifacts.path("eval"), **options)
    return state, module, Optimizer(artifacts.path("optimizer"), module)


def train(module, optimizer, steps, scheduler=None):
    for _ in range(steps):
        module(*BATCH)
        optimizer.step()
        module.lazy_reset_grad()
        if scheduler:
            scheduler.step()


def values_of(state):
    return {name: parameter.data.tolist() for name, parameter in state.parameters}


@pytest.mark.parametrize(
    ("target", "options"),
    [("standard", options) for options in OPTIMIZERS]
    + [("ort", options) for options in ORT_OPTIMIZERS],
)
def test_training_follows_pytorch(target, options, tmp_path):
    artifacts = generate(mlp(), tmp_path, "--loss", "mse", *options.split(), target=target)
    state, module, optimizer = load(artifacts)
    optimizer.set_learning_rate(LEARNING_RATE)
    train(module, optimizer, 5)
    for name, expected in train_in_torch(options, MLP_WEIGHTS, mlp_loss, 5).items():
        assert_close(state.parameters[name].data, expected, name=name)


def test_gradients_accumulate_until_reset(artifacts):
    state, module, _ = load(artifacts)
    assert not state.parameters["W1"].grad.any()
    for count in (1, 2, 3):
        assert_close(module.train()(*BATCH), mlp_loss())
        assert_close(module.eval()(*BATCH), mlp_loss())
        assert_close(state.parameters["W1"].grad, count * mlp_gradient("W1"))
    module.lazy_reset_grad()
    module.train()(*BATCH)
    assert_close(state.parameters["W1"].grad, mlp_gradient("W1"))


def test_results_outlive_the_next_step(target, tmp_path):
    options = ["--loss", "mse", "--additional-output", "y"]
    state, module, optimizer = load(generate(mlp(), tmp_path, *options, target=target))
    assert (module.input_names(), module.output_names()) == (["x", "target"], ["loss", "y"])
    held = [*module(*BATCH), module.get_contiguous_parameters().numpy()]
    copies = [array.copy() for array in held]
    train(module, optimizer, 2)
    assert module(*(array[:2] for array in BATCH))[1].shape == (2, 2)
    held += [state.parameters["W1"].data, state.parameters["W1"].grad]
    copies += [array.copy() for array in held[-2:]]
    del state, module, optimizer
    gc.collect()
    assert all(map(np.array_equal, held, copies))


def test_kinds_of_input(artifacts):
    _, module, _ = load(artifacts)
    x, y = map(OrtValue.ortvalue_from_numpy, BATCH)
    assert_close(module(x, y).numpy(), mlp_loss())
    assert_close(module(np.asfortranarray(BATCH[0]), y), mlp_loss())
    with pytest.raises(errors.Error, match=r"'x' must be float32\[batch, 3\], but is float64"):
        module(BATCH[0].astype(np.float64), y)
    with pytest.raises(TypeError, match="takes 2 inputs but got 1"):
        module(x)


def test_string_inputs(target, tmp_path):
    graph = "g (string[n] text) => (float[n] y) { x = Cast<to=1>(text)  y = Mul(x, W) }"
    model = build_model(graph, {"W": np.array([2], np.float32)})
    options = ["--loss", "mse", "--requires-grad", "W"]
    state, module, _ = load(generate(model, tmp_path, *options, target=target))
    for _ in range(2):
        assert module(np.array(["1", "3"]), np.zeros(2, np.float32)) == 20
    assert state.parameters["W"].grad == 40


def test_running_statistics(target, tmp_path):
    artifacts = generate(small_models.batch_norm(), tmp_path, "--loss", "mse", target=target)
    state, module, _ = load(artifacts)
    assert module.output_names() == ["loss"]
    expected = dict(NORM_WEIGHTS)
    for _ in range(3):
        module(*NORM_FEEDS.values())
        for name, current in small_models.batch_statistics().items():
            expected[name] = 0.8 * expected[name] + 0.2 * current
            assert_close(state.parameters[name].data, expected[name])
            assert not state.parameters[name].requires_grad
    assert_close(module.eval()(*NORM_FEEDS.values()), small_models.batch_norm_loss(**expected))


def test_parameters_can_be_assigned(tmp_path):
    state, module, _ = load(
        generate(mlp(), tmp_path, "--loss", "mse", "--frozen", "W1", target="ort")
    )
    frozen = state.parameters["W1"]
    assert (len(state.parameters), frozen.requires_grad, frozen.grad) == (3, False, None)
    frozen.data = np.zeros((3, 4))
    state.parameters["B1"] = np.zeros(4, np.float32)
    assert_close(module(*BATCH), (MLP_FEEDS["target"] ** 2).mean())
    with pytest.raises(ValueError, match=r"'W1' is float32\[3, 4\]"):
        frozen.data = np.zeros(4, np.float32)
    with pytest.raises(KeyError, match="W3"):
        state.parameters["W3"]


def test_contiguous_parameters(artifacts):
    state, module, _ = load(artifacts)
    flat = np.concatenate([array.ravel() for array in MLP_WEIGHTS.values()])
    assert module.get_parameters_size() == flat.size
    assert np.array_equal(module.get_contiguous_parameters().numpy(), flat)
    module.copy_buffer_to_parameters(OrtValue.ortvalue_from_numpy(2 * flat))
    assert np.array_equal(state.parameters["W1"].data, 2 * MLP_WEIGHTS["W1"])
    with pytest.raises(ValueError, match=r"must be float32\[24\]"):
        module.copy_buffer_to_parameters(flat[1:])


def test_nominal_checkpoint(tmp_path):
    options = ["--loss", "mse", "--frozen", "W1", "--nominal-checkpoint"]
    artifacts = generate(mlp(), tmp_path, *options, target="ort")
    full, module, optimizer = load(artifacts)
    state, nominal, nominal_optimizer = load(artifacts, artifacts.folder / "nominal_checkpoint")
    assert (nominal.get_parameters_size(), nominal.get_parameters_size(False)) == (12, 24)
    for too_early in (
        lambda: nominal(*BATCH),
        nominal_optimizer.step,
        nominal.get_contiguous_parameters,
        lambda: nominal.copy_buffer_to_parameters(module.get_contiguous_parameters(True)),
    ):
        with pytest.raises(errors.ModelError, match="nominal"):
            too_early()
    CheckpointState.save_checkpoint(state, tmp_path / "saved")
    assert _core.load_checkpoint(tmp_path / "saved").nominal
    nominal.copy_buffer_to_parameters(module.get_contiguous_parameters(), trainable_only=False)
    train(module, optimizer, 2)
    train(nominal, nominal_optimizer, 2)
    assert values_of(state) == values_of(full)


@pytest.mark.parametrize("format", ["ort", "safetensors"])
@pytest.mark.parametrize("scheduled", [False, True])
def test_resuming_equals_going_on(artifacts, format, scheduled, tmp_path):
    def schedule(optimizer):
        return LinearLRScheduler(optimizer, 2, 9, 0.1) if scheduled else None

    state, module, optimizer = load(artifacts)
    optimizer.set_learning_rate(0.03)
    scheduler = schedule(optimizer)
    train(module, optimizer, 3, scheduler)
    CheckpointState.save_checkpoint(state, tmp_path / "saved", True, format=format)
    train(module, optimizer, 3, scheduler)

    resumed, module, optimizer = load(artifacts, tmp_path / "saved")
    train(module, optimizer, 3, schedule(optimizer))
    assert values_of(resumed) == values_of(state)


def test_the_state_of_another_optimizer_is_refused(artifacts, tmp_path):
    sgd = generate(
        mlp(), tmp_path / "sgd", "--loss", "mse", "--optimizer", "sgd", "--momentum", 0.9
    )
    state, module, optimizer = load(sgd)
    train(module, optimizer, 1)
    CheckpointState.save_checkpoint(state, tmp_path / "with", include_optimizer_state=True)
    CheckpointState.save_checkpoint(state, tmp_path / "without")
    assert "W1_momentum" in safetensors.numpy.load_file(tmp_path / "with")
    with pytest.raises(errors.ModelError, match="another optimizer"):
        load(artifacts, tmp_path / "with")
    assert load(artifacts, tmp_path / "without")[2].get_learning_rate() == pytest.approx(0.001)


def test_scheduler(artifacts):
    _, module, optimizer = load(artifacts)
    scheduler, rates = LinearLRScheduler(optimizer, 2, 6, 0.4), []
    for _ in range(8):
        rates.append(optimizer.get_learning_rate())
        train(module, optimizer, 1, scheduler)
    assert rates == pytest.approx([0, 0.2, 0.4, 0.3, 0.2, 0.1, 0, 0])


def test_properties(artifacts, tmp_path):
    state, *_ = load(artifacts)
    given = {"epoch": -(2**63), "loss": 0.1, "best": float("inf"), "whole": 2.0, "é": "a\0ü"}
    for name, value in given.items():
        state.properties[name] = value
    CheckpointState.save_checkpoint(state, tmp_path / "saved")
    loaded = dict(CheckpointState.load_checkpoint(tmp_path / "saved").properties)
    assert loaded == dict(state.properties) == given | {"loss": float(np.float32(0.1))}
    assert all(type(loaded[name]) is type(value) for name, value in given.items())
    with pytest.raises(TypeError, match="an int, a float or a str"):
        state.properties["list"] = [1]


def test_a_failed_save_keeps_the_earlier_checkpoint(artifacts, tmp_path):
    state, module, optimizer = load(artifacts)
    path = tmp_path / "saves" / "checkpoint"
    CheckpointState.save_checkpoint(state, path)
    before = path.read_bytes()
    train(module, optimizer, 1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write"):
            CheckpointState.save_checkpoint(state, path, include_optimizer_state=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], before)


def test_a_save_killed_between_its_two_files_leaves_the_earlier_checkpoint(tmp_path):
    folder = generate(build_wide(), tmp_path, "--loss", "mse", target="ort").folder
    stored = _core.load_checkpoint(folder / "checkpoint")
    _core.save_checkpoint(stored, tmp_path / "saved", inline_limit=0)
    expected = values_of(CheckpointState.load_checkpoint(folder / "checkpoint"))
    aside = tmp_path / ".onnxgrad-staging" / "old"
    aside.mkdir(parents=True)
    for name in ("saved", "saved.data"):
        (tmp_path / name).rename(aside / name)
        assert values_of(CheckpointState.load_checkpoint(tmp_path / "saved")) == expected


WIDE_WEIGHTS = {"A": normal(3, 200), "Large": normal(200, 200) / 200, "C": normal(200, 2)}


def build_wide():
    graph = """g (float[n, 3] x) => (float[n, 2] y) {
        a = MatMul(x, A)  b = MatMul(a, Large)  y = MatMul(b, C) }"""
    return build_model(graph, WIDE_WEIGHTS)


@pytest.mark.parametrize("external", [False, True])
def test_conversion_leaves_large_weights_where_they_are(external, tmp_path):
    artifacts = generate(
        build_wide(), tmp_path, "--loss", "mse", "--requires-grad", "A", target="ort"
    )
    if external:
        model = artifacts.model("training")
        onnx.save(model, artifacts.path("training"), save_as_external_data=True, location="weights")
    converted, folder = _core.convert_to_standard(artifacts.path("training"), [])
    assert len(converted) < WIDE_WEIGHTS["Large"].nbytes / 10
    assert folder == artifacts.folder.resolve()
    assert {node.domain for node in onnx.load_from_string(converted).graph.node} == {""}

    state, module, _ = load(artifacts)
    module(*BATCH)
    x, rest = MLP_FEEDS["x"], WIDE_WEIGHTS["Large"] @ WIDE_WEIGHTS["C"]
    error = x @ WIDE_WEIGHTS["A"] @ rest - MLP_FEEDS["target"]
    assert_close(state.parameters["A"].grad, x.T @ (2 * error / error.size) @ rest.T)


def test_a_learning_rate_computed_in_the_optimizer_model(tmp_path):
    artifacts = generate(mlp(), tmp_path, "--loss", "mse", "--optimizer", "sgd", target="ort")
    model = artifacts.model("optimizer")
    model.graph.node[-1].input[0] = "doubled"
    model.graph.node.insert(0, onnx.helper.make_node("Add", ["learning_rate"] * 2, ["doubled"]))
    onnx.save(model, artifacts.path("optimizer"))
    state, module, optimizer = load(artifacts)
    optimizer.set_learning_rate(0.25)
    train(module, optimizer, 1)
    assert_close(state.parameters["W1"].data, MLP_WEIGHTS["W1"] - 0.5 * mlp_gradient("W1"))


@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_float_types(dtype, tmp_path):
    state, module, optimizer = load(generate(mlp(dtype), tmp_path, "--loss", "mse"))
    optimizer.set_learning_rate(LEARNING_RATE)
    for _ in range(2):
        module(*(array.astype(dtype) for array in BATCH))
    optimizer.step()
    expected = train_in_torch("--optimizer adamw", MLP_WEIGHTS, mlp_loss, 1)["W1"]
    assert state.parameters["W1"].data.dtype == dtype
    assert_close(state.parameters["W1"].data, expected, 2e-3)


def test_providers(artifacts):
    options = SessionOptions()
    options.intra_op_num_threads = 1
    providers = [("CPUExecutionProvider", {})]
    _, module, _ = load(artifacts, session_options=options, providers=providers)
    assert_close(module(*BATCH), mlp_loss())
    with pytest.raises(errors.OptionError, match="has no AbsentExecutionProvider"):
        load(artifacts, providers=["AbsentExecutionProvider"])
    with pytest.raises(errors.OptionError, match="device must be"):
        load(artifacts, device="tpu")


def test_files_that_do_not_belong_together(artifacts, tmp_path):
    other = generate(build_wide(), tmp_path / "other", "--loss", "mse")
    with pytest.raises(errors.ModelError, match="does not fit.*lacks 'W2'"):
        load(artifacts, other.folder / "checkpoint.safetensors")
    state, module, _ = load(artifacts)
    with pytest.raises(errors.ModelError, match="not the optimizer model"):
        Optimizer(other.path("optimizer"), module)
    with pytest.raises(errors.ModelError, match="computes no gradient"):
        Module(artifacts.path("eval"), state)
    with pytest.raises(errors.OptionError, match="needs the eval model"):
        Module(artifacts.path("training"), state).eval()(*BATCH)
    with pytest.raises(errors.InvalidFileError, match="not a checkpoint"):
        CheckpointState.load_checkpoint(artifacts.path("eval"))


def test_changes_to_data_and_grad_take_effect(tmp_path):
    state, module, optimizer = load(generate(mlp(), tmp_path, "--loss", "mse"))
    assert [name for name, _ in state.parameters] == sorted(name for name, _ in state.parameters)
    weight = state.parameters["W1"]
    weight.data[:] = 0.5
    module(*(np.asarray(x).tolist() for x in BATCH))
    weight.grad[:] = 0
    optimizer.step()
    assert (weight.data == 0.5).all()


def test_exporting_spares_the_artifacts(tmp_path):
    artifacts = generate(mlp(), tmp_path, "--loss", "mse", target="ort")
    _, module, _ = load(artifacts)
    for name in ("checkpoint", "training_model.onnx", "manifest.json"):
        with pytest.raises(errors.ModelError, match="would replace"):
            module.export_model_for_inferencing(artifacts.folder / name, ["y"])


def test_gradients_can_be_scaled_in_place(artifacts):
    state, module, _ = load(artifacts)
    module(*BATCH)
    module(*BATCH)
    state.parameters["W1"].grad /= 2
    assert_close(state.parameters["W1"].grad, mlp_gradient("W1"))


@pytest.mark.parametrize("wrap", [np.copy, OrtValue.ortvalue_from_numpy], ids=["array", "OrtValue"])
def test_an_output_owns_its_memory(target, wrap, tmp_path):
    made = generate(mlp(), tmp_path, "--loss", "mse", "--additional-output", "x", target=target)
    inputs = [np.copy(array) for array in BATCH]
    _, echoed = load(made)[1](*map(wrap, inputs))
    echoed = echoed if isinstance(echoed, np.ndarray) else echoed.numpy()
    inputs[0][:] = 0
    gc.collect()
    np.testing.assert_array_equal(echoed, BATCH[0])


def test_session_options_serve_one_model_after_another(tmp_path):
    options, x = SessionOptions(), normal(2, 64)
    for seed, target in enumerate(["ort", "standard", "ort"]):
        weights = {"F": normal(64, 64, seed=seed), "W": normal(64)}
        graph = "g (float[2, 64] x) => (float[2, 64] y) { h = MatMul(x, F)  y = Mul(h, W) }"
        flags = ["--loss", "mse", "--requires-grad", "W"]
        made = generate(build_model(graph, weights), tmp_path / str(seed), *flags, target=target)
        loss = load(made, session_options=options)[1](x, x)
        assert_close(loss, np.mean((x @ weights["F"] * weights["W"] - x) ** 2))


def test_a_provider_that_does_not_start_is_an_error(artifacts, monkeypatch):
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: providers)
    with pytest.raises(errors.OptionError, match="CUDAExecutionProvider failed to start"):
        load(artifacts, providers=[("CUDAExecutionProvider", {"device_id": 999})])


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("is_replaced", [False, True])
def test_eval_works_after_its_files_are_gone(in_place, is_replaced, tmp_path):
    def write(seed):
        weights = {"frozen": normal(40, 40, seed=seed), "gain": normal(40)}
        graph = "g (float[n, 40] x) => (float[n, 40] y) { h = MatMul(x, frozen) y = Mul(h, gain) }"
        path = tmp_path / ("artifacts" if in_place else "") / "model.onnx"
        path.parent.mkdir(exist_ok=True)
        onnx.save(build_model(graph, weights), path, save_as_external_data=True, location="weights")
        return generate(path, tmp_path, "--loss", "mse", "--requires-grad", "gain")

    artifacts, x = write(0), normal(2, 40)
    _, module, _ = artifacts.open()
    shutil.rmtree(artifacts.folder)
    if is_replaced:
        write(1)
    assert_close(module.predict(x), x @ normal(40, 40) * normal(40))
    assert_close(module.eval()(x, x), module.train()(x, x))
