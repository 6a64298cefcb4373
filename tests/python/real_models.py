"""Tiny instances of real architectures, exported by both of PyTorch's exporters."""

import warnings

import numpy as np
import onnx
import torch
import transformers
from torch import nn
from torch.nn import functional as F

VOCABULARY = 13


class LanguageModel(nn.Module):
    loss = "causal-lm"
    axes = {0: "batch", 1: "sequence"}

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits

    def batch(self, batch, sequence):
        ids = torch.randint(VOCABULARY, (batch, sequence))
        mask = torch.ones_like(ids)
        mask[0, -1] = 0
        return {"input_ids": ids, "attention_mask": mask}, ids.masked_fill(mask == 0, -100)

    def loss_of(self, logits, labels):
        return F.cross_entropy(logits[:, :-1].mT, labels[:, 1:])


class Classifier(nn.Module):
    loss = "cross-entropy"

    def loss_of(self, logits, labels):
        return F.cross_entropy(logits, labels)


class ConvNet(Classifier):
    axes = {0: "batch", 2: "height"}

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU())
        self.depthwise = nn.Conv2d(4, 4, 3, padding=1, groups=4)
        self.head = nn.Linear(4, 3)

    def forward(self, image):
        x = self.stem(image)
        return self.head(F.max_pool2d(x + F.hardswish(self.depthwise(x)), 2).mean((2, 3)))

    def batch(self, batch, length):
        return {"image": torch.randn(batch, 2, 2 * length + 1, 8)}, torch.randint(3, (batch,))


class Recurrent(Classifier):
    axes = {0: "batch"}

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)
        self.head = nn.Linear(8, 3)

    def forward(self, series):
        return self.head(self.lstm(series)[0].mean(1))

    def batch(self, batch, _):
        return {"series": torch.randn(batch, 5, 3)}, torch.randint(3, (batch,))


class Attention(Classifier):
    """PyTorch's attention with a row that the mask hides entirely."""

    axes = {0: "batch", 1: "sequence"}

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(4, 12)

    def forward(self, x):
        position = torch.arange(x.shape[1])
        mask = position[:, None] > position
        q, k, v = self.qkv(x)[:, None].chunk(3, -1)
        return F.scaled_dot_product_attention(q, k, v, mask).sum((1, 2))

    def batch(self, batch, sequence):
        return {"x": torch.randn(batch, sequence, 4)}, torch.randint(4, (batch,))


SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
    "use_cache": False,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}


def llama():
    config = transformers.LlamaConfig(**SIZES, intermediate_size=24, num_key_value_heads=2)
    return LanguageModel(transformers.LlamaForCausalLM(config)).eval()


def gpt2():
    return LanguageModel(transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES))).eval()


def bert():
    config = transformers.BertConfig(**SIZES, intermediate_size=24, attn_implementation="eager")
    return LanguageModel(transformers.BertForMaskedLM(config)).eval()


ARCHITECTURES = {
    "llama": llama,
    "gpt2": gpt2,
    "bert": bert,
    "convnet": lambda: ConvNet().train(),
    "lstm": lambda: Recurrent().eval(),
    "attention": lambda: Attention().eval(),
}


def _mask_with_infinity(path):
    """Some onnxscript versions mask with the lowest float, and then a hidden row is not zero."""
    model = onnx.load(path)
    for tensor in model.graph.initializer:
        if np.array_equal(onnx.numpy_helper.to_array(tensor), np.finfo(np.float32).min):
            tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(-np.inf), tensor.name))
    onnx.save(model, path)


class Export:
    """A module and its ONNX file.

    Exporters rename, transpose, split and merge weights. So every element of every parameter gets
    a value of its own, by which it is found again among the initializers.
    """

    def __init__(self, architecture, dynamo, path):
        torch.manual_seed(0)
        self.path = path
        self.module = module = ARCHITECTURES[architecture]()
        if dynamo:  # It would export a BatchNorm that has running statistics in inference mode.
            torch.func.replace_all_batch_norm_modules_(module)
        count = sum(p.numel() for p in module.parameters())
        values = torch.linspace(-0.51, 0.53, count)[torch.randperm(count)]
        for parameter, part in zip(
            module.parameters(), values.split([p.numel() for p in module.parameters()]), strict=True
        ):
            parameter.data.copy_(part.view_as(parameter))
        self.values = values.numpy()

        inputs, _ = module.batch(2, 5)
        axes = dict.fromkeys(inputs, module.axes)
        mode = torch.onnx.TrainingMode.PRESERVE
        options = (
            {"dynamic_shapes": axes, "verbose": False}
            if dynamo
            else {"dynamic_axes": axes, "opset_version": 17, "training": mode}
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            torch.onnx.export(
                module,
                tuple(inputs.values()),
                path,
                input_names=list(inputs),
                output_names=["logits"],
                dynamo=dynamo,
                **options,
            )
        if dynamo and architecture == "attention":
            _mask_with_infinity(path)
        self.batches = [self._batch(*size) for size in [(3, 4), (1, 7)]]

    def _batch(self, *size):
        """Feeds, with PyTorch's loss and its gradient for `self.values`."""
        inputs, labels = self.module.batch(*size)
        loss = self.module.loss_of(self.module(**inputs), labels)
        gradients = torch.autograd.grad(loss, list(self.module.parameters()))
        feeds = {name: tensor.numpy() for name, tensor in (inputs | {"labels": labels}).items()}
        return feeds, loss.item(), torch.cat([g.flatten() for g in gradients]).numpy()

    def positions(self, weight):
        """Where the elements of an initializer are in `self.values`; -1 for strangers."""
        order = self.values.argsort()
        found = order[np.searchsorted(self.values, weight.ravel(), sorter=order) % len(order)]
        return np.where(self.values[found] == weight.ravel(), found, -1)

    def gradient_from(self, results):
        """The gradient for `self.values`, from results that hold each <p> and <p>_grad."""
        total = np.zeros(len(self.values))
        for name in results:
            if f"{name}_grad" in results:
                np.add.at(total, self.positions(results[name]), results[f"{name}_grad"].ravel())
        return total
