"""Counts the dims that onnxgrad and ONNX Runtime's SymbolicShapeInference resolve.

    python benchmarks/count_shapes.py MODEL.onnx...

Both start without the model's value_info. The dims are those of the node outputs in the main
graph. One is resolved if it is a number, or an expression of the names that the inputs declare.
"""

import argparse
import re
from pathlib import Path

import onnx
from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

import onnxgrad

WORD = re.compile(r"[A-Za-z_]\w*")
FUNCTIONS = {"min", "max", "Min", "Max", "floor", "ceiling", "Mod"}

Shapes = dict[str, list[onnx.TensorShapeProto.Dimension]]


def shapes_of(model: onnx.ModelProto) -> Shapes:
    # Constant nodes are left out, since ONNX Runtime's tool treats them as initializers.
    computed = {name for n in model.graph.node if n.op_type != "Constant" for name in n.output}
    values = (*model.graph.value_info, *model.graph.output)
    return {v.name: list(v.type.tensor_type.shape.dim) for v in values if v.name in computed}


def runtime_shapes(model: onnx.ModelProto) -> tuple[Shapes, bool]:
    """What the tool found with auto_merge, its most permissive, and whether it got to the end."""
    tool = SymbolicShapeInference(2**31 - 1, True, False, 0)
    tool._preprocess(model)
    try:
        finished = False
        while tool.run_:
            finished = tool._infer_impl()
    except Exception:  # It fails with errors of every kind; what it has by then still counts.
        finished = False
    tool._update_output_from_vi()
    return shapes_of(tool.out_mp_), finished


def count_resolved(shapes: Shapes, names: set[str]) -> int:
    return sum(
        dim.HasField("dim_value")
        or (dim.dim_param != "" and set(WORD.findall(dim.dim_param)) <= names | FUNCTIONS)
        for shape in shapes.values()
        for dim in shape
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    print("| Model | Dims | onnxgrad | ONNX Runtime | Its run |\n|---|---|---|---|---|")
    for path in parser.parse_args().models:
        model = onnx.load(path)
        del model.graph.value_info[:]
        for output in model.graph.output:
            output.type.tensor_type.ClearField("shape")
        declared = (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim)
        names = {name for dim in declared for name in WORD.findall(dim.dim_param)}
        ours = shapes_of(onnxgrad.infer_shapes(model))
        theirs, finished = runtime_shapes(model)
        print(
            f"| {path} | {sum(map(len, ours.values()))} | {count_resolved(ours, names)} "
            f"| {count_resolved(theirs, names)} | {'finished' if finished else 'gave up'} |"
        )


if __name__ == "__main__":
    main()
