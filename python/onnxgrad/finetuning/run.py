"""One run of `onnxgrad finetune`: reads the examples, generates or resumes, trains and exports."""

import argparse
import math
import re
import shutil
import textwrap
from pathlib import Path
from typing import Any

from onnxgrad.artifacts import generate_artifacts
from onnxgrad.errors import Error, OptionError
from onnxgrad.finetuning.batches import digest, flattened, split_off
from onnxgrad.finetuning.examples import read_examples
from onnxgrad.finetuning.records import RecordEncoder
from onnxgrad.finetuning.saved_run import CHECKPOINT, Plan, SavedRun, first_day, locked
from onnxgrad.finetuning.source import Source
from onnxgrad.finetuning.tokenizer import Tokenizer
from onnxgrad.finetuning.training import train
from onnxgrad.finetuning.tuned_folder import write_tuned_folder

_PASSES = 3


def finetune(flags: argparse.Namespace) -> None:
    source, out = Source.find(flags.source, flags.model_file), flags.output
    _check_output(source, out)
    day, limit = first_day(out), source.length_limit(flags.max_length)
    encoder = RecordEncoder(Tokenizer(source.folder), limit, day, flags.ignore_keys)
    lines = read_examples(flags.data, encoder)
    if flags.eval_data:
        examples, held_out = flattened(lines), flattened(read_examples(flags.eval_data, encoder))
    else:
        examples, held_out = split_off(lines, flags.hold_out, flags.seed)
    del encoder  # A large vocabulary takes hundreds of megabytes.
    print(f"model     {source.model}")
    print(f"examples  {len(examples)} to train on, {len(held_out) or 'none'} held out")

    steps = flags.steps or _PASSES * math.ceil(len(examples) / flags.batch_size)
    plan = Plan(steps, flags.learning_rate, digest(held_out), flags.recompute)
    settings = _adapter_options(flags) | {
        "model": source.digest(),
        "model_data": source.digest_of_other_data(),
        "examples": digest(examples),
        "batch_size": flags.batch_size,
    }
    artifacts = out / "artifacts"
    with locked(out):
        if (out / CHECKPOINT).exists():
            run = SavedRun(out, out / CHECKPOINT)
            run.check_resumes(settings, plan, flags.new_examples)
            _renew_artifacts(source, flags, run)
            print(f"resuming  after step {run.steps_taken}")
        else:
            print(f"adapters  {len(_generate(source, flags, artifacts)) // 2}")
            run = SavedRun(out, artifacts / "checkpoint.safetensors")
        run.adopt(settings, plan, day)
        options = {"batch_size": flags.batch_size, "seed": flags.seed, "device": flags.device}
        train(run, artifacts, plan, examples, held_out, **options)
        print(f"losses    {run.losses.latest()}; see {out / 'losses.png'}")
        private = [path for path in (flags.data, flags.eval_data) if path]
        left_out = write_tuned_folder(source, artifacts, out / CHECKPOINT, out / "model", private)
    if left_out:
        print(f"left out  {textwrap.shorten(', '.join(left_out), 200)}, which no server reads")
    print(f"wrote     {out / 'model'}, which stands in for {source.folder}")


def _check_output(source: Source, out: Path) -> None:
    inside, around = out.resolve(), source.folder.resolve()
    if inside.is_relative_to(around) or around.is_relative_to(inside / "model"):
        raise OptionError(f"{str(out)!r} overlaps the model's folder. Give -o a folder beside it.")
    if (out / "model").exists() and not (out / CHECKPOINT).exists():
        raise OptionError(
            f"{str(out / 'model')!r} exists, and would be replaced. Give -o another folder."
        )


def _adapter_options(flags: argparse.Namespace) -> dict[str, Any]:
    return {
        "lora": flags.lora,
        "lora_rank": flags.lora_rank,
        "lora_alpha": flags.lora_alpha or 2 * flags.lora_rank,
        "seed": flags.seed,
    }


def _renew_artifacts(source: Source, flags: argparse.Namespace, run: SavedRun) -> None:
    """A run keeps its artifacts, unless they are gone or the same settings may give others."""
    artifacts, draft = run.out / "artifacts", run.out / ".artifacts.draft"
    reads_list = any(pattern.startswith("@") for pattern in flags.lora)
    is_kept = (artifacts / "manifest.json").exists() and flags.recompute == run.recomputes
    if is_kept and not reads_list:
        return
    try:
        trained = {name for name, parameter in run.state.parameters if parameter.requires_grad}
        if _generate(source, flags, draft) != trained:
            raise run.differs_in(["the weights that --lora names"])
        for file in sorted(draft.iterdir(), key=lambda file: file.name == "manifest.json"):
            artifacts.mkdir(exist_ok=True)
            file.replace(artifacts / file.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _generate(source: Source, flags: argparse.Namespace, folder: Path) -> set[str]:
    """Returns the names of the tensors that train."""
    has_logits = any(output.name == "logits" for output in source.outline.output)
    try:
        report = generate_artifacts(
            source.model,
            artifact_directory=folder,
            target="standard",
            loss="causal-lm",
            loss_input_names=["logits"] if has_logits else None,
            no_cache=True,
            optimizer="adamw",
            adamw_mode="torch",
            clip_grad_norm=1.0,
            recompute=flags.recompute,
            **_adapter_options(flags),
        )
    except Error as error:
        if not re.search(r"--(?!lora|no-cache)[a-z]", str(error)):
            raise
        raise type(error)(
            f"{error}\nThose are options of generate-artifacts, which finetune lacks. Run that "
            "with --no-cache --loss causal-lm, and train with onnxgrad.api."
        ) from error
    return {entry.name for entry in report.trainable}
