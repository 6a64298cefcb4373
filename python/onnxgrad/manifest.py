"""Reads the manifest of a set of artifacts."""

from onnxgrad import _core
from onnxgrad._arguments import StrPath, as_path


def read_manifest(path: StrPath) -> _core.Manifest:
    """`path` is the manifest.json. docs/artifacts.md describes its fields."""
    return _core.read_manifest(as_path("path", path))
