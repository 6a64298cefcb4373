"""What onnxgrad raises and warns of. Each message names the cause and the remedy."""


class Error(RuntimeError):
    """The base of all of onnxgrad's exceptions."""


class OptionError(Error, ValueError):
    """An option is out of range, or does not go with the others."""


class OptionTypeError(OptionError, TypeError):
    """An argument has the wrong type."""


class UnknownNameError(Error, LookupError):
    """A name or pattern matches nothing."""


class UnknownKeyError(UnknownNameError, KeyError):
    """A checkpoint has no parameter or property of that name."""


class InvalidFileError(Error, ValueError):
    """A file is no ONNX model, or is damaged."""


class ModelError(Error, ValueError):
    """The model is invalid, or cannot be trained as asked."""


class GradientError(Error):
    """A gradient rule is missing or wrong."""


class LimitError(Error):
    """The model exceeds one of onnxgrad's limits."""


class FileAccessError(Error, OSError):
    """A file cannot be read or written."""


class CheckpointWarning(UserWarning):
    """A checkpoint was accepted, but some of it has no effect."""


class GenerationWarning(UserWarning):
    """The artifacts were made, but may not be what was meant."""


class TrainingWarning(UserWarning):
    """A step was skipped."""
