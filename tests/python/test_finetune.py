"""`onnxgrad finetune` on a tiny Llama as GenAI's builder writes it. The oracle is transformers."""

import csv
import json
import shutil
import signal
import string

import huggingface_hub
import numpy as np
import onnxruntime_genai as genai
import pytest
import tokenizers
import torch
import transformers
from decoder_exports import make_model, with_genai
from safetensors.numpy import load_file

from onnxgrad.__main__ import main
from onnxgrad.api import Optimizer
from onnxgrad.errors import InvalidFileError
from onnxgrad.finetuning.examples import read_examples
from onnxgrad.finetuning.tokenizer import Tokenizer

LETTERS = ["<end>", "<user>", "<assistant>", " ", *string.ascii_lowercase]
TEMPLATE = """{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}
{% if add_generation_prompt %}<assistant>{% endif %}"""
FACTS = {"sky": "blue", "grass": "green", "blood": "red", "night is": "black"}


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, turns)]}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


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

    def interrupted_step(optimizer):
        taken.append(step(optimizer))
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


def learnt(example):
    return [label for label in example.labels if label >= 0]


@pytest.mark.filterwarnings("ignore:.*without the chat template")
@pytest.mark.parametrize(
    ("record", "parts"),
    [
        ({"text": "abc"}, ["abc", "<end>"]),
        ({"prompt": "ab ", "completion": "cd"}, ["cd", "<end>"]),
        (chat("a", "b", "c", "b"), ["b", "<end>", "b", "<end>"]),
        (
            {
                "prompt": chat("a", "b", "c")["messages"],
                "completion": chat("", "d")["messages"][1:],
            },
            ["d", "<end>"],
        ),
    ],
)
def test_only_replies_are_learnt(record, parts, source, tmp_path):
    (example,) = read_examples(write_lines(tmp_path / "d", [record]), Tokenizer(source), 32)
    assert learnt(example) == ids_of(*parts)


def test_a_real_template_gives_the_tokens_of_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    huggingface_hub.snapshot_download(name, allow_patterns="*.json", local_dir=tmp_path)
    record = chat("Größe?", "  Zwölf 🙂\u2028", "Why?", "Because.")
    (tmp_path / "d").write_text(json.dumps(record, ensure_ascii=False), "utf-8")
    (example,) = read_examples(tmp_path / "d", Tokenizer(tmp_path), 99)
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert example.tokens == oracle.apply_chat_template(record["messages"])["input_ids"]
    assert (
        oracle.decode(learnt(example)).lstrip("\n")
        == "  Zwölf 🙂\u2028<|im_end|>Because.<|im_end|>"
    )


def test_a_template_that_rewrites_earlier_turns(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "thinking")
    thinking = TEMPLATE.replace(
        "{{ m.content }}", "{{ 'hm ' if loop.last and m.role == 'assistant' }}{{ m.content }}"
    )
    (folder / "chat_template.jinja").write_text(thinking)
    data = write_lines(tmp_path / "d", [chat("b", "b", "c", "d")])
    (example,) = read_examples(data, Tokenizer(folder), 32)
    assert learnt(example) == ids_of("b", "<end>", "hm d", "<end>")
    assert example.labels[:4] == [-100] * 4


def test_a_template_stays_in_its_sandbox(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "hostile")
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(InvalidFileError, match="unsafe"):
        read_examples(write_lines(tmp_path / "d", [chat("a", "b")]), Tokenizer(folder), 32)


def test_a_file_as_windows_saves_it(source, tmp_path):
    clean = write_lines(tmp_path / "clean", [chat(*fact) for fact in FACTS.items()])
    text = "\ufeff" + clean.read_text().replace("\n", " \r\n\r\n").rstrip()
    (tmp_path / "saved").write_bytes(text.encode())
    tokenizer = Tokenizer(source)
    assert read_examples(tmp_path / "saved", tokenizer, 32) == read_examples(clean, tokenizer, 32)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a",}', "no JSON at column"),
        (b'["a"]', "no JSON object"),
        (b'{"question": "a"}', "'question'"),
        (b'{"prompt": "a", "completion": 4}', "int"),
        (b'{"text": " "}', "empty"),
        (b'{"text": "\xe4"}', "UTF-8"),
        (b'{"text": "\\ud83d"}', "surrogate"),
        (b'{"messages": [{"role": "bot", "content": "a"}]}', "role"),
        (json.dumps(chat("a")).encode(), "assistant"),
        (json.dumps(chat("a" * 40, "b")).encode(), "--max-length"),
    ],
)
def test_a_bad_line_is_named(line, cause, source, tmp_path):
    (tmp_path / "d").write_bytes(b'{"text": "ab"}\n\n' + line)
    with pytest.raises(InvalidFileError, match=f"line 3: .*{cause}"):
        read_examples(tmp_path / "d", Tokenizer(source), 32)


def test_a_long_example_is_cut_with_a_warning(source, tmp_path):
    with pytest.warns(UserWarning, match="line 1, are cut after 4 tokens"):
        (example,) = read_examples(
            write_lines(tmp_path / "d", [{"text": "abcdef"}]), Tokenizer(source), 4
        )
    assert example.tokens == ids_of("abcd")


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
    assert finetune("--steps", 5, "--learning-rate", 0.003) == 2  # Another model into that folder.


def test_a_model_with_only_the_last_scores_is_refused(finetune, source, tmp_path, capsys):
    folder = with_genai("llama", tmp_path / "pruned", prune_lm_head="true").parent
    for name in ("tokenizer.json", "chat_template.jinja"):
        shutil.copy(source / name, folder)
    assert finetune(folder=folder) == 1
    assert "without prune_lm_head" in capsys.readouterr().err
