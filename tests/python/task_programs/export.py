"""Writes tiny random models into a folder, and exports them. It runs on Optimum's packages."""

import string
import sys
from pathlib import Path

import tokenizers
import torch
import transformers
from optimum.exporters.onnx import main_export

WHISPERS = ["<|startoftranscript|>", "<|en|>", "<|de|>", "<|transcribe|>", "<|notimestamps|>"]
SPECIAL = ["<pad>", "</s>", "<s>", "<unk>"]
MERGES = [("Ġ", letter) for letter in "abx"]  # Words of one token, with the space before them.
TOKENS = [*SPECIAL, "Ġ", *string.ascii_lowercase, *map("".join, MERGES)]
TOKENS += WHISPERS  # Transformers takes any token after these for a timestamp.
VOCABULARY = {token: i for i, token in enumerate(TOKENS)}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 48, "initializer_range": 0.2}
TEXT = {"vocab_size": len(VOCABULARY), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
BERT = transformers.BertConfig(**SIZES, **TEXT, max_position_embeddings=32)


def letters(template, kind=transformers.PreTrainedTokenizerFast):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(VOCABULARY, MERGES, unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL + WHISPERS)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=template, special_tokens=[("</s>", 1), ("<s>", 2)]
    )
    return kind(tokenizer_object=tokenizer, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")


def export(name, task, model, *preprocessors):
    source = Path(sys.argv[1], f"{name}-torch")
    for part in (model, *preprocessors):
        part.save_pretrained(source)
    main_export(str(source), source.with_name(name), task, do_validation=False)
    for preprocessor in preprocessors:
        preprocessor.save_pretrained(source.with_name(name))


torch.manual_seed(0)
export("bert", "feature-extraction", transformers.BertModel(BERT), letters("<s> $A </s>"))

vit = transformers.ViTModel(transformers.ViTConfig(**SIZES, image_size=16, patch_size=8))
export("vit", "feature-extraction", vit, transformers.ViTImageProcessor(size=16))

config = transformers.ResNetConfig(
    embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], id2label={0: "cat", 1: "dog"}
)
resnet = transformers.ResNetForImageClassification(config)
processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 32})
export("resnet", "image-classification", resnet, processor)

config = transformers.T5Config(
    d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, decoder_start_token_id=0, **TEXT
)
t5 = transformers.T5ForConditionalGeneration(config)
export("t5", "text2text-generation-with-past", t5, letters("$A </s>"))

sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 32}
config = transformers.WhisperConfig(
    **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
    **TEXT,
    d_model=32,
    num_mel_bins=80,
    init_std=0.2,
    max_target_positions=32,
    decoder_start_token_id=VOCABULARY["<|startoftranscript|>"],
    begin_suppress_tokens=None,
)
whisper = transformers.WhisperForConditionalGeneration(config)
whisper.generation_config.update(_from_model_config=False, max_length=32)
vars(whisper.generation_config).update(
    is_multilingual=True,
    lang_to_id={token: VOCABULARY[token] for token in ("<|en|>", "<|de|>")},
    task_to_id={"transcribe": VOCABULARY["<|transcribe|>"]},
    no_timestamps_token_id=VOCABULARY["<|notimestamps|>"],
)
extractor = transformers.WhisperFeatureExtractor()
export("whisper", "automatic-speech-recognition-with-past", whisper, letters("$A"), extractor)

config = transformers.GPT2Config(**TEXT, n_embd=32, n_layer=3, n_head=2, initializer_range=0.2)
export("gpt2", "text-generation-with-past", transformers.GPT2LMHeadModel(config), letters("$A"))
