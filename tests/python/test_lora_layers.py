"""--lora on convolutions and embeddings. The oracle is PEFT."""

import pytest
import torch
from generated_sets import generate, refusal
from peft_oracle import LORA_OPTIONS, check_against_peft
from support import normal
from torch import nn


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 12)
        self.line = nn.Conv1d(12, 10, 3, padding=2, dilation=2)
        self.plane = nn.Conv2d(5, 6, (2, 3), stride=(1, 2), padding=1)
        self.depthwise = nn.Conv2d(6, 6, 1, groups=6)
        self.inner = nn.Linear(6, 16)
        self.head = nn.Linear(16, 3)

    def forward(self, ids):
        x = self.line(self.table(ids).transpose(1, 2)).tanh().reshape(2, 5, 2, 7)
        return self.head(self.inner(self.depthwise(self.plane(x)).mean((2, 3))).tanh())


IDS, TARGET = torch.arange(14).reshape(2, 7) % 11, normal(2, 3)
OPTIONS = ["--loss", "mse", *LORA_OPTIONS]


def make_model():
    torch.manual_seed(0)
    return Layers().eval()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("layers") / "model.onnx"
    torch.onnx.export(make_model(), (IDS,), path, input_names=["ids"], dynamo=False)
    return path


@pytest.mark.parametrize(
    ("patterns", "targets"),
    [
        (["table", "line.weight", "pl*"], ["table", "line", "plane"]),
        (["all-linear"], ["inner"]),
        (["*"], ["inner", "head"]),
    ],
)
def test_against_peft(path, patterns, targets, tmp_path):
    def loss_of(model):
        return nn.functional.mse_loss(model(IDS), torch.tensor(TARGET))

    artifacts = generate(path, tmp_path, *OPTIONS, "--lora", *patterns)
    feeds = {"ids": IDS.numpy(), "target": TARGET}
    check_against_peft(artifacts, make_model(), targets, feeds, loss_of)


def test_a_convolution_with_groups_is_refused(path, tmp_path):
    assert "Conv without groups" in refusal(path, tmp_path, *OPTIONS, "--lora", "depthwise.weight")
