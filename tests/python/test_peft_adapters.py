"""`onnxgrad finetune --adapter` with adapters that PEFT saved. The oracle is PEFT."""

import json
import shutil

import numpy as np
import peft
import pytest
import tokenizers
import torch
import transformers
from decoder_exports import CONFIGS, make_model, with_genai
from letter_models import write_lines
from model_runs import assert_close, run
from safetensors.numpy import load_file, save_file
from task_folders import exported

from onnxgrad import export_model
from onnxgrad.__main__ import main
from onnxgrad.finetuning.serving import Writer
from onnxgrad.finetuning.source import Source

LETTERS = ["<end>", *"abcdefghijklmnopqrstuvwxyz"]
TOKENS = [3, 1, 2, 2, 1, 7, 5]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folders = {}

    def source(architecture):
        if architecture not in folders:
            folder = with_genai(architecture, tmp_path_factory.mktemp(architecture)).parent
            ids = {letter: index for index, letter in enumerate(LETTERS)}
            letters = tokenizers.Tokenizer(tokenizers.models.BPE(ids, []))
            letters.add_special_tokens(LETTERS[:1])
            letters.save(str(folder / "tokenizer.json"))
            (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>"}))
            folders[architecture] = folder
        return folders[architecture]

    return source


def save_adapter(model, folder, dtype=torch.float32, **entries):
    """Returns the model with the adapter, whose matrices are all random."""
    config = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | entries
    model = peft.get_peft_model(model, peft.LoraConfig(**config)).eval()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = (torch.randn_like(parameter) / 10).to(dtype)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.float()


def finetune(source, tmp_path, *options):
    words = [source, "--adapter", tmp_path / "adapter", "-o", tmp_path / "out", *options]
    return main(["finetune", *map(str, words)])


def check_same_scores(folder, model):
    scores = Writer(Source.find(str(folder), None)).scores(TOKENS)
    assert_close(scores, model(torch.tensor([TOKENS])).logits[0].detach().numpy(), 1e-4)


@pytest.mark.parametrize(
    ("architecture", "entries"),
    [
        ("llama", {"dtype": torch.bfloat16, "use_rslora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"layers_to_transform": [1]}),
        ("llama", {"target_modules": r".*\.0\.mlp\..*_proj"}),
        ("phi3", {"target_modules": "all-linear"}),
        ("lfm2", {"target_modules": "all-linear"}),
    ],
    ids=str,
)
def test_an_adapter_goes_into_the_model_as_it_is(sources, architecture, entries, tmp_path):
    model = save_adapter(make_model(architecture), tmp_path / "adapter", **entries)
    assert finetune(sources(architecture), tmp_path) == 0
    check_same_scores(tmp_path / "out" / "model", model)


def test_an_encoder_and_its_decoder_take_one_adapter_and_give_it_back(tmp_path):
    source, adapter, out = exported("t5"), tmp_path / "adapter", tmp_path / "out"
    original = transformers.T5ForConditionalGeneration.from_pretrained(f"{source}-torch")
    model = save_adapter(original, adapter, target_modules=["q", "v"])
    assert finetune(source, tmp_path) == 0
    ids = np.array([TOKENS])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "encoder_attention_mask": ids * 0 + 1}
    states = run(out / "model" / "encoder_model.onnx", feeds)["last_hidden_state"]
    scores = run(out / "model" / "decoder_model.onnx", feeds | {"encoder_hidden_states": states})
    expected = model(input_ids=torch.tensor(ids), decoder_input_ids=torch.tensor(ids)).logits
    assert_close(scores["logits"], expected.detach().numpy(), 1e-4)

    shutil.rmtree(out)
    data = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "a", "completion": "b"}])
    assert finetune(source, tmp_path, "--data", data, "--steps", 1, "--learning-rate", 1e-9) == 0
    back = tmp_path / "back"
    export_model(out / "artifacts", back, out / "trained.safetensors", format="peft")
    given, returned = (load_file(f / "adapter_model.safetensors") for f in (adapter, back))
    assert given.keys() == returned.keys()
    for name, matrix in given.items():
        assert_close(returned[name], matrix, name=name)


