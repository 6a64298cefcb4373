"""The gradient of each operator on target standard."""

import importlib
import re
from pathlib import Path

import pytest
from composite_cases import COMPOSITE_CASES
from control_flow_cases import CONTROL_FLOW_CASES
from generated_sets import run_cli
from gradient_oracles import check_gradients
from model_structure import operators_in
from operator_cases import OPERATOR_CASES
from singular_cases import SINGULAR_CASES
from test_matmul_nbits import packed_model

CASES = [*OPERATOR_CASES, *CONTROL_FLOW_CASES, *SINGULAR_CASES, *COMPOSITE_CASES]


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_gradient(case, symbolic, tmp_path):
    check_gradients(case, tmp_path, symbolic=symbolic)


def test_every_differentiable_operator_has_a_case():
    row = r"^\| (\S+) +\| (?:rule|expansion|function body) +\|"
    differentiable = set(re.findall(row, run_cli("--list-ops").stdout, re.MULTILINE))
    assert {"Add", "Conv", "Loop"} <= differentiable
    covered = set().union(*(operators_in(case.forward_model()) for case in CASES))
    covered |= operators_in(packed_model())
    for path in Path(__file__).parent.glob("test_expansions*.py"):
        covered |= importlib.import_module(path.stem).COVERED
    assert not differentiable - covered
