"""On onnxruntime-training, a weight's gradient may sum over no rows, also with symbolic sizes."""

import numpy as np
from generated_sets import generate
from model_runs import assert_close
from ort_training import Job, needs_runtime, run_jobs
from support import build_model, normal

pytestmark = needs_runtime


def test_a_slice_that_is_empty_for_some_batches(tmp_path):
    graph = """g (float[n, 2, 3] x) => (float loss) {
        rest = Slice(x, start, end, axis, step)
        product = MatMul(rest, W)
        loss = ReduceSum<keepdims=0>(product)
    }"""
    jobs = []
    for start, end, step in [(1, 2**63 - 1, 1), (0, -1, 1), (1, 2**63 - 1, 2), (2, 5, 1)]:
        bounds = {"start": [start], "end": [end], "axis": [0], "step": [step]}
        model = build_model(graph, {"W": normal(3, 4)} | bounds)
        for x in (normal(1, 2, 3), normal(4, 2, 3)):
            artifacts = generate(model, tmp_path / str(len(jobs)), target="ort")
            jobs.append((Job(artifacts, {"x": x}), x[start:end:step].sum((0, 1))))
    run_jobs(job for job, _ in jobs)
    for job, sums in jobs:
        assert_close(job.results()["W_grad"], np.outer(sums, np.ones(4)))
