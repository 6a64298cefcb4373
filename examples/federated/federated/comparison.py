"""Training without a federation, and the plot that sets it beside one."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from federated.task import Indices, Task
from onnxgrad.flower import LocalTrainer


def train_alone(task: Task, examples: Indices, passes: int, rate: float) -> list[float]:
    """The held-out accuracy at the start, and after each pass."""
    trainer, accuracies = LocalTrainer(task.artifacts()), []
    for number in range(passes + 1):
        if number:
            trainer.train(task.batches(examples, seed=number), rate)
        metrics = trainer.evaluate(task.batches(task.held_out), task.accuracy)
        accuracies.append(float(str(metrics["accuracy"])))
    return accuracies


def plot(
    federated: dict[int, float], central: list[float], alone: list[list[float]], path: Path
) -> None:
    figure = Figure(figsize=(7, 4.2), dpi=150, layout="constrained")
    axes = figure.subplots()
    if central:
        axes.plot(central, "k--", label=f"all data in one place: {central[-1]:.1%}")
    label = f"federated: {federated[max(federated)]:.1%}"
    axes.plot(list(federated), list(federated.values()), linewidth=2.5, label=label, zorder=3)
    lines = [axes.plot(curve, color="0.7", linewidth=0.8)[0] for curve in alone]
    if lines:
        ends = [curve[-1] for curve in alone]
        lines[0].set_label(f"each client alone: {min(ends):.1%} to {max(ends):.1%}")
    axes.set(xlabel="round, or pass over the data", ylabel="held-out accuracy")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=8)
    figure.savefig(path)
    print(f"Wrote {path}:", "; ".join(axes.get_legend_handles_labels()[1]))
