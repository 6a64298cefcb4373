"""A default export trains for 30 steps as its module does, and the tuned model is that module."""

import copy
import warnings

import numpy as np
import onnx
import pytest
import torch
from generated_sets import generate, refusal, take_steps
from model_runs import assert_close, run
from support import normal
from torch import nn

import onnxgrad
from onnxgrad import onnxblock

STEPS, RATE = 30, 0.05
SGD = ["--loss", "mse", "--optimizer", "sgd"]
IDS = torch.tensor([[1, 2, 3, 0, 0], [4, 5, 1, 6, 0]])
FEATURES = torch.tensor(normal(2, 5, 4))
IMAGES = torch.tensor(3 * normal(4, 3, 2, 2) + 2)


class Gain(nn.Module):
    """The export folds the reshaping, and then finds the results of two such modules equal."""

    def __init__(self):
        super().__init__()
        self.gamma = nn.Parameter(torch.full((4,), 0.5))

    def forward(self, x):
        return x * self.gamma.view(1, 1, 4)


class Fresh(nn.Module):
    """Full of equal tensors. The head is tied, and `twice` and `norms[0]` are each called twice."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4)
        self.norms = nn.ModuleList([nn.LayerNorm(4), nn.LayerNorm(4)])
        self.groups = nn.ModuleList([nn.GroupNorm(2, 4), nn.GroupNorm(2, 4)])
        self.gains = nn.ModuleList([Gain(), Gain()])
        self.ups = nn.ModuleList([nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)])
        self.twice = nn.Linear(4, 4)
        self.conv = nn.Conv1d(4, 4, 1)
        self.pooled = nn.Linear(4, 4)
        self.head = nn.Linear(4, 7, bias=False)
        self.head.weight = self.embedding.weight
        for layer in (self.twice, self.conv, self.pooled):
            nn.init.zeros_(layer.bias)
        for layer in self.ups:
            nn.init.zeros_(layer.weight)

    def forward(self, x):
        x = self.embedding(x)
        for norm, group, gain, up in zip(
            self.norms, self.groups, self.gains, self.ups, strict=True
        ):
            x = x + up(self.twice(norm(x)).tanh())
            x = x + gain(group(x.transpose(1, 2)).transpose(1, 2))
        x = x + self.conv(x.transpose(1, 2)).transpose(1, 2) + self.pooled(x[:, 0])[:, None]
        return self.head(self.norms[0](x))


class Cloned(nn.Module):
    """Layers that start as copies of one, beside two that share their weight."""

    def __init__(self):
        super().__init__()
        layer = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4, bias=False))
        self.layers = nn.Sequential(layer, copy.deepcopy(layer))
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(self.layers(x)).tanh())


class Buffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6, 0.3]))
        self.register_buffer("std", torch.tensor([1.2, 0.9, 0.8, 1.1]))
        angles = torch.arange(20)[:, None] / 10 ** (torch.arange(4) / 4)
        self.register_buffer("positions", angles.sin()[None])
        self.register_buffer("state", torch.zeros(1, 2, 4))
        self.linear = nn.Linear(4, 4)
        self.gru = nn.GRU(4, 4, batch_first=True)

    def forward(self, x):
        x = self.linear((x - self.mean) / self.std).repeat(1, 4, 1) + self.positions
        return self.gru(x, self.state)[0] * self.std + self.mean


class Detached(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4, padding_idx=0)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.first(self.embedding(x))
        x = x + self.second(x.detach()) + x.detach() * x.tanh()
        x = x + (x.sign() - x).detach() * 0.1
        heads = [part[:, None] for part in (x, x.sin(), x.cos())]
        mixed = nn.functional.scaled_dot_product_attention(heads[0], heads[1].detach(), heads[2])
        return mixed[:, 0] + x.detach().exp().tanh()


def normalized():
    """No BatchNorm follows a layer directly, so the export folds none."""
    norms = [nn.BatchNorm2d(3, momentum=0.3), nn.BatchNorm2d(3, affine=False), nn.BatchNorm2d(3)]
    return nn.Sequential(norms[0], nn.Conv2d(3, 3, 1), nn.Tanh(), norms[1], nn.Tanh(), norms[2])


def export(module, x, path, exporter):
    flags = {"dynamo": exporter != "script", "verbose": False}
    if exporter == "dynamo unoptimized":
        flags["optimize"] = False
    if exporter == "script" and module.training:
        flags |= {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (x,), path, input_names=["x"], **flags)
    return path


def descend(module, x, target):
    """PyTorch's loss before each step."""
    optimizer = torch.optim.SGD([p for p in module.parameters() if p.requires_grad], RATE)
    losses = []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(module(x), torch.tensor(target))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def check_training(module, x, path, folder, *options, target="standard"):
    module = copy.deepcopy(module)
    wanted = normal(*copy.deepcopy(module)(x).shape, seed=1)
    artifacts = generate(path, folder, *SGD, *options, target=target)
    state, trainer, optimizer = artifacts.open()
    optimizer.set_learning_rate(RATE)
    losses = take_steps(trainer, optimizer, {"x": x.numpy(), "target": wanted}, STEPS)
    assert_close(losses, descend(module, x, wanted))
    onnxgrad.export_model(artifacts.folder, folder / "tuned.onnx", state)
    onnx.checker.check_model(folder / "tuned.onnx", full_check=True)
    # ONNX Runtime's kernel keeps the biased variance.
    if target == "standard" or not module.training:
        [tuned] = run(folder / "tuned.onnx", {"x": x.numpy()}).values()
        assert_close(tuned, module.eval()(x).detach().numpy())
    return artifacts


