"""One run of `onnxgrad finetune`: generates, trains or resumes, and exports."""

import argparse
import contextlib
import hashlib
import json
import math
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import onnxgrad
from onnxgrad.api import CheckpointState, LinearLRScheduler, Module, Optimizer
from onnxgrad.artifacts import generate_artifacts
from onnxgrad.errors import Error, ModelError, OptionError
from onnxgrad.finetuning.examples import as_batch, examples_of_step, read_examples, split_off
from onnxgrad.finetuning.losses import Losses
from onnxgrad.finetuning.source import Source
from onnxgrad.finetuning.tokenizer import IGNORED, Example, Tokenizer

_PASSES = 3
_EVALUATIONS = 10
_SECONDS_BETWEEN_SAVES = 300
_CHECKPOINT = "trained.safetensors"


def finetune(flags: argparse.Namespace) -> None:
    source, out = Source.find(flags.source, flags.model_file), flags.output
    _check_output(source, out)
    tokenizer = Tokenizer(source.folder)
    max_length = source.checked_length(flags.max_length)
    examples = read_examples(flags.data, tokenizer, max_length)
    if flags.eval_data:
        held_out = read_examples(flags.eval_data, tokenizer, max_length)
    else:
        examples, held_out = split_off(examples, flags.hold_out, flags.seed)
    steps = flags.steps or _PASSES * math.ceil(len(examples) / flags.batch_size)
    print(f"model     {source.model}")
    print(f"examples  {len(examples)} to train on, {len(held_out) or 'none'} held out")

    training = _Training(_state_to_start_from(source, examples, flags), flags)
    training.run(examples, held_out, steps)
    _write_model(source, out)
    print(f"wrote     {out / 'model'}, which stands in for {flags.source}")


def _check_output(source: Source, out: Path) -> None:
    inside, around = out.resolve(), source.folder.resolve()
    if inside.is_relative_to(around) or around.is_relative_to(inside / "model"):
        raise OptionError(f"{str(out)!r} overlaps the model's folder. Give -o a folder beside it.")
    if (out / "model").exists() and not (out / _CHECKPOINT).exists():
        raise OptionError(
            f"{str(out / 'model')!r} exists, and would be replaced. Give -o another folder."
        )


def _state_to_start_from(
    source: Source, examples: list[Example], flags: argparse.Namespace
) -> CheckpointState:
    """Generates the artifacts, unless an earlier run with the same settings left a checkpoint."""
    adapters = {
        "lora": flags.lora,
        "lora_rank": flags.lora_rank,
        "lora_alpha": flags.lora_alpha or 2 * flags.lora_rank,
        "seed": flags.seed,
    }
    settings = adapters | {
        "model": source.model.stat().st_size,  # The checkpoint itself knows the weights.
        "examples": hashlib.sha256(json.dumps(examples, default=vars).encode()).hexdigest(),
        "batch_size": flags.batch_size,
    }
    out, saved = flags.output, None
    if (out / _CHECKPOINT).exists():
        saved = CheckpointState.load_checkpoint(out / _CHECKPOINT)
        earlier = _property(saved, "settings")
        changed = [key.replace("_", " ") for key in settings if settings[key] != earlier.get(key)]
        if changed:
            raise OptionError(
                f"{str(out)!r} holds a run that differs in: {', '.join(changed)}. "
                "Repeat its command to resume it, or give -o another folder."
            )
    report = generate_artifacts(
        source.model,
        artifact_directory=out / "artifacts",
        target="standard",
        loss="causal-lm",
        no_cache=True,
        optimizer="adamw",
        adamw_mode="torch",
        clip_grad_norm=1.0,
        recompute=flags.recompute,
        **adapters,
    )
    print(f"adapters  {len(report.trainable) // 2}, of rank {flags.lora_rank}")
    state = saved or CheckpointState.load_checkpoint(out / "artifacts" / "checkpoint.safetensors")
    state.properties["settings"] = json.dumps(settings)
    return state


def _property(state: CheckpointState, name: str) -> dict[str, Any]:
    return dict(json.loads(str(state.properties[name]))) if name in state.properties else {}


