"""RNN, GRU and LSTM against onnxruntime's kernels."""

import numpy as np
import pytest
from expansion_support import (
    check_expansion,
    check_forward,
    check_in_dtype,
    int32,
    kernel,
    refusal_of,
    restated,
)
from generated_sets import generate
from model_runs import assert_close, run
from ort_training import Job, needs_runtime, run_jobs
from support import normal

COVERED = {"RNN", "GRU", "LSTM"}
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, INPUT, HIDDEN = 4, 3, 2, 2


def recurrent(op, attributes="", direction="forward", given="", lengths=(4, 1, 3)):
    """`given` names the optional inputs."""
    count = 2 if direction == "bidirectional" else 1
    rows = GATES[op] * HIDDEN
    inputs = {
        "x": (STEPS, BATCH, INPUT),
        "W": normal(count, rows, INPUT, seed=1) / 2,
        "R": normal(count, rows, HIDDEN, seed=2) / 2,
        "B": normal(count, 2 * rows, seed=3) / 2,
        "lens": int32(lengths),
        "h": (count, BATCH, HIDDEN),
        "c": (count, BATCH, HIDDEN),
        "P": (count, 3 * HIDDEN),
    }
    present = {"x", "W", "R", *given.split()}
    names = ", ".join(name if name in present else "" for name in inputs).rstrip(", ")
    outputs = "y, yh, yc" if op == "LSTM" else "y, yh"
    attributes = f'hidden_size={HIDDEN}, direction="{direction}", {attributes}'.rstrip(", ")
    return kernel(
        f"{outputs} = {op}<{attributes}>({names})",
        outputs=outputs,
        **{name: value for name, value in inputs.items() if name in present},
    )


def batch_first(op):
    gates, states = GATES[op], ["h", "c"] if op == "LSTM" else ["h"]
    attributes = f'hidden_size={HIDDEN}, direction="bidirectional"'
    outputs = ", ".join(["y", *(f"y{s}" for s in states)])
    equivalent = [f"{name}0 = Transpose<perm=[1,0,2]>({name})" for name in ["x", *states]]
    equivalent += [
        f"{outputs.replace(',', '0,')}0 = {op}<{attributes}>"
        f"(x0, W, R, , lens, {', '.join(f'{s}0' for s in states)})",
        "y = Transpose<perm=[2,0,1,3]>(y0)",
        *(f"y{s} = Transpose<perm=[1,0,2]>(y{s}0)" for s in states),
    ]
    return restated(
        f"{outputs} = {op}<layout=1, {attributes}>(x, W, R, , lens, {', '.join(states)})",
        "\n".join(equivalent),
        outputs=outputs,
        x=(BATCH, STEPS, INPUT),
        W=(2, gates * HIDDEN, INPUT),
        R=(2, gates * HIDDEN, HIDDEN),
        lens=int32([2, 4, 3]),
        **dict.fromkeys(states, (BATCH, 2, HIDDEN)),
    )


def with_activation(name, parameters=""):
    return recurrent("GRU", f'activations=["Sigmoid", "{name}"], {parameters}', given="B")


COMPLETE = [
    recurrent("RNN", "", "bidirectional", "B lens h"),
    recurrent("GRU", "", "bidirectional", "B lens h"),
    recurrent("LSTM", "", "bidirectional", "B lens h c P"),
]
ACTIVATIONS = [
    with_activation("Relu"),
    with_activation("Affine", "activation_alpha=[0.5], activation_beta=[0.2]"),
    with_activation("LeakyRelu"),
    with_activation("ThresholdedRelu", "activation_alpha=[0.3]"),
    with_activation("ScaledTanh", "activation_alpha=[1.5], activation_beta=[0.7]"),
    with_activation("HardSigmoid"),
    with_activation("Elu", "activation_alpha=[0.8]"),
    with_activation("Softsign"),
    with_activation("Softplus"),
]
CASES = [
    *COMPLETE,
    *ACTIVATIONS,
    *(recurrent(op) for op in GATES),
    *(recurrent(op, "", "reverse", "B h") for op in GATES),
    *(recurrent(op, "", "reverse", "lens h", lengths=(3, 0, 2)) for op in GATES),
    *(recurrent(op, "clip=0.6", given="B h") for op in GATES),
    *(batch_first(op) for op in GATES),
    recurrent("GRU", "linear_before_reset=1", "bidirectional", "B h"),
    recurrent("GRU", "linear_before_reset=1"),
    recurrent("LSTM", "input_forget=1", given="B h c P"),
    recurrent("LSTM", "clip=0.7", given="B c P"),
    recurrent("RNN", 'activations=["Relu", "Tanh"]', "bidirectional"),
    recurrent(
        "LSTM",
        'activations=["HardSigmoid", "Tanh", "Elu", "Sigmoid", "ScaledTanh", "Softsign"], '
        "activation_alpha=[0.1, 0.9, 1.2], activation_beta=[0.4, 0.8]",
        "bidirectional",
    ),
]


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_matches_the_kernel(case, tmp_path):
    check_expansion(case, tmp_path)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
