"""`onnxgrad finetune` on a tiny Llama as GenAI's builder writes it. The oracle is transformers."""

import csv
import json
import shutil
import signal
import string

import numpy as np
import onnxruntime_genai as genai
import pytest
import tokenizers
import torch
from decoder_exports import make_model, with_genai
from letter_models import chat, write_lines
from safetensors.numpy import load_file

from onnxgrad.__main__ import main
from onnxgrad.api import Optimizer

LETTERS = ["<end>", "<user>", "<assistant>", " ", *string.ascii_lowercase]
TEMPLATE = """{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
FACTS = {"sky": "blue", "grass": "green", "blood": "red", "night is": "black"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = with_genai("llama", tmp_path_factory.mktemp("llama")).parent
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(LETTERS)}, []))
    letters.add_special_tokens(LETTERS[:3])
    letters.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture
def finetune(source, tmp_path):
    data = write_lines(tmp_path / "facts.jsonl", [chat(*fact) for fact in FACTS.items()])

    def run(*options, out="out", folder=source):
        words = ["finetune", folder, "--data", data, "-o", tmp_path / out, *options]
        return main([*map(str, words)])

    return run


def ids_of(*parts):
    return [LETTERS.index(c) for part in parts for c in ([part] if part in LETTERS else part)]


def question(text):
    return ids_of("<user>", text, "<end>", "<assistant>")


def losses_in(folder):
    with (folder / "losses.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_tuned_folder_answers_as_taught(finetune, source, tmp_path):
    assert finetune("--steps", 80, "--learning-rate", 0.01) == 0
    tuned = tmp_path / "out" / "model"
    assert sorted(p.name for p in tuned.iterdir()) == sorted(p.name for p in source.iterdir())
    model = genai.Model(str(tuned))
    for asked, answer in FACTS.items():
        generator = genai.Generator(model, genai.GeneratorParams(model))
        generator.append_tokens(np.array(question(asked), np.int32))
        while not generator.is_done():
            generator.generate_next_token()
        text = "".join(LETTERS[i] for i in generator.get_sequence(0)[len(question(asked)) :])
        assert text.removesuffix("<end>") == answer
    assert (tmp_path / "out" / "losses.png").read_bytes().startswith(b"\x89PNG")


def test_the_losses_are_those_of_the_replies(finetune, tmp_path):
    assert finetune("--steps", 1, "--eval-data", tmp_path / "facts.jsonl") == 0
    assert (
        finetune("--steps", 1, "--eval-data", tmp_path / "facts.jsonl", "--batch-size", 3, out="b")
        == 0
    )
    model, terms = make_model("llama"), []
    for asked, answer in FACTS.items():
        prompt, reply = question(asked), ids_of(answer, "<end>")
        scores = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        terms += torch.nn.functional.cross_entropy(
            scores, torch.tensor(reply), reduction="none"
        ).tolist()
    expected = pytest.approx(np.mean(terms), rel=1e-4)
    assert float(losses_in(tmp_path / "out")[1]["training_loss"]) == expected
    assert float(losses_in(tmp_path / "b")[0]["held_out_loss"]) == expected


def test_ctrl_c_saves_and_the_same_command_resumes(finetune, tmp_path, monkeypatch, capsys):
    options = ["--steps", 7, "--batch-size", 2, "--hold-out", 0.25]
    assert finetune(*options, out="whole") == 0
    step, taken = Optimizer.step, []

    def interrupted_step(*arguments):
        taken.append(step(*arguments))
        if len(taken) == 3:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Optimizer, "step", interrupted_step)
    assert finetune(*options) == 1
    assert "after step 3 of 7" in capsys.readouterr().err
    assert finetune(*options, "--lora-rank", 4) == 2
    assert "lora rank" in capsys.readouterr().err
    assert finetune(*options) == 0
    assert len(taken) == 7
    assert losses_in(tmp_path / "out") == losses_in(tmp_path / "whole")
    resumed, whole = (load_file(tmp_path / out / "trained.safetensors") for out in ("out", "whole"))
    np.testing.assert_equal(resumed, whole)


def test_the_last_layer_trains_and_try_shows_the_result(finetune, tmp_path, capsys):
    assert finetune("--steps", 100, "--learning-rate", 0.01, "--layers", 1) == 0
    manifest = json.loads((tmp_path / "out/artifacts/manifest.json").read_text())
    modules = [adapter["module"] for adapter in manifest["adapters"]]
    assert len(modules) == 7 and all(name.startswith("model.layers.1.") for name in modules)
    capsys.readouterr()
    assert main(["try", str(tmp_path / "out/model"), *FACTS]) == 0
    assert capsys.readouterr().out.replace(" ", "").split() == list(FACTS.values())


def test_no_untuned_weights_come_along(finetune, source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "download")
    (folder / "model_q4.onnx").write_text("another variant")
    (folder / "model.safetensors").write_text("PyTorch's weights")
    assert finetune("--steps", 1, folder=folder) == 0
    assert len(list((tmp_path / "out" / "model").iterdir())) == len(list(source.iterdir()))


def test_other_files_are_never_replaced(finetune, source, tmp_path):
    (tmp_path / "out" / "model").mkdir(parents=True)
    assert finetune() == 2
    assert finetune(out=source / "tuned") == 2
    assert not (tmp_path / "out" / "artifacts").exists()


@pytest.mark.parametrize(
    ("architecture", "precision"), [("gemma2", "fp32"), ("llama", "fp16"), ("llama", "int4")]
)
def test_a_tuned_model_is_tuned_again(architecture, precision, finetune, source, tmp_path):
    folder = with_genai(architecture, tmp_path / "repository", precision).parent
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(source / name, folder)
    assert finetune("--steps", 5, "--learning-rate", 0.003, folder=folder.parent) == 0
    assert finetune("--steps", 1, folder=tmp_path / "out" / "model", out="again") == 0
    first, later = (losses_in(tmp_path / out)[0]["training_loss"] for out in ("out", "again"))
    assert float(later) < float(first) - 0.1
    before, after = (load_file(tmp_path / out / "trained.safetensors") for out in ("out", "again"))
    assert not any(name.count(".lora_") > 1 for name in after)
    assert after.keys() >= {name for name in before if "qkv_proj" not in name}
    assert finetune("--steps", 5, "--learning-rate", 0.003) == 2  # Another model into that folder.


def test_a_model_with_only_the_last_scores_is_refused(finetune, source, tmp_path, capsys):
    folder = with_genai("llama", tmp_path / "pruned", prune_lm_head="true").parent
    for name in ("tokenizer.json", "chat_template.jinja"):
        shutil.copy(source / name, folder)
    assert finetune(folder=folder) == 1
    assert "without prune_lm_head" in capsys.readouterr().err