class _Training:
    def __init__(self, state: CheckpointState, flags: argparse.Namespace) -> None:
        self._state, self._flags = state, flags
        self._artifacts: Path = flags.output / "artifacts"
        curves = _property(state, "losses").items()
        self._losses = Losses(**{name: {int(k): v for k, v in c.items()} for name, c in curves})

    def run(self, examples: list[Example], held_out: list[Example], steps: int) -> None:
        flags, losses, taken = self._flags, self._losses, len(self._losses.training)
        if taken:
            print(f"resuming  after step {taken} of {steps}")
        evaluation = self._artifacts / "eval_model.onnx" if held_out else None
        module = Module(
            self._artifacts / "training_model.onnx", self._state, evaluation, flags.device
        )
        optimizer = Optimizer(self._artifacts / "optimizer_model.onnx", module)
        schedule = LinearLRScheduler(optimizer, steps // 20, steps, flags.learning_rate)
        if held_out and not taken:
            losses.held_out[0] = self._evaluate(module, held_out)
        saved_at = time.monotonic()
        bar = tqdm(range(taken + 1, steps + 1), "training", steps, initial=taken, unit="step")
        with _noting_interruptions() as interrupted, bar:
            for step in bar:
                batch = examples_of_step(examples, step - 1, flags.batch_size, flags.seed)
                losses.training[step] = _loss_of(module.train(), batch)
                optimizer.step()
                schedule.step()
                module.lazy_reset_grad()
                if held_out and (step == steps or step % math.ceil(steps / _EVALUATIONS) == 0):
                    losses.held_out[step] = self._evaluate(module, held_out)
                bar.set_postfix_str(self._latest(), refresh=False)
                if interrupted.is_set():
                    break
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    self._save()
                    saved_at = time.monotonic()
            self._save()
        if len(losses.training) < steps:
            raise Error(
                f"interrupted after step {len(losses.training)} of {steps}, which is saved. The "
                "same command resumes."
            )
        print(f"losses    {self._latest()}; see {flags.output / 'losses.png'}")

    def _evaluate(self, module: Module, examples: list[Example]) -> float:
        """The mean over all learnt tokens, however they fall into batches."""
        size = self._flags.batch_size
        batches = [examples[first : first + size] for first in range(0, len(examples), size)]
        counts = [
            sum(label != IGNORED for e in batch for label in e.labels[1:]) for batch in batches
        ]
        return float(
            np.average([_loss_of(module.eval(), batch) for batch in batches], None, counts)
        )

    def _latest(self) -> str:
        curves = {"training": self._losses.training, "held out": self._losses.held_out}
        return ", ".join(f"{name} {c[max(c)]:.3f}" for name, c in curves.items() if c)

    def _save(self) -> None:
        # In the checkpoint, the losses cannot get out of step with the weights.
        self._state.properties["losses"] = json.dumps(vars(self._losses))
        path = self._flags.output / _CHECKPOINT
        CheckpointState.save_checkpoint(self._state, path, include_optimizer_state=True)
        self._losses.write(self._flags.output)


def _loss_of(module: Module, examples: list[Example]) -> float:
    batch = as_batch(examples)
    if others := [name for name in module.input_names() if name not in batch]:
        raise ModelError(
            f"the model also takes {others[0]!r}, but finetune feeds only a decoder of text. "
            "Train it with generate-artifacts and onnxgrad.api."
        )
    loss = float(module(*(batch[name] for name in module.input_names())))
    if not math.isfinite(loss):
        raise ModelError(
            f"the loss became {loss}, and was not saved. Lower --learning-rate, or if the model "
            "computes in float16, start from one in float32."
        )
    return loss


@contextlib.contextmanager
def _noting_interruptions() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the step finish. A second one acts as usual."""
    interrupted = threading.Event()
    usual = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def handle_with(handlers: dict[signal.Signals, Any]) -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def note(*_: object) -> None:
        interrupted.set()
        handle_with(usual)

    handle_with(dict.fromkeys(usual, note))
    try:
        yield interrupted
    finally:
        handle_with(usual)


def _write_model(source: Source, out: Path) -> None:
    model = out / "model" / source.model_file
    onnxgrad.export_model(out / "artifacts", model, out / _CHECKPOINT)
    source.copy_all_but_weights(out / "model")