def test_a_run_goes_on_from_an_adapter(sources, tmp_path, capsys):
    source, out = sources("llama"), tmp_path / "out"
    model = save_adapter(make_model("llama"), tmp_path / "adapter")
    data = write_lines(tmp_path / "text.jsonl", [{"text": "cabbage"}])
    assert finetune(source, tmp_path, "--data", data, "--steps", 2, "--learning-rate", 0.01) == 0
    ids = torch.tensor([[*TOKENS, 0]])
    first_loss = np.genfromtxt(out / "losses.csv", delimiter=",", skip_header=1, ndmin=2)[0, 1]
    assert first_loss == pytest.approx(model(ids, labels=ids).loss.item(), rel=1e-4)

    assert finetune(source, tmp_path, "--data", data, "--steps", 3, "--learning-rate", 0.01) == 0
    back = [
        "--checkpoint",
        out / "trained.safetensors",
        "--format",
        "peft",
        "-o",
        tmp_path / "back",
    ]
    assert main(["export", str(out / "artifacts"), *map(str, back)]) == 0
    tuned = peft.PeftModel.from_pretrained(make_model("llama"), tmp_path / "back")
    assert tuned(ids, labels=ids).loss < first_loss
    check_same_scores(out / "model", tuned)

    assert finetune(source, tmp_path) == 2
    assert "holds a run" in capsys.readouterr().err
    save_adapter(make_model("llama"), tmp_path / "adapter", dtype=torch.float16)
    assert finetune(source, tmp_path, "--data", data, "--steps", 4) == 2
    assert "differs in: adapter" in capsys.readouterr().err


def test_the_adapter_is_the_reference_of_preferences(sources, tmp_path):
    save_adapter(make_model("llama"), tmp_path / "adapter")
    data = write_lines(tmp_path / "pairs.jsonl", [{"prompt": "a", "chosen": "bc", "rejected": "d"}])
    assert finetune(sources("llama"), tmp_path, "--data", data, "--steps", 1) == 0
    losses = np.genfromtxt(tmp_path / "out" / "losses.csv", delimiter=",", skip_header=1, ndmin=2)
    assert losses[0, 1] == pytest.approx(np.log(2), rel=1e-4)


@pytest.mark.parametrize(
    ("sizes", "entries", "message"),
    [
        ({}, {"use_dora": True}, "'use_dora' = True"),
        ({}, {"rank_pattern": {"q_proj": 2}}, "'rank_pattern'"),
        ({}, {"alpha_pattern": {"q_proj": 2}}, "'alpha_pattern'"),
        ({}, {"modules_to_save": ["norm"]}, "'modules_to_save'"),
        ({}, {"bias": "all"}, "'bias' = 'all'"),
        ({}, {"init_lora_weights": "pissa"}, "'init_lora_weights' = 'pissa'"),
        ({"num_hidden_layers": 1}, {}, "targets 'model.layers.1.self_attn.q_proj' and 1 more"),
        ({"num_hidden_layers": 3}, {}, "adapts 'model.layers.2.self_attn.q_proj' and 1 more"),
        ({"num_key_value_heads": 4}, {}, "the model needs (64, 4) and (4, 32)"),
    ],
)
def test_what_cannot_be_reproduced_is_refused(sources, sizes, entries, message, tmp_path, capsys):
    config = transformers.LlamaConfig(**CONFIGS["llama"].to_dict() | sizes)
    save_adapter(transformers.LlamaForCausalLM(config), tmp_path / "adapter", **entries)
    assert finetune(sources("llama"), tmp_path) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out" / "model").exists()


def test_bad_folders_and_options(sources, tmp_path, capsys):
    def refusal(*options):
        assert finetune(sources("llama"), tmp_path, *options) != 0
        return capsys.readouterr().err

    data = write_lines(tmp_path / "text.jsonl", [{"text": "cabbage"}])
    adapter = tmp_path / "adapter"
    save_adapter(make_model("phi3"), adapter, target_modules=["qkv_proj"])
    for options in ([], ["--data", data]):
        assert "the model lacks: 'model.layers.*.self_attn.qkv_proj'" in refusal(*options)
    assert "--steps needs --data" in refusal("--steps", 1)
    assert "--adapter settles --lora-rank" in refusal("--data", data, "--lora-rank", 8)
    file = adapter / "adapter_model.safetensors"
    save_file(load_file(file) | {"score.weight": np.ones(2, np.float32)}, file)
    assert "holds 'score.weight'" in refusal()
    shutil.rmtree(adapter)
    assert "adapter_config.json" in refusal()
