"""Trains with another platform's train-artifacts in mid-run: compare_with_host.py COMMAND..."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from generated_sets import generate
from safetensors.numpy import load_file, save_file
from support import build_model, normal, uniform

GRAPH = """g (float[n, 2, 6, 6] x) => (float[n, 3] y) {
    a = Conv(x, filters)  b, m, v = BatchNormalization<training_mode=1>(a, gain, shift, mean, var)
    c = Tanh(b)  d = Flatten(c)  e = MatMul(d, hidden)  y = MatMul(e, head) }"""
WEIGHTS = {"filters": normal(4, 2, 3, 3), "gain": normal(4), "shift": normal(4, seed=1)}
WEIGHTS |= {"mean": normal(4, seed=2), "var": uniform(1, 2, 4)}
WEIGHTS |= {"hidden": normal(64, 16) / 8, "head": normal(16, 3) / 4}


def main(foreign, scratch):
    options = ["--loss", "cross-entropy", "--frozen", "hidden"]
    folder = generate(build_model(GRAPH, WEIGHTS, opset=17), scratch, *options).folder
    assert (folder / "frozen_weights.data").exists()
    save_file({"x": normal(20, 2, 6, 6), "labels": np.arange(20) % 3}, scratch / "data")

    def train(command, steps, checkpoint, output):
        options = f"--batch-size 8 --steps {steps} --learning-rate 0.01 --shuffle 7".split()
        files = ["--data", scratch / "data", "--checkpoint", checkpoint, "-o", scratch / output]
        subprocess.run([*command, folder, *options, *files], check=True)
        return scratch / output

    host = ["train-artifacts"]
    start = train(host, 3, folder / "checkpoint.safetensors", "start")
    found = load_file(train(host, 3, train(foreign, 10, start, "middle"), "end"))
    expected = load_file(train(host, 13, start, "host"))
    assert found.keys() == expected.keys()
    assert np.abs(found["head"] - load_file(start)["head"]).max() > 0.05
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, atol=1e-5, rtol=1e-4, err_msg=name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1:], Path(scratch))
