"""Custom gradients in Python, for the model of make_model.py.

python rules.py MODEL.onnx OUTPUT_DIR
"""

import sys

import onnxgrad
from onnxgrad import Backward, Value, artifacts, ops


@onnxgrad.gradient("com.microsoft", "Inverse")
def inverse_grad(n: Backward) -> Value:
    """The inverse of a matrix, an operator that onnxgrad does not know."""
    transposed = ops.Transpose(n.y(), [1, 0])
    return -(transposed @ n.dy() @ transposed)


@onnxgrad.gradient("", "Round")
def straight_through(n: Backward) -> Value:
    """Round is flat, so nothing before it would train. This treats it as the identity."""
    return n.dy()


if __name__ == "__main__":
    model, directory = sys.argv[1:]
    report = artifacts.generate_artifacts(
        model,
        loss=artifacts.LossType.MSELoss,
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=directory,
        target="standard",
    )
    print(report, end="")
