"""Writes a model that needs two custom gradients: y = x @ round(weight) @ inverse(mixing).

python make_model.py MODEL.onnx
"""

import sys

import onnx.parser

# Only the model can tell the type of an unknown operator's output, so it declares `unmixing`.
MODEL = """
<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>
quantized_unmixer (float[batch, 3] x) => (float[batch, 2] y)
<
  float[3, 2] weight = {0.8, -1.3, 2.2, 0.4, -0.6, 1.9},
  float[2, 2] mixing = {2.0, 0.5, -0.3, 1.5},
  float[2, 2] unmixing
>
{
  quantized = Round (weight)
  mixed = MatMul (x, quantized)
  unmixing = com.microsoft.Inverse (mixing)
  y = MatMul (mixed, unmixing)
}
"""

if __name__ == "__main__":
    onnx.save(onnx.parser.parse_model(MODEL), sys.argv[1])
