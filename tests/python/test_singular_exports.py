"""Where PyTorch's gradient is finite at a singular point, that of its export is the same."""

import pytest
import torch
from generated_sets import generate
from model_runs import assert_close
from torch.nn import functional as F

# Row 0 is zero, row 1 is constant, and rows 2 and 3 are equal.
POINTS = torch.tensor([[0.0, 0, 0], [2, 2, 2], [1, -2, 0], [1, -2, 0]])
SHARES = torch.tensor([[0.0, 1, 0], [0.5, 0.5, 0], [0, 0, 1], [0.2, 0.3, 0.5]])
FUNCTIONS = {
    "std": lambda w, _: w.std(1),
    "cdist": lambda w, _: torch.cdist(w, w, compute_mode="use_mm_for_euclid_dist"),
    "norm": lambda w, _: w.norm(dim=1),
    "norm 3": lambda w, _: torch.linalg.vector_norm(w, 3, dim=1),
    "cosine_similarity": lambda w, _: F.cosine_similarity(w[1:], 0 * w[:-1]),
    "kl_div": lambda w, t: F.kl_div(w.log_softmax(1), t, reduction="none"),
    "xlogy": lambda w, t: torch.xlogy(w * t, t),
    "behind relu": lambda w, _: w.relu().sqrt(),
    "behind clamp": lambda w, _: (w - 0.5).clamp(0, 1).sqrt(),
}


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(POINTS.clone())

    def forward(self, shares):
        return (self.function(self.weight + 0 * shares, shares) + 1).square().sum()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "dynamo"),
    # TorchScript cannot export xlogy.
    [(name, dynamo) for name in FUNCTIONS for dynamo in (True, False) if dynamo or name != "xlogy"],
)
def test_gradient_follows_pytorch(name, dynamo, tmp_path):
    model = Model(FUNCTIONS[name]).eval()
    torch.onnx.export(model, (SHARES,), tmp_path / "m.onnx", input_names=["t"], dynamo=dynamo)
    results = generate(tmp_path / "m.onnx", tmp_path).run({"t": SHARES.numpy()})
    (expected,) = torch.autograd.grad(model(SHARES), model.weight)
    assert_close(results["weight_grad"], expected.numpy())
