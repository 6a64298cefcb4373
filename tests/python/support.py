"""Builds small models and arrays."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

NEWEST_RUNNABLE_OPSET = 28  # The newest that onnxruntime loads.


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)


def uniform(low, high, *shape, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape), np.float32)


def build_model(graph, weights=None, *, opset=21, functions=""):
    """A model from the ONNX text of a graph, with `weights` (name: array) as initializers.

    The domains com.microsoft and local are imported where the text uses them.
    """
    imports = [f'"": {opset}']
    imports += [f'"{name}": 1' for name in ("com.microsoft", "local") if f"{name}." in graph]
    ir_version = max(8, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    header = f"<ir_version: {ir_version}, opset_import: [{', '.join(imports)}]>"
    model = onnx.parser.parse_model(f"{header}\n{graph}\n{functions}")
    for name, array in (weights or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model
