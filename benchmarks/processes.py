"""Starts the processes that are measured, one at a time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Result = dict[str, Any]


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


def run_task(python: str, task: str, cores: int, /, **arguments: object) -> Result:
    """Runs a task of worker.py in an empty working directory. Paths must be absolute."""
    search_path = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in search_path if path),
        "OMP_NUM_THREADS": str(cores),
        "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would spin beside the runtime's.
    }
    worker = Path(__file__).resolve().with_name("worker.py")
    with tempfile.TemporaryDirectory() as scratch:
        result_file = Path(scratch) / "result.json"
        process = subprocess.run(
            [python, str(worker), task, json.dumps(arguments, default=str), str(result_file)],
            cwd=scratch,
            env=environment,
            capture_output=True,
            text=True,
            check=False,
        )
        if process.returncode != 0:
            raise _failure(process.returncode, process.stderr)
        result: Result = json.loads(result_file.read_text())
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
