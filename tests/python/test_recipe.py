"""Parameter groups, skipped steps, 16-bit training, and what onnxgrad.api adds for a recipe."""

import math

import numpy as np
import ort_training
import pytest
import torch
from generated_sets import generate, refusal, take_steps
from model_runs import assert_close, run
from small_models import MLP_FEEDS, MLP_WEIGHTS, NORM_FEEDS, batch_norm, mlp, mlp_gradient, mlp_loss
from support import build_model, normal

from onnxgrad import api, errors

MSE = ("--loss", "mse")


def snapshot(state):
    return state.to_bytes(include_optimizer_state=True)


@pytest.mark.parametrize(
    ("flags", "peer"),
    [
        ("--adamw-mode torch", torch.optim.AdamW),
        (
            "--optimizer sgd --momentum 0.9 --coupled-decay",
            lambda groups: torch.optim.SGD(groups, momentum=0.9),
        ),
        ("--optimizer adafactor", torch.optim.Adafactor),
    ],
)
def test_groups_follow_pytorch(flags, peer, tmp_path):
    groups = "--weight-decay 0.3 --no-decay B* --lr-scale W*=0.5 W2=0.1"
    state, module, optimizer = generate(mlp(), tmp_path, *MSE, *f"{flags} {groups}".split()).open()
    optimizer.set_learning_rate(0.05)
    take_steps(module, optimizer, MLP_FEEDS, 5)
    weights = {k: torch.tensor(v).double().requires_grad_() for k, v in MLP_WEIGHTS.items()}
    settings = {"B1": (0.05, 0), "W1": (0.025, 0.3), "W2": (0.005, 0.3)}
    other = peer(
        [{"params": [weights[k]], "lr": r, "weight_decay": d} for k, (r, d) in settings.items()]
    )
    for _ in range(5):
        mlp_loss(**weights).backward()
        other.step()
        other.zero_grad()
    for name, weight in weights.items():
        assert_close(state.parameters[name].data, weight.detach(), 1e-5, name)


@pytest.mark.parametrize(
    ("flags", "target", "cause"),
    [
        ("--no-decay bias", "standard", "matches no parameter that trains"),
        ("--lr-scale W*=0.5 *1=0.1", "standard", "both match 'W1'"),
        ("--no-decay B1", "ort", "Use --target standard"),
        ("--lr-scale B1=2", "ort", "Use --target standard"),
    ],
)
def test_groups_that_cannot_be_are_refused(flags, target, cause, tmp_path):
    assert cause in refusal(mlp(), tmp_path, *MSE, *flags.split(), target=target)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("flags", ["", "--optimizer adafactor", "--clip-grad-norm 1 --recompute"])
def test_a_bad_step_changes_nothing(bad, flags, tmp_path):
    artifacts = generate(batch_norm(), tmp_path, *MSE, "--skip-nonfinite", *flags.split())
    state, module, optimizer = artifacts.open()
    take_steps(module, optimizer, NORM_FEEDS, 2)
    before = snapshot(state)
    for name in NORM_FEEDS:
        take_steps(module, optimizer, NORM_FEEDS | {name: np.full_like(NORM_FEEDS[name], bad)}, 1)
        assert not math.isfinite(optimizer.grad_norm)
        assert snapshot(state) == before
    take_steps(module, optimizer, NORM_FEEDS, 1)
    assert snapshot(state) != before


def test_the_step_model_skips_too(tmp_path):
    artifacts = generate(batch_norm(), tmp_path, *MSE, "--skip-nonfinite", "--step-model")
    ports = artifacts.manifest["models"]["step"]["inputs"]
    feeds = {p["name"]: np.ones(2, "f") for p in ports if p["role"] == "optimizer_state"}
    feeds |= artifacts.checkpoint | {"learning_rate": np.float32(0.1), "step": np.int64(1)}
    results = artifacts.run(feeds | NORM_FEEDS | {"x": NORM_FEEDS["x"] * np.nan}, "step")
    updated = [name for name in results if name.endswith("_next")]
    assert len(updated) == 8
    for name in updated:
        np.testing.assert_array_equal(results[name], feeds[name.removesuffix("_next")])


@ort_training.needs_runtime
def test_the_training_runtime_skips_a_bad_step(tmp_path):
    jobs = []
    for optimizer in "adamw", "sgd":
        for x in MLP_FEEDS["x"], MLP_FEEDS["x"] * np.nan:
            flags = *MSE, "--skip-nonfinite", "--optimizer", optimizer
            artifacts = generate(mlp(), tmp_path / str(len(jobs)), *flags, target="ort")
            jobs.append(ort_training.Job(artifacts, MLP_FEEDS | {"x": x}, learning_rate=0.1))
    ort_training.run_jobs(jobs)
    moved = [not np.array_equal(job.results()["W1"], MLP_WEIGHTS["W1"]) for job in jobs]
    assert moved == [True, False, True, False]


