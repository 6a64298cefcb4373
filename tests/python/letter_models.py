"""A language model of a few kilobytes with one token for each letter, and examples for it."""

import json
import string

import numpy as np
import onnx
import tokenizers

SPECIAL = ["<end>", "<s>", "<user>", "<assistant>", "<system>", "<tool>"]
LETTERS = [*SPECIAL, *string.printable]
ASKS = "{% if add_generation_prompt %}<assistant>{% endif %}"
TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}" + ASKS
_GRAPH = """<ir_version: 9, opset_import: ["": 18]>
letters (int64[batch, length] input_ids) => (float[batch, length, %d] logits) {
  embedded = Gather (table, input_ids)
  wide = MatMul (embedded, up)
  active = Tanh (wide)
  narrow = MatMul (active, down)
  head = Transpose (table)
  logits = MatMul (narrow, head)
}"""


def write_letter_model(folder, template=TEMPLATE, adds_start=False, **config):
    folder.mkdir(parents=True)
    model, rng = onnx.parser.parse_model(_GRAPH % len(LETTERS)), np.random.default_rng(0)
    for name, shape in {"table": (len(LETTERS), 16), "up": (16, 32), "down": (32, 16)}.items():
        values = rng.normal(size=shape).astype(np.float32) / 3
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(LETTERS)}, []))
    letters.add_special_tokens(SPECIAL)
    if adds_start:
        letters.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 1)]
        )
    letters.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "<end>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def chat(*turns):
    roles = ["user", "assistant"] * len(turns)
    return {"messages": [{"role": role, "content": text} for role, text in zip(roles, turns)]}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path
