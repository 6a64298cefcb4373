"""Soft labels, Huber, CTC and the contrastive loss against PyTorch, at their edges too."""

import numpy as np
import onnx
import pytest
import torch
from generated_sets import generate, take_steps
from model_runs import assert_close
from public_models import MODELS
from support import build_model, normal
from torch.nn import functional

from onnxgrad import errors


def compare(folder, flags, scores, targets, peer, target="standard"):
    dims = ", ".join(["n", "t"][: scores.ndim - 1] + [str(scores.shape[-1])])
    graph = f"g (float[{dims}] x) => (float[{dims}] y) {{ y = Add(x, S) }}"
    model = build_model(graph, {"S": scores})
    state, module, _ = generate(model, folder, "--loss", *flags.split(), target=target).open()
    tensor = torch.tensor(scores, dtype=torch.float64, requires_grad=True)
    expected = peer(tensor, *map(torch.tensor, targets))
    expected.backward()
    assert_close(module(np.zeros_like(scores), *targets), expected.detach())
    assert_close(state.parameters["S"].grad, tensor.grad)
    return module


@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_soft_labels(smoothing, reduction, tmp_path):
    labels = np.array([[0, 1, 0], [0.2, 0.3, 0.5], [0, 0, 0], [1, 1, 0]], "f")
    compare(
        tmp_path,
        f"soft-cross-entropy --label-smoothing {smoothing} --reduction {reduction}",
        30 * normal(4, 3),
        [labels],
        lambda s, t: functional.cross_entropy(
            s, t.double(), reduction=reduction, label_smoothing=smoothing
        ),
    )


def test_huber_at_its_corners(tmp_path):
    scores = np.array([[0, 0.5, -0.5], [0.25, -3, 9]], "f")
    compare(
        tmp_path,
        "huber --delta 0.5",
        scores,
        [0 * scores],
        lambda s, t: functional.huber_loss(s, t.double(), delta=0.5),
    )


def ctc_peer(blank=0, reduction="mean"):
    def loss(scores, labels):
        frames = torch.full((len(scores),), scores.shape[1])
        logs = scores.log_softmax(-1).transpose(0, 1)
        return functional.ctc_loss(
            logs, labels[labels >= 0], frames, (labels >= 0).sum(1), blank, reduction
        )

    return loss


@pytest.mark.parametrize("target", ["standard", "ort"])
@pytest.mark.parametrize(
    ("labels", "blank", "reduction"),
    [
        ([[1, 1, 1], [2, 3, 2], [-100, -100, -100]], 0, "mean"),
        ([[0, 0, -100], [-100, 1, 2], [2, -100, -100]], 3, "sum"),
        ([[], [], []], 0, "mean"),
    ],
    ids=["repeated and empty", "last class is blank", "no column"],
)
def test_ctc(labels, blank, reduction, target, tmp_path):
    flags = f"ctc --blank {blank} --reduction {reduction}"
    compare(
        tmp_path,
        flags,
        3 * normal(3, 5, 4),
        [np.array(labels, np.int64)],
        ctc_peer(blank, reduction),
        target,
    )


def test_ctc_gives_no_finite_loss_for_an_impossible_text(tmp_path):
    scores = normal(1, 2, 4)
    module = compare(tmp_path, "ctc", scores, [np.array([[1, 2]])], ctc_peer())
    assert module(scores, np.array([[1, 1]])) == np.inf
    with pytest.raises(errors.Error, match="each_label_must_be_a_class_but_the_blank"):
        module(scores, np.array([[1, 0]]))


@pytest.mark.parametrize("rows", [2, 6])
def test_contrastive(rows, tmp_path):
    def peer(vectors):
        unit = functional.normalize(vectors)
        scores = (unit @ unit.T / 0.2).masked_fill(torch.eye(rows, dtype=bool), -torch.inf)
        return functional.cross_entropy(scores, torch.arange(rows) ^ 1)

    compare(tmp_path, "contrastive --temperature 0.2", normal(rows, 5), [], peer)


def test_a_downloaded_recognizer_learns_to_read_mirrored_text(tmp_path):
    from PIL import Image, ImageDraw

    path, texts = MODELS["ocr_recognizer"].fetch(), ["1001", "752"]
    metadata = {entry.key: entry.value for entry in onnx.load(path).metadata_props}
    alphabet = ["", *metadata["character"].splitlines(), " "]
    images = []
    for text in texts:
        image = Image.new("RGB", (128, 48), "white")
        ImageDraw.Draw(image).text((8, 2), text, "black", font_size=38)
        images.append(np.asarray(image, "f").transpose(2, 0, 1)[:, ::-1] / 127.5 - 1)
    labels = np.array(
        [[alphabet.index(c) for c in text] + [-100] * (4 - len(text)) for text in texts]
    )
    _, module, optimizer = generate(path, tmp_path, "--loss", "ctc").open()

    def read():
        rows = module.predict(np.stack(images)).argmax(-1)
        return ["".join(alphabet[i] for i in row[np.diff(row, prepend=0) != 0]) for row in rows]

    assert read() != texts
    optimizer.set_learning_rate(1e-4)
    losses = take_steps(module, optimizer, {"x": np.stack(images), "labels": labels}, 20)
    assert losses[-1] < 0.1 * losses[0]
    assert read() == texts
