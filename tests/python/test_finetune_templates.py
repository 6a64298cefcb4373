"""`finetune` under each chat template that TRL ships. The oracle is transformers' rendering."""

import datetime
import importlib.util
import json
import re
from pathlib import Path

import pytest
import tokenizers
import transformers

from onnxgrad.finetuning.conversations.records import RecordEncoder
from onnxgrad.finetuning.source import LengthLimit
from onnxgrad.finetuning.tokenizer import Tokenizer

# What these models declare as their stop tokens, taken together.
STOPS = """</s> <|im_end|> <|eot_id|> <|eom_id|> <end_of_turn> <turn|> <|tool_response> <|return|>
<|call|> <|END_OF_TURN_TOKEN|> <｜end▁of▁sentence｜> <end_of_utterance> <|endoftext|>""".split()
GLM_STOPS = ["</s>", "<|user|>", "<|observation|>"]
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Asks", "parameters": PARAMETERS},
    }
    for name in ("forecast", "population")
]


def user(text):
    return {"role": "user", "content": text}


def assistant(text, *calls, **fields):
    made = [
        {
            "id": f"call0000{i}",
            "type": "function",
            "function": {"name": n, "arguments": {"city": c}},
        }
        for i, (n, c) in enumerate(calls)
    ]
    return {"role": "assistant", "content": text, **fields} | (
        {"tool_calls": made} if calls else {}
    )


def result(text, number=0):
    name = TOOLS[number]["function"]["name"]
    return {"role": "tool", "content": text, "tool_call_id": f"call0000{number}", "name": name}


# Each word of a prompt starts with "Q" but for "yes", which a reply repeats.
ROME, OSLO = ("forecast", "Rome"), ("population", "Oslo")
SYSTEM = {"role": "system", "content": "Qrule"}
FIRST = [user("Qa"), assistant("Alpha")]
FIRST_THOUGHT = [user("Qa"), assistant("Alpha", reasoning="Hmm")]
RESULTS = [result("Qsunny"), result("Qmany", 1)]
CONVERSATIONS = {
    "single": [user("Qsay yes"), assistant("yes")],
    "turns": [*FIRST, user("Qb"), assistant("Beta"), user("Qc"), assistant("Gamma")],
    "system": [SYSTEM, user("Qsay yes"), assistant("yes"), user("Qb"), assistant("Beta")],
    "reasoning": [*FIRST_THOUGHT, user("Qb"), assistant("Beta", reasoning="Well")],
    "call": [user("Qa"), assistant("", ROME), result("Qsunny"), assistant("Beta")],
    "call beside text": [user("Qa"), assistant("Alpha", ROME), result("Qsunny"), assistant("Beta")],
    "two calls": [user("Qa"), assistant("", ROME, OSLO), *RESULTS, assistant("Beta")],
}
# The templates of widely used models must take all kinds of calls.
TAKE_CALLS = ["qwen2_5", "qwen3", "qwen3_6", "qwen3_coder", "glm4moe", "gemma4", "nemotron_3_nano"]


@pytest.fixture(scope="module")
def templates():
    folder = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
    return {path.stem: path.read_text() for path in folder.glob("*.jinja")}


def write_model(folder, name, template):
    """A tokenizer of bytes, with the stop tokens. Returns transformers' view of it."""
    stops = GLM_STOPS if name.startswith("glm") else STOPS
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([*stops, "<s>"])
    oracle = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    oracle.save_pretrained(folder)
    ids = [tokenizer.token_to_id(stop) for stop in stops]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ids}))
    return oracle, stops


def as_logged(message):
    """As OpenAI's files have it: null for what is absent, and the arguments as text."""
    logged = {"tool_calls": None} | json.loads(json.dumps(message))
    for call in logged["tool_calls"] or []:
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return logged | {"content": message["content"] or None}


def renderings(oracle, messages, tools, **options):
    """Transformers' text for each way in which its users hand over these messages."""
    texts = []
    for wants_parts in (False, True):
        for wants_text in (False, True):
            given = json.loads(json.dumps(messages))
            for message in given:
                if "reasoning" in message:
                    message["reasoning_content"] = message["thinking"] = message["reasoning"]
                if wants_parts:
                    message["content"] = [{"type": "text", "text": message["content"]}]
                for call in message.get("tool_calls", []) if wants_text else []:
                    call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            try:
                texts.append(oracle.apply_chat_template(given, tools, tokenize=False, **options))
            except Exception:  # A template can raise anything.
                continue
    return texts


def replies_in(examples, oracle):
    """The prompt and the learnt text of each run of labels."""
    for example in examples:
        marks = "".join("x" if label >= 0 else " " for label in example.labels)
        for run in re.finditer("x+", marks):
            start, end = run.span()
            assert (example.labels[start : end - 1] == example.tokens[start : end - 1]).all()
            yield oracle.decode(example.tokens[:start]), oracle.decode(example.labels[start:end])


def words_of(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    calls = [word for f in functions for word in (f["name"], f["arguments"]["city"])]
    return [word for word in (message["content"], message.get("reasoning"), *calls) if word]


def check_reply(prompt, reply, messages, tools, oracle, stops):
    *earlier, message = messages
    assert all(word in reply for word in words_of(message)), "a part is not learnt"
    assert not re.search(r"""Q[a-z]|None|\\"|\{'""", reply), (
        "a question or a Python value is learnt"
    )
    stop = re.search("|".join(map(re.escape, stops)), reply)
    assert stop and stop.end() == len(reply), "the reply does not end at its first stop token"
    written = reply[: stop.start()]
    answered = renderings(oracle, messages, tools)
    assert any(written in text for text in answered), "transformers writes another reply"
    asked = renderings(oracle, earlier, tools, add_generation_prompt=True)
    assert prompt in asked or any(text.startswith(prompt + written) for text in answered)
    questions = [m["content"] for m in earlier if m["role"] != "assistant"]
    assert all(question in prompt for question in questions), "a question is lost"


def test_each_line_is_learnt_rightly_or_refused_by_name(templates, tmp_path):
    wrong, refused = {}, {}
    for name, template in sorted(templates.items()):
        oracle, stops = write_model(tmp_path / name, name, template)
        limit, today = LengthLimit(10**5), datetime.date.today()
        encoder = RecordEncoder(Tokenizer(tmp_path / name), limit, today)
        for kind, messages in CONVERSATIONS.items():
            tools = TOOLS if "call" in kind else None
            record = {"messages": [*map(as_logged, messages)], "tools": json.dumps(tools)}
            try:
                examples = encoder.encode(record)
            except ValueError as error:
                refused[name, kind] = str(error)
                continue
            replies = sorted(
                replies_in(examples, oracle), key=lambda r: len(re.findall("Q[a-z]", r[0]))
            )
            places = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
            try:
                for (prompt, reply), place in zip(replies, places, strict=True):
                    check_reply(prompt, reply, messages[: place + 1], tools, oracle, stops)
            except (AssertionError, ValueError) as error:
                wrong[name, kind] = str(error).splitlines()[0], [(p[-60:], r) for p, r in replies]
    assert len(templates) == 220
    assert wrong == {}
    named = r"message \d|\"tools\"|template fails on it: \S"
    assert {key: why for key, why in refused.items() if not re.search(named, why)} == {}
    assert [key for key in refused if key[1] in ("single", "turns")] == []
    assert [key for key in refused if key[0] in TAKE_CALLS and "call" in key[1]] == []
