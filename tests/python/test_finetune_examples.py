"""Which tokens `finetune` learns from a line, and which lines it refuses."""

import json
from unittest import mock

import huggingface_hub
import pytest
import transformers
from letter_models import ASKS, LETTERS, TEMPLATE, chat, write_letter_model, write_lines

from onnxgrad.errors import InvalidFileError, LimitError
from onnxgrad.finetuning import tables as limits
from onnxgrad.finetuning.conversations.chat_template import ChatTemplate
from onnxgrad.finetuning.data import Data
from onnxgrad.finetuning.holding_out import split_off
from onnxgrad.finetuning.settings import Settings
from onnxgrad.finetuning.source import LengthLimit, Source
from onnxgrad.finetuning.tasks.chat import Chat

THINKING = TEMPLATE.replace("{{ m.c", "{{ 'hm ' if loop.last and m.role == 'assistant' }}{{ m.c")
CALLING = TEMPLATE.replace(
    "<end>",
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments }}{% endfor %}<end>",
)
CALL = {"function": {"name": "lamp", "arguments": {"on": True}}}
USUAL = LengthLimit(64)


def reply(**fields):
    return {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", **fields}]}


def read(folder, path, limit=USUAL, ignored_keys=()):
    task = Chat(Source(folder, "model.onnx"), Settings(ignore_keys=ignored_keys))
    with mock.patch.object(Source, "length_limit", return_value=limit):
        return task.read(Data(path, Chat.columns))


def shown(example):
    """The tokens, with what is learnt in brackets."""
    pairs = zip(example.tokens, example.labels)
    parts = [LETTERS[token] if label < 0 else f"[{LETTERS[label]}]" for token, label in pairs]
    return "".join(parts).replace("][", "")


@pytest.fixture
def learnt(tmp_path):
    def encode(record, template=TEMPLATE, limit=USUAL, ignored_keys=(), **options):
        folder = write_letter_model(tmp_path / str(len([*tmp_path.iterdir()])), template, **options)
        (line,) = read(folder, write_lines(folder / "d", [record]), limit, ignored_keys)
        return [shown(example) for example in line]

    return encode


@pytest.mark.filterwarnings("ignore:.*without the chat template")
@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": "abc", "id": 7, "answer": None}, "<s>[abc<end>]"),
        ({"text": "<s>abc<end>"}, "<s>[abc<end>]"),
        ({"prompt": "<s>ab ", "completion": "cd"}, "<s>ab [cd<end>]"),
        (
            chat("a", "b", "c", "b"),
            "<user>a<end><assistant>[b<end>]<user>c<end><assistant>[b<end>]",
        ),
        (
            {
                "prompt": chat("a", "b", "c")["messages"],
                "completion": reply(content="d")["messages"][1:],
            },
            "<user>a<end><assistant>b<end><user>c<end><assistant>[d<end>]",
        ),
        (
            {"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}
            | {"system": "c"},
            "<system>c<end><user>a<end><assistant>[b<end>]",
        ),
        (
            {"instruction": "a", "input": "b", "output": "c"},
            "<user>a\n\nb<end><assistant>[c<end>]",
        ),
        (
            reply(content=[{"type": "text", "text": "b"}], tool_calls=None, annotations=[]),
            "<user>a<end><assistant>[b<end>]",
        ),
    ],
)
def test_only_replies_are_learnt(record, expected, learnt):
    assert learnt(record, adds_start=True) == [expected]


def test_a_real_template_gives_the_tokens_of_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    huggingface_hub.snapshot_download(name, allow_patterns="*.json", local_dir=tmp_path)
    record = chat("Größe?", "  Zwölf 🙂\u2028", "Why?", "Because.")
    (tmp_path / "d").write_text(json.dumps(record, ensure_ascii=False), "utf-8")
    ((example,),) = read(tmp_path, tmp_path / "d", LengthLimit(99))
    oracle = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert example.tokens.tolist() == oracle.apply_chat_template(record["messages"])["input_ids"]
    text = oracle.decode(example.labels[example.labels >= 0])
    assert text.lstrip("\n") == "  Zwölf 🙂\u2028<|im_end|>Because.<|im_end|>"


