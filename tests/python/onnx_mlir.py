"""What ONNX-MLIR lists as supported on the CPU, as far as our graphs come near it.

The facts are from its docs/SupportedONNXOps-cpu.md at commit 0205281. An operator that is missing
here counts as unsupported: look it up there before adding it.
"""

import onnx
from model_structure import declared_shape
from onnx import TensorProto

NEWEST_OPSET = 22

# Without a limitation that a float32 model with static shapes could meet.
UNRESTRICTED = """
    Abs Add And ArgMax Clip Concat Constant ConstantOfShape Cos CumSum Div Equal Erf Exp Expand
    Flatten Gather GatherElements GatherND Gemm Greater GreaterOrEqual Identity LayerNormalization
    Less LessOrEqual Log MatMul Max Min Mul Neg Not OneHot Or Range Reciprocal Relu Sigmoid Sign Sin
    Softmax Softplus Sqrt Sub Sum Tanh Tile Transpose Trilu Where Xor
""".split()
FIRST_OPSET = {"Gelu": 20, "IsInf": 20, "IsNaN": 20}
FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)


def unsupported(model):
    """Each use of something that the list lacks, described without the node's name."""
    graph = model.graph
    (opset,) = [entry.version for entry in model.opset_import]
    values = {v.name: v for v in (*graph.input, *graph.value_info, *graph.output)}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    types = {name: value.type.tensor_type.elem_type for name, value in values.items()}
    types |= {name: tensor.data_type for name, tensor in constants.items()}

    found = {f"opset {opset}"} if opset > NEWEST_OPSET else set()
    if not all(isinstance(dim, int) for value in values.values() for dim in declared_shape(value)):
        found.add("a shape that is not static")
    for node in graph.node:
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        inputs = [*node.input, "", "", ""]
        match node.op_type:
            case "Cast":
                pair = types[inputs[0]], attributes["to"]
                fits = all(dtype in FLOATS for dtype in pair)
                if not fits:
                    found.add("Cast from {} to {}".format(*map(TensorProto.DataType.Name, pair)))
                continue
            case "LogSoftmax":
                fits = attributes.get("axis", -1) >= 2
            case "Pad":
                fits = not inputs[3]
            case "Pow":
                fits = all(types[name] in FLOATS for name in node.input)
            case "Reshape":
                fits = not attributes.get("allowzero")
            case "ScatterElements" | "ScatterND":  # A reduction is there for repeated indices.
                fits = attributes.get("reduction", b"none") == b"none"
            case "Shape":
                fits = not attributes
            case "Slice":
                fits = not inputs[3] or inputs[3] in constants
            case op if op.startswith("Reduce"):
                needs_axes = op in ("ReduceSum", "ReduceSumSquare")
                fits = attributes.get("keepdims", 1) == 1 and (inputs[1] or not needs_axes)
            case op:
                fits = op in UNRESTRICTED or opset >= FIRST_OPSET.get(op, opset + 1)
        if not fits:
            found.add(f"{node.op_type} {attributes}")
    return found
