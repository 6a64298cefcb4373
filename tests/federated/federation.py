"""Starts Flower's real processes from .venv-flower, on loopback only and without telemetry."""

import contextlib
import json
import os
import socket
import subprocess
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def kill(process):
    """With all that it started, and without a warning, as when its machine fails."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


class Federation(contextlib.ExitStack):
    """A SuperLink, in `home`. With `simulated`, it runs that many nodes on Ray."""

    def __init__(self, home, simulated=0):
        super().__init__()
        self._home, self._simulated, self._port = home, simulated, free_port()
        (home / ".flwr").mkdir(parents=True)
        (home / ".flwr/config.toml").write_text(
            '[superlink]\ndefault = "test"\n'
            f'[superlink.test]\naddress = "127.0.0.1:{self._port}"\ninsecure = true\n'
        )
        # Without this file Ray asks the clouds' metadata services where it runs, even when it
        # reports no usage.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self._environment = os.environ | {
            "HOME": str(home),
            "FLWR_HOME": str(home / ".flwr"),
            "PATH": f"{ROOT / '.venv-flower/bin'}:{os.environ['PATH']}",
            "FLWR_TELEMETRY_ENABLED": "0",
            "FLWR_DISABLE_UPDATE_CHECK": "1",
            "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Makes Ray use loopback, on Linux too.
        }
        mode = ["--simulation"] * bool(simulated)
        self.link = self._start("link", "flower-superlink", *self._listening(self._port), *mode)
        wait_for(self._is_up)

    def add_node(self, number):
        options = ["--superlink", f"127.0.0.1:{self._port}", *self._listening(free_port())]
        config = f"partition-id={number}"
        return self._start(f"node-{number}", "flower-supernode", *options, "--node-config", config)

    def start(self, app, **config):
        """`flwr run`, which ends when the run does."""
        pairs = [
            f"{key.replace('_', '-')}={json.dumps(v, default=str)}" for key, v in config.items()
        ]
        options = ["--stream", "--run-config", " ".join(pairs)]
        if self._simulated:
            options += ["--federation-config", f"num-supernodes={self._simulated}"]
        return self._start("run", "flwr", "run", app, *options)

    def run(self, app, **config):
        """Returns the run's log."""
        self.start(app, **config).wait(3600)
        return (self._home / "run.log").read_text()

    def _start(self, name, *command):
        with (self._home / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                command, env=self._environment, cwd=self._home, stdout=log, stderr=log
            )
        self.callback(lambda: print(f"{name}:\n{(self._home / f'{name}.log').read_text()}"))
        self.callback(kill, process)
        return process

    def _listening(self, port):
        return "--insecure", "--host", "127.0.0.1", "--port", str(port)

    def _is_up(self):
        assert self.link.poll() is None, (self._home / "link.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0