def test_a_turn_that_is_rewritten_later_is_learnt_as_it_is_served(learnt):
    assert learnt(chat("b", "b", "c", "d"), THINKING) == [
        "<user>b<end><assistant>[hm b<end>]",
        "<user>b<end><assistant>b<end><user>c<end><assistant>[hm d<end>]",
    ]


def test_the_examples_of_one_line_are_held_out_together(tmp_path):
    data = write_lines(tmp_path / "d", [chat(c, c, c, c) for c in "abcd"])
    lines = read(write_letter_model(tmp_path / "model", THINKING), data)
    training, held_out = ({shown(e)[6] for e in part} for part in split_off(lines, 0.5, 0))
    assert len(training) == len(held_out) == 2 and not training & held_out


def test_a_reply_learns_to_stop_where_the_template_closes_no_turn(learnt):
    template, record = TEMPLATE.replace("<end>", ""), chat("a", "b", "c", "d")
    whole = "<user>a<assistant>[b<user>]c<assistant>[d<user>]"
    assert learnt(record, template, eos_token_id=[0, 2]) == [whole]
    assert learnt(record, template) == [whole.replace("<user>]", "<end>]")]


def test_a_template_that_pastes_arguments_gets_json(learnt):
    expected = '<user>a<end><assistant>[lamp{"on": true}<end>]'
    assert learnt(reply(content=None, tool_calls=[CALL]), CALLING) == [expected]


def test_tools_choose_their_template(learnt):
    named = {"default": TEMPLATE, "tool_use": "{{ tools[0].name }}" + TEMPLATE}
    templates = [{"name": name, "template": text} for name, text in named.items()]
    record = chat("a", "b") | {"tools": '[{"name": "lamp"}]'}
    assert learnt(record, templates) == ["lamp<user>a<end><assistant>[b<end>]"]


def test_keys_can_be_ignored_or_passed_to_the_template(learnt):
    record = reply(content="b", mood="glad") | {"topic": "c", "chat_template_kwargs": {"x": "y"}}
    found = learnt(record, "{{ x }}" + TEMPLATE, ignored_keys=["mood", "topic"])
    assert found == ["y<user>a<end><assistant>[b<end>]"]


def test_a_template_stays_in_its_sandbox(learnt):
    with pytest.raises(InvalidFileError, match="unsafe"):
        learnt(chat("a", "b"), "{{ messages.__class__.__mro__ }}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{{ m.content if m.role != 'system' }}", r"content of message 1 \(system\)"),
        ("{{ m.content.split('</think>')[-1] }}", "a part of the content of message 3"),
    ],
)
def test_what_a_template_drops_is_named(content, cause, learnt):
    record = chat("a", "<think>why</think>b")
    record["messages"].insert(0, {"role": "system", "content": "c"})
    with pytest.raises(InvalidFileError, match=cause):
        learnt(
            record, "{% for m in messages %}<{{ m.role }}>" + content + "<end>{% endfor %}" + ASKS
        )


