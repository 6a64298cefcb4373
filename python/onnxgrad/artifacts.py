"""Takes the place of onnxruntime.training.artifacts."""

import enum
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Literal

import onnx

from onnxgrad import _core, _ort_format, gradients
from onnxgrad._arguments import StrPath, as_list, as_model, as_path, assign, choice, wrong_type
from onnxgrad.errors import FileAccessError, GenerationWarning, OptionError

__all__ = ["LossType", "OptimType", "generate_artifacts"]


class LossType(enum.Enum):
    MSELoss = 1
    CrossEntropyLoss = 2
    BCEWithLogitsLoss = 3
    L1Loss = 4
    CausalLMLoss = 5


class OptimType(enum.Enum):
    AdamW = 1
    SGD = 2


_LOSS_SPELLINGS = {
    None: "none",
    LossType.MSELoss: "mse",
    LossType.CrossEntropyLoss: "cross-entropy",
    LossType.BCEWithLogitsLoss: "bce-with-logits",
    LossType.L1Loss: "l1",
    LossType.CausalLMLoss: "causal-lm",
}
_OPTIMIZER_SPELLINGS = {None: "none", OptimType.AdamW: "adamw", OptimType.SGD: "sgd"}


def generate_artifacts(
    model: onnx.ModelProto | StrPath,
    requires_grad: Iterable[str] | None = None,
    frozen_params: Iterable[str] | None = None,
    loss: LossType | StrPath | None = None,
    optimizer: OptimType | str | None = None,
    artifact_directory: StrPath | None = None,
    prefix: str = "",
    ort_format: bool = False,
    custom_op_library: StrPath | None = None,
    additional_output_names: Iterable[str] | None = None,
    nominal_checkpoint: bool = False,
    loss_input_names: Iterable[str] | None = None,
    *,
    target: Literal["ort", "standard"] = "ort",
    class_axis: int | None = None,
    ignore_index: int | None = None,
    label_smoothing: float | None = None,
    reduction: Literal["mean", "sum"] | None = None,
    betas: tuple[float, float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
    adamw_mode: Literal["onnxblock", "torch"] | None = None,
    momentum: float | None = None,
    clip_grad_norm: float | None = None,
    custom_grads: StrPath | Iterable[StrPath] | None = None,
    stop_gradient: Iterable[str] | None = None,
    dim: Mapping[str, int] | None = None,
    opset: int | None = None,
    lora: Iterable[str] | None = None,
    lora_rank: int | None = None,
    lora_alpha: float | None = None,
    seed: int | None = None,
    recompute: bool = False,
    step_model: bool = False,
    no_fuse: bool = False,
    dry_run: bool = False,
) -> _core.Report:
    """Writes the training, eval and optimizer models, the checkpoint and the manifest.

    The keyword-only arguments are the options of `generate-artifacts`; see docs/cli.md.

    Args:
        model: A ModelProto that holds its weights, or the path of a model. It is not changed.
        requires_grad: Names, globs or "@FILE" of what to train. None trains every parameter.
        frozen_params: The same for what not to train. An entry that matches nothing only warns.
        loss: A LossType, a spelling such as "causal-lm", or the path of an ONNX model. With None,
            the model's first output is the loss.
        optimizer: An OptimType, "adamw" or "sgd". With None, no optimizer model is written.
        artifact_directory: Where to write; by default the working directory.
        prefix: Goes before each file name.
        ort_format: Also converts each model to .ort, with the installed onnxruntime.
        custom_op_library: Kernels that the conversion to .ort needs. Gradients need none.
        additional_output_names: Tensors to return after the loss.
        nominal_checkpoint: Also writes a checkpoint without the weights' data.
        loss_input_names: The tensor that the loss reads, and optionally its target.

    Returns:
        The report, whose str() is what the CLI prints.

    Raises:
        onnxgrad.Error: One of the subclasses in onnxgrad.errors.
    """
    if optimizer is None or isinstance(optimizer, OptimType):
        optimizer = _OPTIMIZER_SPELLINGS[optimizer]
    if isinstance(custom_grads, str | os.PathLike):
        custom_grads = [custom_grads]
    if dim is not None and not isinstance(dim, Mapping):
        raise wrong_type("dim", 'a mapping such as {"batch": 8}', dim)
    directory = as_path(
        "artifact_directory", "." if artifact_directory is None else artifact_directory
    )

    options = _core.Options()
    _choose_loss(options, loss)
    assign(
        options,
        requires_grad=as_list("requires_grad", requires_grad),
        frozen_params=as_list("frozen_params", frozen_params),
        allow_unknown_frozen=True,
        optimizer=choice("optimizer", optimizer, _core.OPTIMIZERS),
        artifact_directory=directory,
        prefix=prefix,
        additional_output_names=as_list("additional_output_names", additional_output_names),
        nominal_checkpoint=nominal_checkpoint,
        loss_input_names=as_list("loss_input_names", loss_input_names),
        target=choice("target", target, _core.TARGETS),
        class_axis=class_axis,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=choice("reduction", reduction, _core.REDUCTIONS),
        betas=betas,
        eps=eps,
        weight_decay=weight_decay,
        adamw_mode=choice("adamw_mode", adamw_mode, _core.ADAMW_MODES),
        momentum=momentum,
        clip_grad_norm=clip_grad_norm,
        custom_grads=as_list("custom_grads", custom_grads),
        stop_gradient=as_list("stop_gradient", stop_gradient),
        dim=None if dim is None else dict(dim),
        opset=opset,
        lora=as_list("lora", lora),
        lora_rank=lora_rank,
        lora_alpha=lora_alpha,
        seed=seed,
        recompute=recompute,
        step_model=step_model,
        no_fuse=no_fuse,
        dry_run=dry_run,
    )
    library = None if custom_op_library is None else as_path("custom_op_library", custom_op_library)
    if library is not None and not os.path.isfile(library):
        raise FileAccessError(f"the custom_op_library {str(library)!r} is no file")
    if ort_format:
        _ort_format.require_runtime(target)

    source = as_model(model)
    rules = gradients.registered_rules()
    if isinstance(source, bytes):
        report = _core.generate_from_bytes(source, options, rules, None, None, None)
    else:
        report = _core.generate_from_file(source, options, rules, None, None)

    if ort_format and not dry_run:
        for file in report.files:
            if file.name.endswith(".onnx"):
                _ort_format.convert(directory / file.name, library)
    for warning in report.warnings:
        warnings.warn(warning, GenerationWarning, stacklevel=2)
    return report


def _choose_loss(options: _core.Options, loss: LossType | StrPath | None) -> None:
    if loss is None or isinstance(loss, LossType):
        loss = _LOSS_SPELLINGS[loss]
    if isinstance(loss, str) and loss in _core.LOSSES:
        assign(options, loss=_core.LOSSES[loss])
        return
    path = as_path("loss", loss, "a LossType, its spelling or a path")
    if not os.path.exists(path):
        spellings = ", ".join(map(repr, _core.LOSSES))
        raise OptionError(f"the loss {str(path)!r} is neither a file nor one of {spellings}")
    assign(options, loss_model=path)
