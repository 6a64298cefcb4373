"""WebGPU, on Chromium's SwiftShader, gives the CPU's results in the browser and in Python."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from generated_sets import generate
from model_runs import assert_close
from real_models import Export
from remote import Web

SWIFTSHADER = os.environ.get("VK_ICD_FILENAMES", "/usr/lib/chromium/vk_swiftshader_icd.json")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    export = Export("bert", False, folder / "model.onnx")
    artifacts = generate(export.path, folder, "--loss", export.module.loss, "--optimizer", "sgd")
    return artifacts, export.batches[0][0]


def outside_the_vocabulary(feeds):
    return feeds | {"input_ids": feeds["input_ids"] + 10_000}


def test_in_the_browser(bert, tmp_path_factory):
    artifacts, feeds = bert
    flags = "--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"
    web = Web(tmp_path_factory.getbasetemp(), *flags)
    try:
        session = web.create(artifacts.folder, executionProviders=["webgpu"])
        session.setLearningRate(0.1)
        _, module, optimizer = artifacts.open()
        optimizer.set_learning_rate(0.1)
        assert_close(session.runTrainStep(feeds)["loss"], module(**feeds))
        session.runOptimizerStep()
        optimizer.step()
        assert_close(session.getContiguousParameters(), module.get_contiguous_parameters().numpy())
        assert np.isnan(session.runTrainStep(outside_the_vocabulary(feeds))["loss"])
    finally:
        web.close()


def test_in_python(bert, tmp_path):
    """The plugin stays registered, so it gets a process of its own."""
    artifacts, feeds = bert
    np.savez(tmp_path / "feeds.npz", **feeds)
    environment = os.environ | {
        "VK_ICD_FILENAMES": SWIFTSHADER,
        "ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    command = [sys.executable, __file__, artifacts.folder, tmp_path / "feeds.npz"]
    subprocess.run(command, env=environment, check=True)


def compare_with_the_cpu(folder, feeds):
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin
    from generated_sets import take_steps

    import onnxgrad
    from onnxgrad.api import CheckpointState, Module, Optimizer

    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    results = []
    for providers in ["CPUExecutionProvider"], [plugin.get_ep_name()]:
        state = CheckpointState.load_checkpoint(folder / "checkpoint.safetensors")
        module = Module(folder / "training_model.onnx", state, providers=providers)
        optimizer = Optimizer(folder / "optimizer_model.onnx", module)
        optimizer.set_learning_rate(0.1)
        losses = take_steps(module, optimizer, feeds, 3)
        results.append(np.concatenate([losses, module.get_contiguous_parameters().numpy()]))
    assert_close(results[1], results[0])
    assert np.isnan(module(**outside_the_vocabulary(feeds)))

    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.use_env_allocators", "1")
    with pytest.raises(onnxgrad.Error, match="use_env_allocators"):
        Module(folder / "training_model.onnx", state, session_options=options, providers=providers)


if __name__ == "__main__":
    compare_with_the_cpu(Path(sys.argv[1]), dict(np.load(sys.argv[2])))