def test_a_file_as_windows_saves_it(tmp_path):
    folder = write_letter_model(tmp_path / "model")
    clean = write_lines(tmp_path / "clean", [chat("a", "b"), chat("c", "d")])
    text = "\ufeff" + clean.read_text().replace("\n", " \r\n\r\n").rstrip()
    (tmp_path / "saved").write_bytes(text.encode())
    saved, expected = (read(folder, path) for path in (tmp_path / "saved", clean))
    assert [shown(e) for (e,) in saved] == [shown(e) for (e,) in expected]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a",}', "no JSON at column"),
        (b'["a"]', "no JSON object"),
        (b'{"text": "a", "text": "b"}', "'text' twice"),
        (b'{"text": "\xe4"}', "UTF-8"),
        ({"question": "a"}, "'question'"),
        ({"prompt": "a", "completion": 4}, "int"),
        ({"text": " "}, "empty"),
        ({"text": "\ud83d"}, "surrogate"),
        ({"text": "a", "answer": "b"}, "--ignore-keys answer"),
        ({"text": "a", "completion": "b"}, "'completion' beside 'text'"),
        (chat("a", "b") | {"system": "c"}, "'system' beside 'messages'"),
        (chat("a", "b") | {"tools": "lamp"}, '"tools" must be a list'),
        (chat("a", "b") | {"tools": [{"name": "lamp"}]}, 'leaves out "tools"'),
        ({"messages": [{"role": "bot", "content": "a"}]}, "role"),
        (chat("a"), "assistant"),
        (chat("a", " "), "message 2 is empty"),
        (chat("a", "b<end>c"), "would stop at <end>"),
        (reply(content="b", weight=0.5), "weight"),
        (reply(content="b", function_call={"name": "lamp"}), "'function_call'"),
        (reply(content="b", thinking="c"), "leaves out the reasoning of message 2"),
        (reply(content="lamp on", tool_calls=[CALL]), "leaves out the tool call 1 of message 2"),
        (reply(tool_calls=[{"name": "lamp", "arguments": "{on"}]), '"arguments" as an object'),
        (reply(tool_calls=[{"name": "lamp", "parameters": {"on": 1}}]), "'parameters'"),
        (reply(content=[{"type": "image"}]), "that is text"),
    ],
)
def test_a_bad_line_is_named(line, cause, tmp_path):
    written = line if isinstance(line, bytes) else json.dumps(line).encode()
    (tmp_path / "d").write_bytes(b'{"text": "ab"}\n\n' + written)
    with pytest.raises(InvalidFileError, match=f"line 3: .*{cause}"):
        read(write_letter_model(tmp_path / "model"), tmp_path / "d")


def test_a_long_text_is_learnt_whole_in_pieces(learnt):
    found = learnt({"text": "abcdefgh"}, limit=LengthLimit(5), adds_start=True)
    assert found == ["<s>[abcd]", "<s>d[efg]", "<s>g[h<end>]"]
    assert learnt({"text": "abcd"}, limit=LengthLimit(3)) == ["[abc]", "c[d<end>]"]


def test_a_long_conversation_is_cut_only_on_request(learnt):
    record = chat("a", "bcdef", "g", "h")
    with pytest.raises(LimitError, match="line 1: it has 16 tokens.*--max-length 16 "):
        learnt(record, limit=LengthLimit(6))
    with pytest.warns(UserWarning, match="line 1, are cut after 6 tokens"):
        assert learnt(record, limit=LengthLimit(6, cuts=True)) == ["<user>a<end><assistant>[bc]"]
    with pytest.raises(InvalidFileError, match="nothing to learn.*--max-length"):
        learnt(record, limit=LengthLimit(4, cuts=True))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (lambda: b"a" * (limits.MOST_LINE_BYTES + 1), "line 2: .* 1 MiB"),
        (lambda: b"\n" * limits.MOST_LINES, "1,000,000 lines"),
    ],
)
def test_the_limits_are_checked_before_any_line_is_read(content, cause, tmp_path):
    (tmp_path / "d").write_bytes(b"no JSON\n" + content())
    with pytest.raises(LimitError, match=cause):
        read(write_letter_model(tmp_path / "model"), tmp_path / "d")


def test_a_conversation_costs_as_much_as_it_is_long(learnt, monkeypatch):
    rendered, render = [], ChatTemplate.render

    def counting(template, messages, *arguments, **options):
        rendered[-1] += len(messages)
        return render(template, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    for turns in (150, 600):
        rendered.append(0)
        found = learnt(chat(*"ab" * turns), limit=LengthLimit(10**4))
        assert found == ["<user>a<end><assistant>[b<end>]" * turns]
    assert rendered[1] < 4.1 * rendered[0]
    with pytest.raises(InvalidFileError, match="over 100 replies"):
        learnt(chat(*"ab" * 101), THINKING, LengthLimit(10**4))