@pytest.mark.parametrize("case", COMPLETE, ids=repr)
def test_other_float_types(case, dtype, tmp_path):
    check_in_dtype(case, dtype, tmp_path)


@pytest.mark.parametrize("case", ACTIVATIONS, ids=repr)
def test_activations_run_in_float64(case, tmp_path):
    check_in_dtype(case, np.float64, tmp_path)


def with_omitted_parameters(op, name):
    """The reverse direction gets what is left of one alpha, and no beta."""
    names = {"RNN": [name], "GRU": ["Sigmoid", name], "LSTM": ["Sigmoid", name, "Tanh"]}[op]
    listed = ", ".join(f'"{entry}"' for entry in 2 * names)
    return recurrent(op, f"activations=[{listed}], activation_alpha=[0.4]", "bidirectional", "h")


OMITTED = [
    with_omitted_parameters(op, name)
    for op in GATES
    for name in ("ThresholdedRelu", "Affine", "ScaledTanh", "LeakyRelu", "Elu", "HardSigmoid")
]


@pytest.mark.parametrize("case", OMITTED, ids=repr)
def test_omitted_parameters(case, tmp_path):
    check_forward(case, tmp_path)
    evaluation = run(tmp_path / "artifacts" / "eval_model.onnx", case.variables)
    case.expected.assert_loss(evaluation["loss"], 0)


@needs_runtime
def test_omitted_parameters_on_the_training_runtime(tmp_path):
    jobs = {
        case: Job(generate(case.model(), tmp_path / str(index), target="ort"), {})
        for index, case in enumerate(OMITTED)
    }
    run_jobs(jobs.values())
    for case, job in jobs.items():
        case.expected.assert_loss(job.results()["loss"], 0)
        case.expected.assert_loss(job.results()["eval_loss"], 0)


def test_padding_may_hold_nan(tmp_path):
    case = COMPLETE[2]
    options = ["--optimizer", "none", "--requires-grad", *case.variables]
    artifacts = generate(case.model(symbolic=True), tmp_path, *options)
    x = case.variables["x"].copy()
    x[np.arange(STEPS)[:, None] >= case.data["lens"]] = np.nan
    results = artifacts.run(case.variables | case.data | {"x": x})
    for name, gradient in case.expected.gradients.items():
        assert_close(results[f"{name}_grad"], gradient, case.tolerance, name)


@pytest.mark.parametrize("steps", [0, 1, 9])
def test_one_model_serves_every_length(steps, tmp_path):
    case = kernel(
        'all, y = GRU<hidden_size=2, direction="reverse">(x, W, R, , , h)',
        x=(3, 1, 2),
        W=(1, 6, 2),
        R=(1, 6, 2),
        h=(1, 1, 2),
    )
    model = case.model(symbolic=True)
    artifacts = generate(model, tmp_path, "--requires-grad", "W", "R", "h")
    feeds = case.variables | {"x": normal(steps, 1, 2)}
    results = artifacts.run(feeds)
    if steps == 0:
        assert_close(results["h_grad"], case.expected.weightings[0])
        assert not results["R_grad"].any()
    else:
        assert_close(results["loss"], run(model, feeds)["loss"])


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ('direction="sideways"', "sideways"),
        ("hidden_size=3", "must have the shape"),
        ('direction="bidirectional"', "must have the shape"),
        ("clip=-1.0", "clip"),
        ('activations=["Tanh"]', "2 activations"),
        ('activations=["Sigmoid", "Wobble"]', "Wobble"),
    ],
)
def test_refusals(attributes, reason, tmp_path):
    nodes = f"y = GRU<{attributes}>(x, W, R)"
    assert reason in refusal_of(nodes, tmp_path, x=(3, 1, 2), W=(1, 6, 2), R=(1, 6, 2))