def test_a_loss_scale_saves_small_float16_gradients(tmp_path):
    graph = "g (float16[n, 3] x) => (float loss) {{ {} }}".format(
        "h = MatMul(x, W)  y = Cast<to=1>(h)  s = ReduceSum<keepdims=0>(y)"
        " c = Constant<value_float=1e-8>()  loss = Mul(s, c)"
    )
    model, x = (
        build_model(graph, {"W": normal(3, 2, dtype=np.float16)}),
        normal(4, 3, dtype=np.float16),
    )
    plain = generate(model, tmp_path / "plain", "--loss-scale", 1).run({"x": x})
    scaled = generate(model, tmp_path / "scaled", "--loss", "none", "--loss-scale", 2**20).run(
        {"x": x}
    )
    assert not plain["W_grad"].any()
    assert_close(scaled["W_grad"] * 1e8, np.tile(x.astype(float).sum(0)[:, None], 2), 2e-3)


@pytest.mark.parametrize("flags", [(), ("--loss-scale", 128, "--skip-nonfinite")])
def test_a_float16_network_reaches_its_twins_loss(flags, tmp_path):
    losses = {}
    for dtype in "float16", "float32":
        _, module, optimizer = generate(mlp(dtype), tmp_path / dtype, *MSE, *flags).open()
        feeds = {name: array.astype(dtype) for name, array in MLP_FEEDS.items()}
        losses[dtype] = take_steps(module, optimizer, feeds, 300)
    assert losses["float32"][-1] < 0.6 * losses["float32"][0]
    assert losses["float16"][-1] == pytest.approx(losses["float32"][-1], rel=0.02)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_16_bit_gradients_add_up_and_fit_a_flat_buffer(dtype, tmp_path):
    import ml_dtypes  # noqa: F401  It teaches numpy the name.

    graph = "g (float[n, 3] x) => (float[n, 2] y) { w = Cast<to=1>(W)  y = MatMul(x, w) }"
    model = build_model(graph, {"W": normal(3, 2).astype(dtype)})
    state, module, _ = generate(model, tmp_path, *MSE).open()
    module(**MLP_FEEDS)
    one = state.parameters["W"].grad.astype(float)
    for _ in range(2999):
        module(**MLP_FEEDS)
    assert_close(state.parameters["W"].grad.astype(float), 3000 * one, 2**-7)
    flat = module.get_contiguous_parameters().numpy()
    module.copy_buffer_to_parameters(flat * 2)
    np.testing.assert_array_equal(state.parameters["W"].data.astype(float).ravel(), flat * 2)


@pytest.fixture(params=["standard", "ort"])
def artifacts(request, tmp_path):
    return generate(mlp(), tmp_path, *MSE, "--optimizer", "sgd", target=request.param)


def test_inputs_go_by_name(artifacts):
    _, module, _ = artifacts.open()
    assert_close(module(MLP_FEEDS["x"], target=MLP_FEEDS["target"]), mlp_loss())
    with pytest.raises(errors.OptionTypeError, match="'target' is missing, 'y' is unknown"):
        module(x=MLP_FEEDS["x"], y=MLP_FEEDS["target"])
    with pytest.raises(errors.OptionTypeError, match="'x' is given twice"):
        module(MLP_FEEDS["x"], **MLP_FEEDS)


@pytest.mark.parametrize("target", ["standard", "ort"])
def test_predict_needs_no_labels_and_uses_the_running_statistics(target, tmp_path):
    artifacts = generate(batch_norm(), tmp_path, *MSE, target=target)
    state, module, optimizer = artifacts.open()
    take_steps(module, optimizer, NORM_FEEDS, 2)
    w = {name: parameter.data[:, None] for name, parameter in state.parameters}
    expected = (NORM_FEEDS["x"] - w["mean"]) / (w["var"] + 1e-5) ** 0.5 * w["S"] + w["B"]
    assert_close(module.predict(NORM_FEEDS["x"]), expected)
    assert_close(module.predict(**NORM_FEEDS), expected)
    if target == "standard":
        feeds = {name: array[:, 0] for name, array in w.items()} | {"x": NORM_FEEDS["x"]}
        assert_close(run(artifacts.path("prediction"), feeds)["y"], expected)


