"""The float32 operator cases on target ort, run by onnxruntime-training."""

import numpy as np
import pytest
from generated_sets import generate
from model_runs import assert_close
from ort_training import Job, needs_runtime, run_jobs
from test_operators import CASES

pytestmark = needs_runtime

FLOAT32_CASES = [
    case
    for case in CASES
    if all(v.dtype == np.float32 and v.size for v in case.variables.values())
    and "DFT<inverse=1,onesided=1>" not in case.nodes  # This runtime refuses to load it.
]


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """For each selected case its finished Job, or what kept it from being generated."""
    selected = [
        item.callspec.params["case"]
        for item in request.session.items
        if item.module is request.module
    ]
    jobs = {}
    for case in selected:
        options = ["--optimizer", "none", "--requires-grad", *case.variables]
        try:
            artifacts = generate(
                case.model(), tmp_path_factory.mktemp("ort"), *options, target="ort"
            )
            jobs[case] = Job(artifacts, case.data)
        except AssertionError as error:
            jobs[case] = error
    run_jobs(job for job in jobs.values() if isinstance(job, Job))
    return jobs


@pytest.mark.parametrize("case", FLOAT32_CASES, ids=repr)
def test_gradient(case, jobs):
    assert isinstance(jobs[case], Job), jobs[case]
    results = jobs[case].results()
    case.expected.assert_loss(results["loss"], case.tolerance)
    for name, gradient in case.expected.gradients.items():
        assert_close(results[f"{name}_grad"], gradient, case.tolerance, f"{name}_grad")
