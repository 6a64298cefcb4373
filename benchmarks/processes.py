"""Starts the processes that are measured. Only one of them works at a time."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Result = dict[str, Any]
WAITING = "waiting for a turn"  # What a task prints then. A line on its input is that turn.


class Unmeasured(Exception):
    """A peer could not do its job. The report gives the reason in place of a figure."""


def current_python() -> str:
    return sys.executable


def training_python() -> str:
    """The interpreter that has onnxruntime-training, and with it onnxblock."""
    if not (interpreter := os.environ.get("ONNXGRAD_ORT_PYTHON")):
        raise Unmeasured("ONNXGRAD_ORT_PYTHON names no Python with onnxruntime-training")
    return os.path.abspath(interpreter) if os.sep in interpreter else interpreter


def _failure(status: int, output: str) -> Unmeasured:
    lines = output.strip().splitlines() or [""]
    print("\n".join(lines[-15:]), file=sys.stderr)
    return Unmeasured(f"killed by signal {-status}" if status < 0 else lines[-1][:400])


class Task:
    """A task of worker.py, running in an empty working directory. Paths must be absolute."""

    def __init__(self, python: str, task: str, cores: int, /, **arguments: object) -> None:
        search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in search_path if path),
            "OMP_NUM_THREADS": str(cores),
            "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would spin beside the runtime's.
        }
        worker = Path(__file__).resolve().with_name("worker.py")
        self._scratch = tempfile.TemporaryDirectory()
        self._result = Path(self._scratch.name, "result.json")
        self._errors = Path(self._scratch.name, "errors.txt")
        with self._errors.open("w") as errors:
            self._process = subprocess.Popen(
                [python, str(worker), task, json.dumps(arguments, default=str), str(self._result)],
                cwd=self._scratch.name,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )

    def wait(self) -> bool:
        """Until the task waits for its turn. False if it has ended instead."""
        waits = any(line.strip() == WAITING for line in self._process.stdout or ())
        if waits:  # Or its idle threads would spin on the cores that the rival needs.
            self._process.send_signal(signal.SIGSTOP)
        return waits

    def take_turn(self) -> bool:
        self._process.send_signal(signal.SIGCONT)
        print(file=self._process.stdin, flush=True)
        return self.wait()

    def result(self) -> Result:
        with self._scratch:
            self._process.send_signal(signal.SIGCONT)
            self._process.communicate()
            if self._process.returncode != 0:
                raise _failure(self._process.returncode, self._errors.read_text())
            result: Result = json.loads(self._result.read_text())
        return result


def time_command(command: Sequence[str | Path]) -> Result:
    """Wall time and peak memory. Linux never reports a peak below this launcher's own size."""
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        try:
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        except FileNotFoundError as error:
            raise Unmeasured(f"{command[0]} is not on PATH") from error
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            errors.seek(0)
            raise _failure(process.returncode, errors.read())
    return {"seconds": seconds, "peak_bytes": usage.ru_maxrss * 1024}
