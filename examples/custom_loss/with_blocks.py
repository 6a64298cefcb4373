"""The loss of two_heads.py as a block, in the manner of ONNX Runtime's onnxblock.

python with_blocks.py MODEL.onnx OUTPUT_DIR
"""

import sys

from onnxgrad import artifacts, onnxblock
from onnxgrad.onnxblock import blocks, loss


class TwoHeadLoss(onnxblock.Block):
    def build(self, scores: str, depth: str) -> str:
        classification = loss.CrossEntropyLoss()(scores, "labels")
        errors = loss.L1Loss(reduction="none")(depth, "true_depth")
        weighted = blocks.Mul()(blocks.InputLike(depth)("confidence"), errors)
        regression = blocks.Mul()(blocks.Constant(0.1)(), blocks.ReduceMean(False)(weighted))
        total: str = blocks.Add()(classification, regression)
        return total


if __name__ == "__main__":
    model, directory = sys.argv[1:]
    report = artifacts.generate_artifacts(
        model,
        loss=TwoHeadLoss(),
        optimizer=onnxblock.optim.AdamW(),
        artifact_directory=directory,
        target="standard",
    )
    print(report, end="")
