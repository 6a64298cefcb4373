"""The loop: takes a run's remaining steps, evaluates, and saves."""

import math
import time
import warnings
from pathlib import Path

import numpy as np
from tqdm import tqdm

from onnxgrad.api import LinearLRScheduler, Module, Optimizer
from onnxgrad.errors import Error, ModelError, TrainingWarning
from onnxgrad.finetuning.batches import Example, as_batch, examples_of_step
from onnxgrad.finetuning.interruptions import noting_interruptions
from onnxgrad.finetuning.saved_run import IF_NOT_FINITE, Plan, SavedRun

_EVALUATIONS = 10
_SECONDS_BETWEEN_SAVES = 300
_ATTEMPTS = 3  # On a batch whose gradients are not finite.
_MOST_SKIPPED_IN_A_ROW = 3


def train(
    run: SavedRun,
    artifacts: Path,
    plan: Plan,
    examples: list[Example],
    held_out: list[Example],
    *,
    batch_size: int,
    seed: int,
    device: str,
) -> None:
    losses, taken, steps = run.losses, run.steps_taken, plan.steps
    evaluation = artifacts / "eval_model.onnx" if held_out else None
    module = Module(artifacts / "training_model.onnx", run.state, evaluation, device)
    optimizer = Optimizer(artifacts / "optimizer_model.onnx", module)
    schedule = LinearLRScheduler(optimizer, steps // 20, steps, plan.learning_rate)
    if held_out and not losses.held_out:
        losses.held_out[taken] = _mean_loss(module.eval(), held_out, batch_size)
    saved_at, last_applied = time.monotonic(), taken
    bar = tqdm(range(taken + 1, steps + 1), "training", steps, initial=taken, unit="step")
    with noting_interruptions() as interrupted:
        try:
            for step in bar:
                batch = examples_of_step(examples, step - 1, batch_size, seed)
                losses.training[step], is_applied = _learn(module.train(), optimizer, batch)
                if is_applied:
                    last_applied = step
                elif step - last_applied >= min(_MOST_SKIPPED_IN_A_ROW, steps - taken):
                    raise ModelError(
                        f"the gradients were not finite from step {last_applied + 1} on, so "
                        f"nothing is learnt. {IF_NOT_FINITE}"
                    )
                else:
                    message = f"step {step} is skipped, since its gradients are not finite."
                    warnings.warn(message, TrainingWarning, stacklevel=1)
                schedule.step()
                if held_out and (step == steps or step % math.ceil(steps / _EVALUATIONS) == 0):
                    losses.held_out[step] = _mean_loss(module.eval(), held_out, batch_size)
                bar.set_postfix_str(losses.latest(), refresh=False)
                if interrupted.is_set():
                    break
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    run.save()
                    saved_at = time.monotonic()
        except BrokenPipeError:  # The bar's reader is gone. The bar writes only between steps.
            pass
        run.save()
    bar.close()
    if run.steps_taken < steps:
        raise Error(
            f"interrupted after step {run.steps_taken} of {steps}, which is saved. The same "
            "command resumes."
        )


def _learn(module: Module, optimizer: Optimizer, batch: list[Example]) -> tuple[float, bool]:
    """The loss, and whether the weights changed. An overflow lowers float16's loss scale."""
    for _ in range(_ATTEMPTS):
        loss = _loss_of(module, batch)
        optimizer.step()
        is_applied = math.isfinite(optimizer.grad_norm or 0)
        module.lazy_reset_grad()
        if is_applied:
            break
    return loss, is_applied


def _mean_loss(module: Module, examples: list[Example], batch_size: int) -> float:
    """The mean over all learnt tokens, however they fall into batches."""
    batches = [examples[i : i + batch_size] for i in range(0, len(examples), batch_size)]
    counts = [sum(example.learnt_count for example in batch) for batch in batches]
    return float(np.average([_loss_of(module, batch) for batch in batches], weights=counts))


def _loss_of(module: Module, examples: list[Example]) -> float:
    batch = as_batch(examples)
    if others := [name for name in module.input_names() if name not in batch]:
        raise ModelError(
            f"the model also takes {others[0]!r}, but finetune feeds only a decoder of text. "
            "Train it with generate-artifacts and onnxgrad.api."
        )
    loss = float(module(*(batch[name] for name in module.input_names())))
    if not math.isfinite(loss):
        raise ModelError(f"the loss became {loss}, and was not saved. {IF_NOT_FINITE}")
    return loss
