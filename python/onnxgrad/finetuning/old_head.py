"""Reads the last layer of a classifier, so that a new head can keep its classes."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from onnxgrad.errors import ModelError
from onnxgrad.finetuning.source import Source
from onnxgrad.manifest import read_manifest

_REMEDY = "Give --classes replace, with examples of all classes."


def read_old_head(source: Source, artifacts: Path, width: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The weight, as [classes, width], and the bias of the layer that the new head replaces.

    That layer is run on the unit vectors, which works however it is stored or quantized.
    """
    head = read_manifest(artifacts / "manifest.json").head
    model, features = onnx.load(source.model, load_external_data=False), str(head["input"])
    needed, nodes = {"logits"}, []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output) - {features}:
            nodes.append(node)
            needed.update(node.input)
    if features == "logits" or "input_scale" in head or needed & source.outline.inputs.keys():
        raise ModelError(f"the model's classes do not come from a plain last layer. {_REMEDY}")
    weights = [tensor for tensor in model.graph.initializer if tensor.name in needed]
    for tensor in filter(onnx.external_data_helper.uses_external_data, weights):
        array = onnx.numpy_helper.to_array(tensor, str(source.model.parent))
        tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    is_half = any(tensor.data_type == onnx.TensorProto.FLOAT16 for tensor in weights)
    probes = np.eye(width + 1, width, dtype=np.float16 if is_half else np.float32)
    element_type = onnx.helper.np_dtype_to_tensor_dtype(probes.dtype)
    given = onnx.helper.make_tensor_value_info(features, element_type, None)
    scores = onnx.helper.make_empty_tensor_value_info("logits")
    model.graph.CopyFrom(onnx.helper.make_graph(nodes[::-1], "head", [given], [scores], weights))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    shape = (1,) * (len(source.main_output[1]) - 2) + probes.shape
    rows = session.run(None, {features: probes.reshape(shape)})[0].reshape(width + 1, -1)
    return (rows[:-1].astype(np.float32) - rows[-1]).T, rows[-1]
