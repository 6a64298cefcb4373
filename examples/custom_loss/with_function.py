"""The loss of two_heads.py as a Python function.

python with_function.py MODEL.onnx OUTPUT_DIR
"""

import sys

from onnxgrad import Forward, Value, artifacts, ops


def loss(model: Forward) -> Value:
    scores, depth = model.outputs()
    classification = ops.CrossEntropyLoss(scores, model.LabelsFor("labels", scores))
    errors = ops.L1Loss(depth, model.InputLike("true_depth", depth), reduction="none")
    return classification + 0.1 * ops.MeanAll(model.InputLike("confidence", depth) * errors)


if __name__ == "__main__":
    model, directory = sys.argv[1:]
    report = artifacts.generate_artifacts(
        model, loss=loss, optimizer="adamw", artifact_directory=directory, target="standard"
    )
    print(report, end="")
