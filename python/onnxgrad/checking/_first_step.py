"""What a decoder takes at its first step, besides the inputs of artifacts without a cache."""

import numpy as np
import onnx

from onnxgrad.checking._graph import Array, Arrays, Graph


def first_step_feeds(forward: Graph, feeds: Arrays) -> Arrays:
    """Only for inputs that `feeds` lacks, and only where their names and shapes tell."""
    tokens = next((feeds[name] for name in ("input_ids", "inputs_embeds") if name in feeds), None)
    if tokens is None:
        return {}
    arrays = {
        name: _first_value(forward, name, *tokens.shape[:2])
        for name in forward.inputs.keys() - feeds.keys()
    }
    return {
        name: array.astype(onnx.helper.tensor_dtype_to_np_dtype(forward.types[name]))
        for name, array in arrays.items()
        if array is not None
    }


def _first_value(forward: Graph, name: str, batch: int, length: int) -> Array | None:
    dims = forward.dims(name)
    if name in ("position_ids", "cache_position"):
        return np.broadcast_to(np.arange(length), (batch, length)[-len(dims) :])
    if name == "use_cache_branch":
        return np.zeros(1)
    if name.startswith("past") and "conv" in name:
        sizes = [size for size in dims[1:] if isinstance(size, int)]
        return np.zeros((batch, *sizes)) if len(sizes) == 2 else None
    if len(dims) != 4 or not ("past" in name or "cache" in name):
        return None
    heads, size = dims[1], dims[3] if isinstance(dims[3], int) else _head_size(forward, name)
    return np.zeros((batch, heads, 0, size)) if isinstance(heads, int) and size else None


def _head_size(forward: Graph, cache: str) -> int | None:
    """ONNX Runtime GenAI leaves it open, but the attention's result has a fixed width."""
    for node in forward.producers.values():
        heads = next((a.i for a in node.attribute if a.name == "num_heads"), 0)
        if heads and cache in node.input:
            width = (forward.dims(node.output[0]) or [None])[-1]
            return width // heads if isinstance(width, int) else None
    return None
