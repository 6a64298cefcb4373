"""One run of `onnxgrad finetune`: generates, trains or resumes, and exports."""

import argparse
import contextlib
import hashlib
import json
import math
import re
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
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

    adapters = {
        "lora": flags.lora,
        "lora_rank": flags.lora_rank,
        "lora_alpha": flags.lora_alpha or 2 * flags.lora_rank,
        "seed": flags.seed,
    }
    settings = adapters | {
        "model": source.digest(),
        "examples": hashlib.sha256(json.dumps(examples, default=vars).encode()).hexdigest(),
        "batch_size": flags.batch_size,
    }
    saved = _saved_run(out, settings)
    untrained = _generate(source, adapters, flags)
    state = saved or CheckpointState.load_checkpoint(untrained)
    state.properties["settings"] = json.dumps(settings)
    _Training(state, flags).run(examples, held_out, steps)
    _write_model(source, out)
    print(f"wrote     {out / 'model'}, which stands in for {source.folder}")


def _check_output(source: Source, out: Path) -> None:
    inside, around = out.resolve(), source.folder.resolve()
    if inside.is_relative_to(around) or around.is_relative_to(inside / "model"):
        raise OptionError(f"{str(out)!r} overlaps the model's folder. Give -o a folder beside it.")
    if (out / "model").exists() and not (out / _CHECKPOINT).exists():
        raise OptionError(
            f"{str(out / 'model')!r} exists, and would be replaced. Give -o another folder."
        )


def _saved_run(out: Path, settings: dict[str, Any]) -> CheckpointState | None:
    if not (out / _CHECKPOINT).exists():
        return None
    saved = CheckpointState.load_checkpoint(out / _CHECKPOINT)
    earlier = _property(saved, "settings")
    if changed := [key.replace("_", " ") for key in settings if settings[key] != earlier.get(key)]:
        raise OptionError(
            f"{str(out)!r} holds a run that differs in: {', '.join(changed)}. Repeat its command "
            "to resume it, or give -o another folder."
        )
    return saved


def _generate(source: Source, adapters: dict[str, Any], flags: argparse.Namespace) -> Path:
    """Returns the path of the untrained checkpoint."""
    folder: Path = flags.output / "artifacts"
    with contextlib.suppress(DecodeError):  # Generation tells what is wrong with such a file.
        graph = onnx.load(source.model, load_external_data=False).graph
        # A quantized model that was tuned before has its adapters as nodes. Those go on training.
        if any(tensor.name.endswith(".lora_A") for tensor in graph.initializer):
            adapters = {"requires_grad": ["*.lora_A", "*.lora_B"]}
        if any(output.name == "logits" for output in graph.output):
            adapters = adapters | {"loss_input_names": ["logits"]}
        del graph
    try:
        report = generate_artifacts(
            source.model,
            artifact_directory=folder,
            target="standard",
            loss="causal-lm",
            no_cache=True,
            optimizer="adamw",
            adamw_mode="torch",
            clip_grad_norm=1.0,
            recompute=flags.recompute,
            **adapters,
        )
    except Error as error:
        if not re.search(r"--(?!lora|no-cache)[a-z]", str(error)):
            raise
        raise type(error)(
            f"{error}\nThose are options of generate-artifacts, which finetune lacks. Run that "
            "with --no-cache --loss causal-lm, and train with onnxgrad.api."
        ) from error
    print(f"adapters  {len(report.trainable) // 2}")
    return folder / "checkpoint.safetensors"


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
            print(f"resuming  after step {taken}")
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
