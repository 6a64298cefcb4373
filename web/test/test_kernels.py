"""Where WebAssembly has the kernels and types for an operator, it has those for its gradient."""

from composite_cases import COMPOSITE_CASES
from control_flow_cases import CONTROL_FLOW_CASES
from generated_sets import generate
from model_runs import assert_close
from operator_cases import OPERATOR_CASES
from remote import WebError

CASES = [*OPERATOR_CASES, *CONTROL_FLOW_CASES, *COMPOSITE_CASES]


def runs_forward(web, case):
    try:
        return bool(web.run(case.model(), case.data))
    except WebError:
        return False


def test_gradients_on_webassembly(web, tmp_path):
    cases = [case for case in CASES if runs_forward(web, case)]
    assert len(cases) > 0.85 * len(CASES)
    faults = []
    for index, case in enumerate(cases):
        options = ["--optimizer", "none", "--requires-grad", *case.variables, *case.options]
        artifacts = generate(case.model(symbolic=index % 2), tmp_path / str(index), *options)
        feeds = artifacts.checkpoint | case.variables | case.data
        try:
            results = web.run(artifacts.model("training"), feeds)
            for name, gradient in case.expected.gradients.items():
                assert_close(results[f"{name}_grad"], gradient, case.tolerance)
        except (WebError, AssertionError) as error:
            faults.append(f"{case}: {error}")
    assert not faults, "\n".join(faults)
