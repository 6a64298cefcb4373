"""A Flower app: clients with skewed shares of a data set train one set of artifacts."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads this as it loads.
