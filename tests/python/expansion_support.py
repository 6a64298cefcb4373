"""What the tests of operator expansions share."""

import copy

import numpy as np
from generated_sets import generate, refusal
from gradient_oracles import Case, check_gradients
from model_runs import TOLERANCE, assert_close, run
from model_structure import operators_in


def kernel(nodes, **arguments):
    """A Case whose oracle is onnxruntime's own kernel."""
    return Case(nodes, oracle="onnxruntime", **arguments)


def restated(nodes, equivalent, **arguments):
    """A Case for which onnxruntime has no kernel; the oracle runs the `equivalent` nodes."""
    case = kernel(nodes, **arguments)
    case.forward_model = kernel(equivalent, **arguments).forward_model
    return case


def int32(values):
    return np.array(values, np.int32)


def covered_by(cases):
    return set().union(*(operators_in(case.forward_model()) for case in cases))


def _options(case):
    return ["--optimizer", "none", "--requires-grad", *case.variables, *case.options]


def check_forward(case, folder, *, extra_outputs=()):
    """Compares the training model's forward values with those of onnxruntime's kernel."""
    names = [*case.outputs, *extra_outputs]
    feeds = case.variables | case.data
    original = case.forward_model()
    for name in extra_outputs:
        original.graph.output.add(name=name)
    expected = run(original, feeds, optimize=False)
    artifacts = generate(case.model(), folder, *_options(case), "--additional-output", *names)
    results = artifacts.run(feeds)
    for name in names:
        assert results[name].dtype == expected[name].dtype, name
        assert_close(results[name], expected[name], 2e-5, name)


def check_expansion(case, folder):
    check_forward(case, folder / "forward")
    check_gradients(case, folder)


def check_in_dtype(case, dtype, folder):
    """Checks the case in another float type against its oracle's answer for float32."""
    retyped = copy.copy(case)
    retyped.expected = case.expected
    retyped.tolerance = max(case.tolerance, TOLERANCE[np.dtype(dtype)])
    retyped.variables, retyped.constants = (
        {name: a.astype(dtype) if a.dtype == np.float32 else a for name, a in group.items()}
        for group in (case.variables, case.constants)
    )
    check_gradients(retyped, folder, symbolic=True)


def refusal_of(nodes, folder, **inputs):
    """The message for nodes that compute `y` and cannot be expanded."""
    case = Case(f"{nodes}\ntotal = ReduceSum<keepdims=0>(y)", outputs="total", **inputs)
    model = case.forward_model()
    model.graph.output[0].type.tensor_type.elem_type = 1
    model.graph.output[0].type.tensor_type.shape.SetInParent()
    return refusal(model, folder, *_options(case))
