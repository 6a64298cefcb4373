"""Writes the fuzz targets' first inputs: make_seeds.py FOLDER."""

import json
import random
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import safetensors.numpy
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

HERE = Path(__file__).resolve().parent
LARGEST = 16384  # The -max_len of run.sh.
FLOATS = (np.float16, np.float32, np.float64)


def with_weights(case):
    """The model of one of ONNX's node tests, with its inputs as initializers."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    for declared, value in zip(list(graph.input), case.data_sets[0][0], strict=False):
        if isinstance(value, np.ndarray | np.generic) and value.nbytes <= LARGEST // 4:
            graph.initializer.append(numpy_helper.from_array(np.asarray(value), declared.name))
            graph.input.remove(declared)
    return model


def with_symbolic_input(model):
    """Turns the first weight into an input with a symbolic first dim, times a small weight."""
    graph = model.graph
    weight = graph.initializer[0]
    array, name = numpy_helper.to_array(weight), weight.name
    if array.dtype not in FLOATS or array.ndim == 0:
        return None
    shape = ["n", *array.shape[1:]]
    graph.input.append(helper.make_tensor_value_info("input", weight.data_type, shape))
    weight.CopyFrom(numpy_helper.from_array(np.ones([1] * array.ndim, array.dtype), "gain"))
    graph.node.insert(0, helper.make_node("Mul", ["input", "gain"], [name]))
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            output.type.tensor_type.ClearField("shape")
    return model


def text_models():
    """What the node tests lack. Inputs named w* become weights."""
    header, *graphs = (HERE / "seed_models.txt").read_text().split("\n\n")
    for text in graphs:
        model = onnx.parser.parse_model(f"{header}\n{text}")
        for declared in [value for value in model.graph.input if value.name.startswith("w")]:
            tensor = declared.type.tensor_type
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            array = np.ones([dim.dim_value for dim in tensor.shape.dim], dtype)
            model.graph.initializer.append(numpy_helper.from_array(array, declared.name))
            model.graph.input.remove(declared)
        yield model


def pipeline_seeds():
    choices = random.Random(0)
    for model in text_models():
        for _ in range(8):
            yield model.SerializeToString()
            model.model_version = choices.getrandbits(63)
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    for case in cases:
        model = with_weights(case)
        yield model.SerializeToString()
        if model.graph.initializer and with_symbolic_input(model):
            model.model_version = choices.choice([0, 4, 5])  # Standard, shapes alone, ort.
            yield model.SerializeToString()


def loader_seeds(models):
    yield from models[::20]
    header, *graphs = (HERE / "seed_models.txt").read_text().split("\n\n")
    yield from (f"{header}\n{graph}".encode() for graph in graphs)
    # Large enough to be left on disk: as an initializer, as an attribute, and in a subgraph.
    large = numpy_helper.from_array(np.arange(1100, dtype=np.float32), "large")
    constant = helper.make_node("Constant", [], ["c"], value=large)
    branch = helper.make_graph([constant], "branch", [], [], [large])
    external = onnx.TensorProto(name="external", data_type=onnx.TensorProto.FLOAT, dims=[4])
    external.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": "weights", "offset": "8", "length": "16"}.items():
        external.external_data.add(key=key, value=value)
    for node in constant, helper.make_node("If", ["c"], ["y"], then_branch=branch):
        graph = helper.make_graph([node], "main", [], [], [large, external])
        yield helper.make_model(graph).SerializeToString()


def ort_checkpoint_seeds():
    inline = {"name": "w", "dims": [2, 8], "element_type": 1, "data": list(range(64))}
    scalar = {"name": "s", "dims": [], "element_type": 7, "data": [0] * 8}
    external = {"name": "e", "dims": [16], "element_type": 1, "data_file_offset": 8}
    saved = {
        "optimizer_groups": [{"name": "g", "moments": [{"parameter": "w", "tensors": [inline]}]}],
        "properties": {
            "ints": [{"name": "i", "value": 1}],
            "floats": [{"name": "f", "value": 1}],
            "strings": [{"name": "s", "value": "text"}],
        },
    }
    schema = HERE.parents[1] / "checkpoint" / "ort_checkpoint.fbs"
    for parameters, rest in (
        ({"trainable": [inline], "frozen": [scalar]}, {}),
        ({"trainable": [inline], "frozen": []}, saved),
        ({"trainable": [scalar], "frozen": [], "nominal": True}, {}),
        ({"trainable": [external], "frozen": [scalar], "has_data_file": True}, {}),
    ):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "seed.json")
            source.write_text(json.dumps({"version": 2, "parameters": parameters, **rest}))
            subprocess.run(["flatc", "--binary", "-o", folder, schema, source], check=True)
            yield source.with_suffix(".bin").read_bytes()


def safetensors_seeds():
    for tensors in (
        {"w": np.ones((2, 3), np.float32)},
        {"scalar": np.array(1, np.int64), "empty": np.ones((0, 2)), "é": np.ones(3, np.float16)},
    ):
        for metadata in None, {"format": "pt"}:
            content = safetensors.numpy.save(tensors, metadata)
            yield from (content, content[8:])


def trainer_seeds():
    release = HERE.parent / "released" / "275ab18"
    manifest = json.loads((release / "standard" / "manifest.json").read_text())
    del manifest["models"]["step"]
    yield b"{\n" + json.dumps(manifest, separators=(",", ":")).encode()[1:]
    yield (release / "ort" / "trained").read_bytes()
    examples = {"x": np.ones((4, 3), np.float32), "target": np.ones(4, np.int64)}
    for content in (
        (release / "standard" / "trained").read_bytes(),
        (release / "standard" / "checkpoint.safetensors").read_bytes(),
        safetensors.numpy.save(examples),
    ):
        yield from (content, content[8:])


def main(folder):
    models = [seed for seed in pipeline_seeds() if len(seed) <= LARGEST]
    for target, seeds in {
        "pipeline": models,
        "model_loader": loader_seeds(models),
        "ort_checkpoint": ort_checkpoint_seeds(),
        "safetensors": safetensors_seeds(),
        "trainer": trainer_seeds(),
    }.items():
        (folder / target).mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(seeds):
            (folder / target / str(index)).write_bytes(seed)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
