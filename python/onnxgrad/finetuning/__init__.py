"""`onnxgrad finetune`: from a model's folder and examples to a folder that replaces it.

`loop` is the training loop, and needs only onnxruntime. `run.finetune` is the command, and
`task.Task` what it knows of a task; those need the package's extra `finetune`.
"""
