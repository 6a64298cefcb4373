"""Optimizers of the user's own, against PyTorch."""

import pytest
import torch
from model_runs import assert_close
from model_structure import check_structure
from small_models import MLP_FEEDS, MLP_WEIGHTS, mlp, mlp_loss

import onnxgrad
from onnxgrad import errors, ops
from onnxgrad.api import CheckpointState, Module, Optimizer
from onnxgrad.artifacts import generate_artifacts

RATE = 0.05


class Adagrad(onnxgrad.UpdateRule):
    def initial_state(self, parameter):
        return {"sum": ops.FullLike(parameter, 0.1)}

    def update(self, t):
        t.state["sum"] += t.gradient * t.gradient
        return t.parameter - t.learning_rate * t.gradient / ops.Sqrt(t.state["sum"])


class HeavyBall(onnxgrad.UpdateRule):
    """SGD with momentum, in a form whose new state is the old parameter: not safe in place."""

    def initial_state(self, parameter):
        return {"previous": parameter, "norm": ops.SumAll(ops.ZerosLike(parameter))}

    def update(self, t):
        velocity = t.parameter - t.state["previous"]
        t.state = {"previous": t.parameter, "norm": ops.SumAll(t.parameter * t.parameter)}
        return t.parameter - t.learning_rate * t.gradient + 0.8 * velocity


def generate(rule, folder, **options):
    options = {"target": "standard"} | options
    generate_artifacts(mlp(), loss="mse", optimizer=rule, artifact_directory=folder, **options)


def train(folder, checkpoint, steps):
    state = CheckpointState.load_checkpoint(folder / checkpoint)
    module = Module(folder / "training_model.onnx", state)
    optimizer = Optimizer(folder / "optimizer_model.onnx", module)
    optimizer.set_learning_rate(RATE)
    for _ in range(steps):
        module(*MLP_FEEDS.values())
        optimizer.step()
        module.lazy_reset_grad()
    return state


@pytest.mark.parametrize(
    ("rule", "oracle"),
    [
        (Adagrad(), lambda p: torch.optim.Adagrad(p, RATE, initial_accumulator_value=0.1, eps=0)),
        (HeavyBall(), lambda p: torch.optim.SGD(p, RATE, momentum=0.8)),
    ],
    ids=["adagrad", "heavy ball"],
)
def test_a_rule_trains_and_resumes_as_pytorch(rule, oracle, tmp_path):
    generate(rule, tmp_path, clip_grad_norm=1, step_model=True)
    check_structure(tmp_path / "optimizer_model.onnx")
    CheckpointState.save_checkpoint(
        train(tmp_path, "checkpoint.safetensors", 3), tmp_path / "3", True
    )
    state = train(tmp_path, "3", 3)

    weights = {k: torch.tensor(v).double().requires_grad_() for k, v in MLP_WEIGHTS.items()}
    optimizer = oracle(weights.values())
    for _ in range(6):
        optimizer.zero_grad()
        mlp_loss(**weights).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        optimizer.step()
    for name, weight in weights.items():
        assert_close(state.parameters[name].data, weight.detach(), 1e-5, name)
    with pytest.raises(errors.ModelError, match="safetensors"):
        CheckpointState.save_checkpoint(state, tmp_path / "ort", True, format="ort")


@pytest.mark.parametrize(
    ("update", "error", "message"),
    [
        (lambda t: ops.SumAll(t.parameter), errors.ModelError, r"must give float32\[4, 2\]"),
        (lambda t: t.state.setdefault("new", t.parameter), errors.ModelError, "'new'.*lacks"),
        (lambda t: t.state.clear() or t.parameter, errors.ModelError, "the state 'sum'"),
        (lambda t: None, TypeError, "must return a Value"),
        (lambda t: 1 / 0, ZeroDivisionError, "division"),
    ],
)
def test_a_wrong_rule_is_refused(update, error, message, tmp_path):
    rule = Adagrad()
    rule.update = update
    with pytest.raises(error, match=message):
        generate(rule, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_rule_takes_no_other_optimizers_options(tmp_path):
    with pytest.raises(errors.OptionError, match="eps applies only with"):
        generate(Adagrad(), tmp_path, eps=0.1)
    with pytest.raises(errors.ModelError, match="target.*standard"):
        generate(Adagrad(), tmp_path, target="ort")
