"""Sessions of stock onnxruntime for the models of either target, and their bindings."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import InferenceSession, OrtValue, SessionOptions

from onnxgrad import _core
from onnxgrad.api._buffer import CPU, Array, Buffer, Device, owning_value
from onnxgrad.api._sources import ModelSource, with_data_from
from onnxgrad.errors import Error, ModelError, OptionError, OptionTypeError

Provider = str | tuple[str, Mapping[str, Any]]

_CPU_PROVIDER = "CPUExecutionProvider"
_WEBGPU_PROVIDER = "WebGpuExecutionProvider"
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_SHARED_ALLOCATORS = "session.use_env_allocators"
_DATA_FOLDER_SINCE = (1, 21)
_VERSION = tuple(map(int, onnxruntime.__version__.split(".")[:2]))
_ORT_VALUES = (OrtValue, onnxruntime.capi.onnxruntime_pybind11_state.OrtValue)


def default_options(providers: Sequence[Provider]) -> SessionOptions:
    options = SessionOptions()
    # The planned block would come on top of what the first run took, which doubles the peak. And a
    # buffer that is to be reused would wait from the forward pass to the backward pass.
    options.enable_mem_pattern = options.enable_mem_reuse = False
    # The sessions take turns, so the optimizer's temporaries fit where the activations were.
    if _stays_on_cpu(providers):
        options.add_session_config_entry(_SHARED_ALLOCATORS, "1")
    return options


def renew_shared_arena() -> None:
    """Later sessions get a new arena. The old one is freed with the last session that uses it."""
    kind, memory = onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, onnxruntime.OrtMemType.DEFAULT
    with contextlib.suppress(RuntimeError):  # Older versions keep the first.
        info = onnxruntime.OrtMemoryInfo("Cpu", kind, 0, memory)
        onnxruntime.create_and_register_allocator(info, None)


def providers_for(device: Device) -> list[Provider]:
    if device == CPU:
        return [_CPU_PROVIDER]
    return [("CUDAExecutionProvider", {"device_id": device.number}), _CPU_PROVIDER]


def _names(providers: Sequence[Provider]) -> list[str]:
    return [provider if isinstance(provider, str) else provider[0] for provider in providers]


def _stays_on_cpu(providers: Sequence[Provider]) -> bool:
    return set(_names(providers)) == {_CPU_PROVIDER}


def check_providers(providers: Sequence[Provider]) -> None:
    available = onnxruntime.get_available_providers()
    for name in _names(providers):
        if name not in available:
            raise OptionError(
                f"this onnxruntime has no {name}, only {', '.join(available)}. Install a build "
                "that has it, or choose another device or provider."
            )


def open_session(
    model: ModelSource,
    options: SessionOptions | None,
    providers: Sequence[Provider],
    trainable: Sequence[tuple[str, _core.Type]] = (),
    predicts: bool = False,
    recomputes: bool = False,
) -> InferenceSession:
    """Converts a model of target `ort` on the way; its optimizer model needs `trainable`."""
    label = repr(str(model)) if isinstance(model, Path) else "the model"
    is_users, data_folder = options is not None, None
    options = options or default_options(providers)
    if _WEBGPU_PROVIDER in _names(providers) and _config_entry(options, _SHARED_ALLOCATORS) == "1":
        raise OptionError(
            f"with {_SHARED_ALLOCATORS}, {_WEBGPU_PROVIDER} computes wrong values. Take that "
            "entry out of session_options."
        )
    if converted := _core.convert_to_standard(model, trainable, predicts):
        model, data_folder = converted
        if data_folder is not None and _VERSION < _DATA_FOLDER_SINCE:
            model, data_folder = with_data_from(data_folder, model), None
    for switch in _core.SESSION_SWITCHES + [_core.RECOMPUTE_SWITCH] * recomputes:
        if _config_entry(options, switch) is None:
            options.add_session_config_entry(switch, "1")
    try:
        with _reading_data_from(data_folder, options, restore=is_users):
            session = InferenceSession(
                model,
                options,
                providers=providers,
                # The models of version 0.1 do not protect their Dropout nodes themselves.
                disabled_optimizers=["EliminateDropout"],
            )
    except Exception as error:  # onnxruntime's exceptions have no common base.
        raise ModelError(
            f"onnxruntime cannot load {label}: {error}\nRegister custom operators in "
            "`session_options`. If the operator is one of onnxruntime-training's, generate the "
            "artifacts again with onnxgrad."
        ) from error
    # onnxruntime falls back to the CPU, with no more than a line in its log.
    session.disable_fallback()
    if failed := [name for name in _names(providers) if name not in session.get_providers()]:
        raise OptionError(
            f"{failed[0]} failed to start; onnxruntime's log above says why. Install the driver "
            "and libraries that it needs and check its options, or choose another device or "
            "provider."
        )
    return session


def metadata_of(session: InferenceSession, key: str) -> str:
    return str(session.get_modelmeta().custom_metadata_map.get(key, ""))


def signature_of(session: InferenceSession, stored: set[str]) -> _core.Signature:
    """The roles of the session's inputs and outputs. `stored` names the checkpoint's tensors."""
    return _core.assign_roles(
        metadata_of(session, _core.ROLES_KEY),
        stored,
        [value.name for value in session.get_inputs()],
        [value.name for value in session.get_outputs()],
    )


def _config_entry(options: SessionOptions, key: str) -> str | None:
    with contextlib.suppress(RuntimeError):
        return str(options.get_session_config_entry(key))
    return None


@contextlib.contextmanager
def _reading_data_from(
    folder: Path | None, options: SessionOptions, restore: bool
) -> Iterator[None]:
    """The user's options may serve another model next. Restoring them logs a warning."""
    if folder is None:
        yield
        return
    before = _config_entry(options, _DATA_FOLDER) or ""
    options.add_session_config_entry(_DATA_FOLDER, str(folder))
    try:
        yield
    finally:
        if restore:
            options.add_session_config_entry(_DATA_FOLDER, before)


