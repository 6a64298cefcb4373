"""Runs this app as `flwr run` does, with the same options, but without usage reports.

    python examples/federated/run.py --federation-config num-supernodes=20

Flower's processes report before they load an app, so the app itself cannot turn that off.
"""

import os
import subprocess
import sys
from pathlib import Path

SETTINGS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    # The app takes the packages that are installed here.
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}

if __name__ == "__main__":
    command = ["flwr", "run", str(Path(__file__).parent), "--stream", *sys.argv[1:]]
    sys.exit(subprocess.call(command, env=SETTINGS | dict(os.environ)))
