"""Each client trains for one pass over its share."""

from collections.abc import Iterator
from pathlib import Path

from flwr.app import ConfigRecord, Context

from federated.task import load_task
from onnxgrad.flower import Batch, client_app


def artifacts(context: Context) -> Path:
    return load_task(context.run_config).artifacts()


def batches(context: Context, config: ConfigRecord) -> Iterator[Batch]:
    task, node = load_task(context.run_config), context.node_config
    share = task.share(int(node["partition-id"]), int(node["num-partitions"]))
    return task.batches(share, seed=int(str(config["server-round"])))


app = client_app(artifacts, batches)
