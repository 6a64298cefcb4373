"""What each choice of optimizer must compute, in PyTorch."""

import functools

import torch

LEARNING_RATE = 0.05


class OnnxblockAdamW(torch.optim.Optimizer):
    """Adds eps before the bias correction, and decays after the update."""

    def __init__(self, parameters, lr, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0):
        super().__init__(parameters, {})
        self.settings = lr, *betas, eps, weight_decay
        self.steps = 0

    @torch.no_grad()
    def step(self):
        lr, a, b, eps, weight_decay = self.settings
        self.steps += 1
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            m = state["m"] = a * state.get("m", 0) + (1 - a) * p.grad
            v = state["v"] = b * state.get("v", 0) + (1 - b) * p.grad**2
            p -= lr * (1 - b**self.steps) ** 0.5 / (1 - a**self.steps) * m / (v.sqrt() + eps)
            p -= lr * weight_decay * p


class DecoupledSgd(torch.optim.SGD):
    """Decays the weights, and keeps that out of the momentum."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p *= 1 - LEARNING_RATE * 0.3
        super().step()


_TUNED_FLAGS = "--betas 0.8 0.9 --eps 0.01 --weight-decay 0.3"
_TUNED = {"betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.3}

# The CLI's options, and the optimizer that they stand for.
OPTIMIZERS = {
    "--optimizer adamw": OnnxblockAdamW,
    _TUNED_FLAGS: functools.partial(OnnxblockAdamW, **_TUNED),
    "--adamw-mode torch": torch.optim.AdamW,
    f"--adamw-mode torch {_TUNED_FLAGS}": functools.partial(torch.optim.AdamW, **_TUNED),
    "--eps 0.01 --clip-grad-norm 0.1": functools.partial(OnnxblockAdamW, eps=0.01),
    "--optimizer sgd": torch.optim.SGD,
    "--optimizer sgd --clip-grad-norm 0.1": torch.optim.SGD,
    "--optimizer sgd --clip-grad-norm 1000": torch.optim.SGD,
    "--optimizer sgd --momentum 0.8": functools.partial(torch.optim.SGD, momentum=0.8),
    "--optimizer sgd --momentum 0.8 --weight-decay 0.3": functools.partial(
        DecoupledSgd, momentum=0.8
    ),
    "--optimizer sgd --momentum 0.8 --weight-decay 0.3 --coupled-decay": functools.partial(
        torch.optim.SGD, momentum=0.8, weight_decay=0.3
    ),
    "--optimizer adafactor": torch.optim.Adafactor,
    "--optimizer adafactor --weight-decay 0.3": functools.partial(
        torch.optim.Adafactor, weight_decay=0.3
    ),
}
ORT_OPTIMIZERS = [key for key in OPTIMIZERS if "--momentum" not in key and "adafactor" not in key]


def train_in_torch(options, weights, loss_of, steps):
    """The weights after some steps. `loss_of` takes them as keyword arguments."""
    tensors = {
        k: torch.tensor(v, dtype=torch.float64, requires_grad=True) for k, v in weights.items()
    }
    optimizer = OPTIMIZERS[options](tensors.values(), lr=LEARNING_RATE)
    _, _, max_norm = options.partition("--clip-grad-norm")
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(**tensors).backward()
        if max_norm:
            torch.nn.utils.clip_grad_norm_(tensors.values(), float(max_norm))
        optimizer.step()
    return {name: tensor.detach().numpy() for name, tensor in tensors.items()}
