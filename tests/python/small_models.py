"""Small models that several test files share, with their data."""

import torch
from support import build_model, normal, uniform

MLP_WEIGHTS = {"W2": normal(4, 2), "W1": normal(3, 4), "B1": normal(4)}
MLP_FEEDS = {"x": normal(5, 3), "target": normal(5, 2)}


def mlp(dtype="float32", opset=17):
    element = {"float32": "float", "float64": "double", "float16": "float16"}[dtype]
    return build_model(
        f"""mlp ({element}[batch, 3] x) => ({element}[batch, 2] y) {{
            a = Gemm(x, W1, B1)  hidden = Tanh(a)  y = MatMul(hidden, W2) }}""",
        {name: array.astype(dtype) for name, array in MLP_WEIGHTS.items()},
        opset=opset,
    )


def mlp_loss(**changed):
    """The mean squared error on MLP_FEEDS, with some weights or inputs replaced by tensors."""
    t = {k: torch.tensor(v).double() for k, v in (MLP_WEIGHTS | MLP_FEEDS).items()} | changed
    return (((t["x"] @ t["W1"] + t["B1"]).tanh() @ t["W2"] - t["target"]) ** 2).mean()


def mlp_gradient(name):
    tensor = torch.tensor((MLP_WEIGHTS | MLP_FEEDS)[name]).double().requires_grad_()
    return torch.autograd.grad(mlp_loss(**{name: tensor}), tensor)[0].numpy()


NORM_WEIGHTS = {"S": normal(2), "B": normal(2, seed=1), "mean": normal(2, seed=2)}
NORM_WEIGHTS["var"] = uniform(0.5, 2, 2)
NORM_FEEDS = {"x": normal(4, 2, 3), "target": normal(4, 2, 3, seed=1)}


def batch_norm(node="y, m, v = BatchNormalization<training_mode=1, momentum=0.8>", opset=15):
    graph = f"g (float[batch, 2, 3] x) => (float[batch, 2, 3] y) {{ {node}(x, S, B, mean, var) }}"
    return build_model(graph, NORM_WEIGHTS, opset=opset)


def batch_statistics():
    return {"mean": NORM_FEEDS["x"].mean((0, 2)), "var": NORM_FEEDS["x"].var((0, 2))}


def batch_norm_loss(S, B, mean, var):
    y = (NORM_FEEDS["x"].mT - mean) / (var + 1e-5) ** 0.5 * S + B
    return ((y.mT - NORM_FEEDS["target"]) ** 2).mean()
