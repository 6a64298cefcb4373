"""Averages the clients' tensors, and measures each round on held-out examples."""

import json
import time

from flwr.app import ArrayRecord, ConfigRecord, Context, MetricRecord, RecordDict
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from federated.comparison import plot, train_alone
from federated.task import load_task
from onnxgrad.flower import CheckpointedStrategy, LocalTrainer

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    task, rounds, rate = load_task(config), int(config["rounds"]), float(config["lr"])
    task.generate(task.output / "artifacts")  # The checkpoint is refused if it is another model's.
    judge, record = LocalTrainer(task.artifacts()), task.output / "rounds.json"
    history = json.loads(record.read_text()) if record.exists() else {}
    latest: dict[str, float] = {}
    started = time.monotonic()

    def count_traffic(replies: list[RecordDict], _: str) -> MetricRecord:
        sizes = [reply.array_records["arrays"].count_bytes() for reply in replies]
        latest.update(clients=len(sizes), bytes_up=sum(sizes), seconds=time.monotonic() - started)
        return MetricRecord(dict(latest))

    def evaluate(_: int, arrays: ArrayRecord) -> MetricRecord:
        nonlocal started
        judge.load(arrays)
        metrics = judge.evaluate(task.batches(task.held_out), task.accuracy)
        history.setdefault(str(strategy.rounds_done), dict(metrics) | latest)
        record.write_text(json.dumps(history, indent=1))
        started = time.monotonic()
        return metrics

    averaging = FedAvg(fraction_evaluate=0, train_metrics_aggr_fn=count_traffic)
    strategy = CheckpointedStrategy(
        averaging, task.artifacts(), task.output / "trained.safetensors"
    )
    history = {key: row for key, row in history.items() if 0 < strategy.rounds_done >= int(key)}
    strategy.start(
        grid,
        strategy.arrays(),
        num_rounds=max(rounds - strategy.rounds_done, 0),
        train_config=ConfigRecord({"lr": rate}),
        evaluate_fn=evaluate,
    )

    central, alone = [], []
    if config["baselines"]:
        clients = len(list(grid.get_node_ids()))
        central = train_alone(task, task.training, rounds, rate)
        alone = [train_alone(task, task.share(i, clients), rounds, rate) for i in range(clients)]
    federated = {int(key): row["accuracy"] for key, row in history.items()}
    plot(federated, central, alone, task.output / "accuracy.png")
