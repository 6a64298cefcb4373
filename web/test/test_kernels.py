"""Where WebAssembly has the kernels and types for an operator, it has those for its gradient."""

import re

from composite_cases import COMPOSITE_CASES
from control_flow_cases import CONTROL_FLOW_CASES
from generated_sets import generate
from model_runs import assert_close
from operator_cases import OPERATOR_CASES
from remote import WebError

CASES = [*OPERATOR_CASES, *CONTROL_FLOW_CASES, *COMPOSITE_CASES]

NEWEST_OPSET = 26  # onnxruntime-web refuses a model of a later one.
OTHER_SHAPE = "Both inferred and declared dimension have values but they differ"
# The other cases that it cannot run forward: a pattern for their names, and a part of the error.
UNRUNNABLE = {
    r'Einsum<equation="bij,bjk->bik">.*\[1, 2, 3\]': OTHER_SHAPE,
    r'ConvTranspose<auto_pad="SAME_.*output_padding': OTHER_SHAPE,
    r"(Max|Average|Lp)Pool<.*strides=\[2,3\],ceil_mode=1,pads=\[1,1,1,1\]": OTHER_SHAPE,
    r'(Average|Lp)Pool<.*auto_pad="SAME_UPPER".*dilations=\[3\]': OTHER_SHAPE,
    r'Conv<auto_pad="SAME_UPPER".*dilations=\[3\]': "Dilation not supported",
    r"Attention<left_window_size": "Unrecognized attribute: left_window_size",
    r"y, all = Scan<scan_input_directions=\[1\], scan_output_dir": "OrtValueTensorSlicer",
}


def runs_forward(web, case):
    try:
        web.run(case.model(), case.data)
    except WebError as error:
        known = (cause for name, cause in UNRUNNABLE.items() if re.match(name, repr(case)))
        assert any(cause in str(error) for cause in known), f"{case} no longer runs: {error}"
        return False
    return True


def test_gradients_on_webassembly(web, tmp_path):
    cases = [case for case in CASES if case.opset <= NEWEST_OPSET and runs_forward(web, case)]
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
