"""The time from a model's folder to a tuned model, as whole commands, beside TRL and PyTorch."""

import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

from adapters import REPOSITORY, built
from bench import Bench
from processes import Result, time_command

PEER = Path(__file__).with_name("tuning_peer.py")
CONVERSATIONS, PICTURES, PICTURE_EPOCHS, BATCH_SIZE = 96, 48, 10, 8
TITLES = {
    "chat/standard": "Chat: `onnxgrad finetune`",
    "chat/trl": "Chat: TRL",
    "chat/trl-packing": "Chat: TRL with packing",
    "chat/floor": "Chat: the matrix products of the distinct tokens",
    "pictures/standard": "Pictures: `onnxgrad finetune`",
    "pictures/pytorch": "Pictures: PyTorch",
}
SYSTEM_PROMPT = (
    "You are the help desk of a team that maintains Python programs. A colleague names a function "
    "of the standard library, and you say what it does. Answer in one sentence, in the words that "
    "its documentation would use. Do not greet, do not apologize, and give no example unless you "
    "are asked for one. If you do not know the function, say so rather than guess, and name the "
    "module in which your colleague should look."
)


def _write_conversations(path: Path) -> None:
    import task_data

    lines = (
        {
            "prompt": [
                {"role": "system", "content": SYSTEM_PROMPT},
                {"role": "user", "content": f"What does {function.package}'s {function.name} do?"},
            ],
            "completion": [{"role": "assistant", "content": function.summary}],
        }
        for function in task_data.functions()[:CONVERSATIONS]
    )
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))


def _ours(source: Path, data: Path, *options: object) -> Result:
    out = data.with_name("out")
    shutil.rmtree(out, ignore_errors=True)
    flags = ["--data", data, "-o", out, "--hold-out", 0, "--batch-size", BATCH_SIZE, *options]
    return time_command([sys.executable, "-m", "onnxgrad", "finetune", source, *map(str, flags)])


def _peer(*arguments: object) -> list[str]:
    return [sys.executable, str(PEER), *map(str, (*arguments, BATCH_SIZE))]


def _floor(data: Path) -> Result:
    return {"seconds": float(subprocess.check_output(_peer("floor", REPOSITORY, data, 1)))}


def measure_tuning(bench: Bench) -> None:
    import task_data
    import tasks

    folder = bench.cache / "tuning"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    chat, images = folder / "chat.jsonl", tasks.CASES["image-classes"]
    _write_conversations(chat)
    pictures = task_data.write("image-classes", folder / "pictures", slice(PICTURES))
    record = partial(bench.record, "tuning")
    if bench.chosen("standard"):
        decoder, encoder = built(bench, "fp32").parent, tasks.exported(images, bench.cache)
        record("chat", "standard", partial(_ours, decoder, chat, "--epochs", 1))
        record("chat", "floor", partial(_floor, chat))
        options = ("--layers", 0, "--epochs", PICTURE_EPOCHS)
        record("pictures", "standard", partial(_ours, encoder, pictures, *options))
    if bench.chosen("pytorch"):
        for peer in "trl", "trl-packing":
            record("chat", peer, partial(time_command, _peer(peer, REPOSITORY, chat, 1)))
        command = _peer("pictures", images.model, pictures, PICTURE_EPOCHS)
        record("pictures", "pytorch", partial(time_command, command))
