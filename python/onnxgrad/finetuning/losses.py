"""The losses of a run, as a table and as a plot."""

import csv
from dataclasses import dataclass, field
from pathlib import Path

from matplotlib.figure import Figure

from onnxgrad.finetuning.files import replacing


@dataclass
class Losses:
    """Each by the count of steps: of the batch in that step, and of the held-out set after it."""

    training: dict[int, float] = field(default_factory=dict)
    held_out: dict[int, float] = field(default_factory=dict)

    def latest(self) -> str:
        curves = {"training": self.training, "held out": self.held_out}
        return ", ".join(f"{name} {c[max(c)]:.3f}" for name, c in curves.items() if c)

    def write(self, folder: Path) -> None:
        with replacing(folder / "losses.csv") as draft, draft.open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["step", "training_loss", "held_out_loss"])
            for step in sorted(self.training | self.held_out):
                table.writerow([step, self.training.get(step), self.held_out.get(step)])
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.subplots()
        axes.plot(list(self.training), list(self.training.values()), label="training batch")
        if self.held_out:
            axes.plot(list(self.held_out), list(self.held_out.values()), "o-", label="held out")
        axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
        axes.locator_params("x", integer=True)
        axes.legend()
        with replacing(folder / "losses.png") as draft:
            figure.savefig(draft, format="png", dpi=120)