def test_predict_reads_the_data_file_without_a_word(tmp_path, capfd):
    weights = {"frozen": normal(40, 40), "W": normal(40, 2)}
    graph = "g (float[3, 40] x) => (float[3, 2] y) { h = MatMul(x, frozen)  y = MatMul(h, W) }"
    artifacts = generate(build_model(graph, weights), tmp_path, *MSE, "--requires-grad", "W")
    assert (artifacts.folder / "frozen_weights.data").exists()
    _, module, _ = artifacts.open()
    assert_close(module.predict(normal(3, 40)), normal(3, 40) @ weights["frozen"] @ weights["W"])
    assert not capfd.readouterr().err


def test_grad_scale_averages_and_grad_norm_tells(artifacts):
    state, module, optimizer = artifacts.open()
    assert optimizer.grad_norm is None
    optimizer.set_learning_rate(1)
    for _ in range(4):
        module(**MLP_FEEDS)
    optimizer.step(grad_scale=1 / 4)
    assert_close(state.parameters["W1"].data, MLP_WEIGHTS["W1"] - mlp_gradient("W1"))
    assert_close(state.parameters["W1"].grad, 4 * mlp_gradient("W1"))
    assert_close(
        optimizer.grad_norm, math.hypot(*(np.linalg.norm(mlp_gradient(n)) for n in MLP_WEIGHTS))
    )


@pytest.mark.filterwarnings("error")
def test_a_step_on_old_gradients_is_refused(artifacts):
    state, module, optimizer = artifacts.open()
    take_steps(module, optimizer, MLP_FEEDS, 1)
    state.parameters["B1"].grad = np.ones(4, "f")
    optimizer.step()
    with pytest.raises(errors.Error, match="no new gradients"):
        optimizer.step()


def test_the_cosine_schedule(artifacts):
    _, module, optimizer = artifacts.open()
    schedule, rates = api.CosineLRScheduler(optimizer, 2, 5, 0.4), []
    for _ in range(7):
        rates.append(optimizer.get_learning_rate())
        take_steps(module, optimizer, MLP_FEEDS, 1)
        schedule.step()
    assert_close(rates, [0, 0.2, 0.4, 0.3, 0.1, 0, 0], 1e-6)


def test_load_from_says_what_it_took(artifacts, tmp_path):
    state, module, optimizer = artifacts.open()
    take_steps(module, optimizer, MLP_FEEDS, 1)
    flags = *MSE, "--new-head", 3, "--requires-grad", "W1"
    other, _, _ = generate(mlp(), tmp_path / "head", *flags).open()
    assert other.load_from(state.to_bytes()) == (["W1"], ["B1", "W2"])
    np.testing.assert_array_equal(other.parameters["W1"].data, state.parameters["W1"].data)


def test_parameters_have_their_original_names_and_layout(tmp_path):
    network, path = torch.nn.Sequential(torch.nn.Linear(3, 2)), tmp_path / "exported.onnx"
    torch.onnx.export(network, (torch.zeros(1, 5, 3),), path, dynamo=False)
    state, _, _ = generate(path, tmp_path, *MSE).open()
    [stored] = [parameter for name, parameter in state.parameters if "MatMul" in name]
    np.testing.assert_array_equal(state.parameters["0.weight"].data, network[0].weight.detach())
    state.parameters["0.weight"] = normal(2, 3)
    np.testing.assert_array_equal(stored.data, normal(2, 3).T)


@pytest.mark.parametrize("target", ["standard", "ort"])
def test_a_set_trains_from_bytes(target, tmp_path):
    graph = "g (float[n, 3] x) => (float[n, 2] y) { h = MatMul(x, A)  y = MatMul(h, B) }"
    model = build_model(graph, {"A": normal(3, 9000) / 99, "B": normal(9000, 2)})
    artifacts = generate(model, tmp_path, *MSE, "--frozen", "A", target=target)
    state, module, optimizer = artifacts.open()
    files = {path.name: path.read_bytes() for path in artifacts.folder.iterdir()}
    twin = api.CheckpointState.load_checkpoint(files[artifacts.manifest["checkpoint"]])
    models = files["training_model.onnx"], twin, files["eval_model.onnx"]
    if target == "standard":
        with pytest.raises(errors.ModelError, match="external_data="):
            api.Module(*models)
    other = api.Module(*models, external_data=files)
    take_steps(other, api.Optimizer(files["optimizer_model.onnx"], other), MLP_FEEDS, 2)
    take_steps(module, optimizer, MLP_FEEDS, 2)
    assert snapshot(twin) == snapshot(state)
    assert_close(other.predict(MLP_FEEDS["x"]), module.predict(MLP_FEEDS["x"]))