class BoundModel:
    """A session whose state goes in and comes out through buffers. The rest is the user's."""

    def __init__(
        self, session: InferenceSession, reads: Mapping[str, Buffer], writes: Mapping[str, Buffer]
    ) -> None:
        self._session, self._reads, self._writes = session, reads, writes
        self._inputs = [value for value in session.get_inputs() if value.name not in reads]
        outputs = [value for value in session.get_outputs() if value.name not in writes]
        self.input_names: list[str] = [value.name for value in self._inputs]
        self.output_names: list[str] = [value.name for value in outputs]
        self._is_bindable = all(
            value.type.startswith("tensor(") and value.type != "tensor(string)"
            for value in (*self._inputs, *outputs)
        )
        # For other providers, binding copies a tensor to where they want it, and that goes stale.
        self._stays_bound = session.get_providers() == [_CPU_PROVIDER]
        self._binding = session.io_binding()
        self._bind_reads()
        for name in self.output_names:
            self._binding.bind_output(name)
        for name, buffer in writes.items():
            self._binding.bind_ortvalue_output(name, buffer.value)

    def in_order(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> Sequence[Any]:
        """The inputs for `run`, of which the last may be given by name."""
        if not named:
            return inputs
        rest = self.input_names[len(inputs) :]
        if named.keys() != set(rest):
            faults = [f"{name!r} is missing" for name in rest if name not in named]
            faults += [
                f"{name!r} is {'given twice' if name in self.input_names else 'unknown'}"
                for name in named
                if name not in rest
            ]
            raise OptionTypeError(f"the model takes {self.input_names}, but {', '.join(faults)}.")
        return [*inputs, *(named[name] for name in rest)]

    def run(self, inputs: Sequence[Any] = ()) -> list[Any]:
        """The user's outputs: OrtValues if all inputs are, and else arrays."""
        if len(inputs) != len(self._inputs):
            raise OptionTypeError(
                f"the model takes {len(self._inputs)} inputs but got {len(inputs)}. Pass "
                f"{self.input_names} in this order; if that lists weights, the checkpoint belongs "
                "to other artifacts."
            )
        try:
            return self._run_bound(inputs) if self._is_bindable else self._run_unbound(inputs)
        except Exception as error:  # onnxruntime's exceptions have no common base.
            described = "".join(
                f"\n  {value.name}: {value.type}{value.shape}, given {_describe(given)}"
                for value, given in zip(self._inputs, inputs)
            )
            raise Error(f"{error}\nThe inputs:{described}" if inputs else str(error)) from error

    def _bind_reads(self) -> None:
        for name, buffer in self._reads.items():
            self._binding.bind_ortvalue_input(name, buffer.value)

    def _run_bound(self, inputs: Sequence[Any]) -> list[Any]:
        binding = self._binding
        if not self._stays_bound:
            self._bind_reads()
        arrays = []  # The binding only borrows them.
        for name, declared, given in zip(self.input_names, self._inputs, inputs):
            if isinstance(given, _ORT_VALUES):
                wrapped = given if isinstance(given, OrtValue) else OrtValue(given)
                binding.bind_ortvalue_input(name, wrapped)
            else:
                arrays.append(_as_array(given, declared.type))
                binding.bind_cpu_input(name, arrays[-1])
        # Without this, the run would write into the results of the last, which the user may hold.
        for name in self.output_names:
            binding.bind_output(name)
        self._session.run_with_iobinding(binding)
        if not self.output_names:
            return []
        values = binding.get_outputs_as_ortvaluevector()
        # An output that is an input or a weight shares that one's memory, so each is copied.
        outputs = [np.array(values[index].numpy()) for index in range(len(self.output_names))]
        return [owning_value(array) for array in outputs] if inputs and not arrays else outputs

    def _run_unbound(self, inputs: Sequence[Any]) -> list[Any]:
        """For strings and sequences, which onnxruntime cannot bind."""
        feeds = {name: buffer.value for name, buffer in self._reads.items()}
        feeds.update(zip(self.input_names, inputs))
        results = self._session.run([*self.output_names, *self._writes], feeds)
        for buffer, array in zip(self._writes.values(), results[len(self.output_names) :]):
            buffer.write(array)
        return copy.deepcopy(list(results[: len(self.output_names)]))


def _as_array(given: Any, declared: str) -> Array:
    """Contiguous and in native byte order. Python's numbers take a float input's type."""
    if isinstance(given, list | tuple | float) and declared == "tensor(float)":
        return np.asarray(given, np.float32)
    array = np.asarray(given)
    return np.asarray(array, array.dtype.newbyteorder("="), order="C")


def _describe(given: Any) -> str:
    if isinstance(given, _ORT_VALUES) and given.is_tensor():
        return f"{given.data_type()}{given.shape()}"
    if hasattr(given, "dtype") and hasattr(given, "shape"):
        return f"{given.dtype}{list(given.shape)}"
    return f"a {type(given).__name__}"
