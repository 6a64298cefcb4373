"""Each remedy that a message offers works when it is followed, in the words of either front."""

import re
import shlex
import warnings
from pathlib import Path

import numpy as np
import pytest
from generated_sets import generate, run_cli_on
from small_models import mlp
from support import build_model, normal

from onnxgrad import artifacts, errors
from onnxgrad._arguments import spell_option


def model_of(nodes, outputs="float[n, 4] y", inputs="float[n, 4] x", **weights):
    return build_model(f"g ({inputs}) => ({outputs}) {{ {nodes} }}", weights or {"W": normal(4, 4)})


def unknown_operators():
    model = model_of(
        "a = MatMul(x, W)  b = local.Odd(a)  c = local.Odd(a)  d = Add(b, c)  y = MatMul(d, V)",
        W=normal(4, 4),
        V=normal(4, 4, seed=1),
    )
    for name in "bc":
        model.graph.value_info.add(name=name, type=model.graph.input[0].type)
    return model


def quantized():
    weights = {"Q": np.int8(10 * normal(4, 4)), "scale": np.float32(0.1)}
    return model_of("w = DequantizeLinear(Q, scale)  y = MatMul(x, w)", **weights)


MSE = {"loss": "mse"}
# The model and the options that lead to a message which says what to type.
CASES = {
    "two outputs": (
        model_of('"it\'s y" = MatMul(x, W)  z = Neg(x)', 'float[n, 4] "it\'s y", float[n, 4] z'),
        MSE,
    ),
    "a label": (model_of("z = MatMul(x, W)  y = ArgMax<axis=1>(z)", "int64[n, 1] y"), MSE),
    "the loss is not first": (
        model_of("y = MatMul(x, W)  l = ReduceSum<keepdims=0>(y)", "float[n, 4] y, float l"),
        {},
    ),
    "no rule": (unknown_operators(), MSE),
    "quantized": (quantized(), MSE),
    "only constants": (model_of("y = Mul(x, c)", c=np.float32(2)), MSE),
    "float16": (mlp("float16"), MSE),
    "step model": (mlp(), MSE | {"step_model": True}),
    "adafactor": (mlp(), MSE | {"optimizer": "adafactor"}),
    "momentum": (mlp(), MSE | {"optimizer": "sgd", "momentum": 0.9}),
    "an input's gradient": (mlp(), MSE | {"requires_grad": ["x"]}),
    "an input like a gradient": (
        model_of("y = MatMul(x_grad, W)", inputs="float[n, 4] x_grad"),
        MSE,
    ),
    "one class": (
        model_of("y = MatMul(x, W)", "float[n, 1] y", W=normal(4, 1)),
        {"loss": "cross-entropy"},
    ),
    "one number": (
        model_of("h = MatMul(x, W)  y = Mul(h, c)", W=normal(4, 4), c=np.float32([2])),
        MSE,
    ),
}
LEAD = r"(?:[Gg]ive|[Uu]se|example:) "
QUOTED = r"'[^'\n]*'(?:\\''[^'\n]*')*"


def flags_of(keywords):
    for name, value in keywords.items():
        yield "--" + name.replace("_", "-")
        yield from [] if value is True else value if isinstance(value, list) else [value]


@pytest.mark.parametrize(("model", "keywords"), CASES.values(), ids=CASES)
def test_on_the_command_line(model, keywords, tmp_path):
    message = run_cli_on(model, tmp_path, *flags_of(keywords), target="ort").stderr
    flag, values = re.search(rf"{LEAD}(--[a-z-]+)((?: {QUOTED})+| [\w-]+)", message).groups()
    keywords = {"target": "ort"} | keywords | {flag[2:].replace("-", "_"): shlex.split(values)}
    (target,) = np.ravel(keywords.pop("target"))
    followed = generate(model, tmp_path, *flags_of(keywords), target=target)
    assert flag not in followed.warnings


@pytest.mark.parametrize(("model", "keywords"), CASES.values(), ids=CASES)
def test_in_python(model, keywords, tmp_path):
    keywords = {"optimizer": "adamw", "artifact_directory": tmp_path} | keywords
    with warnings.catch_warnings():
        warnings.simplefilter("error", errors.GenerationWarning)
        with pytest.raises((errors.Error, errors.GenerationWarning)) as raised:
            artifacts.generate_artifacts(model, **keywords)
    assert "--" not in str(raised.value)
    remedy = re.search(rf"{LEAD}(\w+=(?:\[.*\]|'.*?'))", str(raised.value))[1]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", errors.GenerationWarning)
        report = artifacts.generate_artifacts(model, **keywords | eval(f"dict({remedy})"))
    assert report.files
    assert not any(remedy in warning for warning in report.warnings)


@pytest.mark.parametrize("name", ["--frozen", "a --lora b", "`--frozen`", "x` `-o", "it's `y`"])
def test_a_name_that_looks_like_an_option_stays_a_name(name, tmp_path):
    outputs = f'float[n, 4] "{name}", float[n, 4] z'
    model = model_of(f'"{name}" = MatMul(x, W)  z = Neg(x)', outputs)
    shown = name.replace("`-", r"\x60-")
    with pytest.raises(errors.Error) as raised:
        artifacts.generate_artifacts(model, loss="mse", artifact_directory=tmp_path)
    assert f"  {shown}  " in str(raised.value)
    assert f"example: loss_input_names={[shown]!r}" in str(raised.value)
    message = run_cli_on(model, tmp_path, "--loss", "mse").stderr
    assert shlex.split(message.partition("example: ")[2]) == ["--loss-input", shown]


def test_the_library_names_flags_only_as_references_that_python_can_spell():
    root = Path(__file__).parents[2]
    # These write command lines, and reports as the commands print them.
    exempt = {"inspect.cc", "inspection_text.cc", "summary.cc"}
    parts = re.findall(r"onnxgrad_add_part\((\w+)", (root / "CMakeLists.txt").read_text())
    texts = [
        text
        for part in [*parts, "c_api"]
        for path in (root / part).rglob("*.cc")
        if path.name not in exempt
        for text in re.findall(r'"(?:\\.|[^"\\\n])*"', path.read_text().replace("'\"'", ""))
        if "-artifacts --" not in text
    ]
    flags = re.findall(r"(.)(--[a-z][a-z-]+)", "".join(texts))
    assert len(flags) > 100
    assert not [flag for before, flag in flags if before != "`"]
    assert not [flag for _, flag in flags if spell_option(flag) == flag]
