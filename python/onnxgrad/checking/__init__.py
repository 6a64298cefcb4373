"""Checks artifacts and models by running them on onnxruntime; see docs/checking.md.

These checks see only the files. They share no graph logic with the generator, so that its faults
cannot cancel out.
"""

from onnxgrad.checking._compare import compare
from onnxgrad.checking._results import Check, Comparison, Divergence, Pair, Verdict, Verification
from onnxgrad.checking._verify import verify

__all__ = [
    "Check",
    "Comparison",
    "Divergence",
    "Pair",
    "Verdict",
    "Verification",
    "compare",
    "verify",
]
