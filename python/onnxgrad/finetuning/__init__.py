"""`onnxgrad finetune`: from a language model's folder and examples to a folder that replaces it.

It uses only the public API. Its modules need the package's extra `finetune`.
"""
