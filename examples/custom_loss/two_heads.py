"""Writes a model with two outputs. The files beside this one each give it the same loss:

    cross_entropy(scores, labels) + 0.1 * mean(confidence * |depth - true_depth|)

python two_heads.py MODEL.onnx
"""

import sys

import onnx.parser

MODEL = """
<ir_version: 8, opset_import: ["": 17]>
two_heads (float[batch, 2] x) => (float[batch, 3] scores, float[batch, 1] depth)
<
  float[2, 2] trunk = {0.7, -0.4, 0.2, 0.9},
  float[2, 3] classifier = {0.5, -0.8, 0.1, -0.3, 0.6, 1.1},
  float[2, 1] regressor = {1.2, -0.7}
>
{
  mixed = MatMul (x, trunk)
  features = Tanh (mixed)
  scores = MatMul (features, classifier)
  depth = MatMul (features, regressor)
}
"""

if __name__ == "__main__":
    onnx.save(onnx.parser.parse_model(MODEL), sys.argv[1])