CASES = {
    "fresh": (lambda: Fresh().eval(), IDS, ["dynamo", "script"]),
    "cloned": (lambda: Cloned().eval(), FEATURES, ["dynamo", "script"]),
    "buffers": (lambda: Buffers().eval(), FEATURES, ["dynamo", "script"]),
    "detached": (lambda: Detached().eval(), IDS, ["dynamo", "dynamo unoptimized"]),
    "normalized": (normalized, IMAGES, ["dynamo", "dynamo unoptimized", "script"]),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A function from a case and an exporter to the module, its input and its file."""
    made = {}

    def get(case, exporter):
        if (case, exporter) not in made:
            torch.manual_seed(0)
            module, x = CASES[case][0](), CASES[case][1]
            path = tmp_path_factory.mktemp(case) / "model.onnx"
            made[case, exporter] = module, x, export(module, x, path, exporter)
        return made[case, exporter]

    return get


@pytest.mark.parametrize("target", ["standard", "ort"])
@pytest.mark.parametrize(
    ("case", "exporter"), [(case, name) for case in CASES for name in CASES[case][2]]
)
def test_training_follows_the_module(case, exporter, target, exported, tmp_path):
    check_training(*exported(case, exporter), tmp_path, target=target)


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
@pytest.mark.parametrize(
    "names",
    [["norms.0.weight"], ["norms.1.bias", "ups.1.weight", "conv.bias"], ["head.weight"]],
    ids=["kept", "restored", "tied"],
)
def test_a_name_trains_its_parameter_alone(names, exporter, exported, tmp_path):
    module, x, path = exported("fresh", exporter)
    module = copy.deepcopy(module).requires_grad_(False)
    for name in names:
        module.get_parameter(name).requires_grad_(True)
    check_training(module, x, path, tmp_path, "--requires-grad", *names)


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
def test_freezing_one_use_of_a_tied_weight_freezes_it(exporter, exported, tmp_path):
    module, x, path = exported("fresh", exporter)
    module = copy.deepcopy(module)
    module.embedding.requires_grad_(False)
    check_training(module, x, path, tmp_path, "--frozen", "embedding.*")


def stored_names(path):
    """As scripts for onnxblock list them."""
    tensors = onnx.load(path).graph.initializer
    return [t.name for t in tensors if t.data_type == onnx.TensorProto.FLOAT]


def test_the_stored_names_together_mean_all_parameters(exported, tmp_path):
    module, x, path = exported("fresh", "script")
    check_training(module, x, path, tmp_path, "--requires-grad", *stored_names(path), target="ort")


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
def test_a_training_block_returns_the_restored_parameters(
    exporter, exported, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)

    class Training(onnxblock.TrainingBlock):
        def build(self, output):
            return onnxblock.loss.MSELoss()(output)

    module, _, path = exported("fresh", exporter)
    model, block = onnx.load(path), Training()
    block.requires_grad("*")
    with onnxblock.base(model):
        block(model.graph.output[0].name)
    sums = [onnx.numpy_helper.to_array(tensor).sum() for tensor in block.parameters()[0]]
    assert_close(sorted(sums), sorted(p.sum().item() for p in module.parameters()))


def test_adapters_leave_the_graph_as_it_was(exported, tmp_path):
    *_, path = exported("fresh", "script")
    artifacts = generate(path, tmp_path, *SGD, "--lora", "pooled.weight")
    assert "repairs" not in artifacts.manifest


@pytest.mark.parametrize("exporter", ["dynamo", "script"])
def test_each_adapter_is_named_after_the_module_that_it_adapts(exporter, exported, tmp_path):
    *_, path = exported("fresh", exporter)
    artifacts = generate(path, tmp_path, *SGD, "--lora", "ups.*", "head", "embedding")
    modules = {adapter["module"]: adapter["kind"] for adapter in artifacts.manifest["adapters"]}
    assert modules == dict.fromkeys(["ups.0", "ups.1", "head"], "linear") | {
        "embedding": "embedding"
    }


class Destroyed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)
        self.scale = nn.Parameter(torch.tensor(1.0))
        self.log_gain = nn.Parameter(torch.randn(2))

    def forward(self, x):
        return (self.bn(self.conv(x)).tanh() * self.scale).sin() * self.log_gain.exp()


def test_what_the_export_destroyed_is_refused_until_it_is_frozen(tmp_path):
    path = export(Destroyed(), IMAGES, tmp_path / "model.onnx", "dynamo")
    message = refusal(path, tmp_path, *SGD)
    assert "in training mode" in message
    assert "--frozen 'bn.bias' 'bn.weight' 'scale'" in message
    assert "computed 'exp' (log_gain)" in message
    assert "log_gain" in refusal(path, tmp_path, *SGD, "--requires-grad", "log_gain")
    assert "'bn.weight'" in refusal(path, tmp_path, *SGD, "--requires-grad", "*.weight")
    artifacts = generate(path, tmp_path, *SGD, "--frozen", "bn.*", "scale", "log_gain")
    assert set(artifacts.checkpoint) == {"conv.weight", "conv.bias"}
    assert set(generate(path, tmp_path, *SGD, "--requires-grad", "exp").checkpoint) == {"exp"}


class Commitment(nn.Module):
    """The two distances differ only in what is detached, so the optimizer keeps one."""

    def __init__(self):
        super().__init__()
        self.encoder, self.codes = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

    def forward(self, x):
        z = self.encoder(x)
        return (z.detach() - self.codes) ** 2 + 0.25 * (z - self.codes.detach()) ** 2


def test_a_detach_that_the_optimizer_has_blurred_is_refused(tmp_path):
    module = Commitment().eval()
    path = export(module, FEATURES, tmp_path / "model.onnx", "dynamo")
    assert "optimize=False" in refusal(path, tmp_path, *SGD)
    check_training(module, FEATURES, export(module, FEATURES, path, "dynamo unoptimized"), tmp_path)


def test_equal_weights_that_may_be_tied_or_not_are_refused(tmp_path):
    module = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
    module[2].weight = module[0].weight
    path = export(module.eval(), FEATURES, tmp_path / "model.onnx", "script")
    [stored] = stored_names(path)
    assert f"--requires-grad '*' '{stored}'" in refusal(path, tmp_path, *SGD)
    check_training(module, FEATURES, path, tmp_path, "--requires-grad", "*", stored)


def test_a_large_tied_table_comes_back_transposed(tmp_path):
    """Larger than the part of it that the export holds at a time."""
    module = nn.Sequential(nn.Embedding(33000, 270), nn.Linear(270, 33000, bias=False)).eval()
    module[1].weight = module[0].weight
    artifacts = generate(export(module, IDS, tmp_path / "model.onnx", "script"), tmp_path, *SGD)
    state = artifacts.open()[0]
    table = state.parameters["0.weight"].data = normal(33000, 270)
    onnxgrad.export_model(artifacts.folder, tmp_path / "tuned.onnx", state)
    stored = onnx.load(tmp_path / "tuned.onnx").graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(stored[1]), table.T)
