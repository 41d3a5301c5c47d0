"""Running a model in onnxruntime, as it is written: with the runtime's own rewrites turned off."""

import contextlib
import ctypes
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxpass import storage
from onnxpass.errors import InputError, one_line
from onnxpass.lazy import require_package
from onnxpass.measure.compare import Array
from onnxpass.measure.settings import Feeds, FilePath

ModelOrPath = ir.Model | FilePath

_CPU = "CPUExecutionProvider"
_FATAL_ONLY = 4
# The types that onnxruntime does not convert to and from numpy.
_NON_NUMPY_DTYPE = re.compile(r"tensor\((bfloat16|float[48]\w+|u?int[24])\)", re.IGNORECASE)
# Error codes and places in onnxruntime's own source.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|/\S+\.(?:cc|h):\d+ .*?\)(?: const)? "
)


class RuntimeFailure(InputError):
    """onnxruntime could not load a model (`is_at_load`), or not run it on these inputs."""

    lacks_kernel = False
    is_at_load = False


class Session:
    """A loaded model. Get one from `Runtime.open`."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._outputs = [output.name for output in session.get_outputs()]
        declared = (*session.get_inputs(), *session.get_outputs())
        self._has_non_numpy_dtypes = any(_NON_NUMPY_DTYPE.search(value.type) for value in declared)

    def run(self, feeds: Feeds) -> dict[str, Any]:
        """Return the outputs by name: arrays, or lists and dicts for ONNX's sequences and maps."""
        with _as_runtime_failure():
            if self._has_non_numpy_dtypes:
                values = {name: _to_ort(array) for name, array in feeds.items()}
                results = map(_from_ort, self._session.run_with_ort_values(self._outputs, values))
            else:
                results = self._session.run(self._outputs, dict(feeds))
            return dict(zip(self._outputs, results, strict=True))

    def end_profiling(self) -> Path:
        """Stop the profiler, and return the file of its trace. Later runs are not slowed by it."""
        return Path(self._session.end_profiling())

    def close(self) -> None:
        self._session = None


class Runtime:
    """onnxruntime, with a provider and libraries of custom ops. Bad ones are refused at once."""

    def __init__(self, provider: str | None = None, custom_ops: Iterable[FilePath] | FilePath = ()) -> None:
        require_package("onnxruntime", extra="verify", purpose="running a model")
        self._provider = _find_provider(provider) if provider else _CPU
        libraries = [custom_ops] if isinstance(custom_ops, str | os.PathLike) else custom_ops
        self._libraries = [Path(library).absolute() for library in libraries]
        self.is_cpu = self._provider == _CPU
        self._options()  # It refuses a bad library.

    def open(self, model: ModelOrPath) -> contextlib.AbstractContextManager[Session]:
        """Make the model ready to run until the end of the block. A subclass may load it in pieces."""
        return self.load(model)

    @contextlib.contextmanager
    def load(self, model: ModelOrPath) -> Iterator[Session]:
        """Load the whole model, and free it at the end of the block."""
        with contextlib.ExitStack() as stack:
            if not isinstance(model, ir.Model):
                try:
                    session = self._load(model)
                except RuntimeFailure as error:
                    # onnxruntime refuses some links to data files that storage accepts.
                    if "external" not in str(error).lower():
                        raise
                    model = storage.load(model)
            if isinstance(model, ir.Model):
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxpass-"))
                staged = Path(folder, "model.onnx")
                storage.save(model, staged, external_data=True)
                session = self._load(staged)
            del model
            yield stack.enter_context(contextlib.closing(session))

    def run(self, model: ModelOrPath, feeds_list: Iterable[Feeds]) -> list[dict[str, Any]]:
        """Return the model's outputs for each set of inputs."""
        with self.open(model) as session:
            return [session.run(feeds) for feeds in feeds_list]

    def _load(self, path: FilePath) -> Session:
        import onnxruntime

        options = self._options()
        options.add_session_config_entry("session.load_model_format", "ONNX")
        with _as_runtime_failure(is_at_load=True):
            session = onnxruntime.InferenceSession(
                os.fspath(path), options, list(dict.fromkeys((self._provider, _CPU))), enable_fallback=False
            )
        if self._provider not in session.get_providers():
            raise InputError(f"onnxruntime could not start {self._provider}; check its libraries and drivers")
        return Session(session)

    def configure(self, options: Any) -> None:
        """Set a session's options, so that it runs the model as written and in little memory."""
        import onnxruntime

        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # In the file's order. The default one may prepare every weight before it uses the first.
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_mem_pattern = False
        options.enable_cpu_mem_arena = False  # A result would keep the whole arena alive.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.disable_prepacking", "1")  # It copies every weight.

    def _options(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        self.configure(options)
        for library in self._libraries:
            try:
                options.register_custom_ops_library(str(library))
            except Exception as error:  # Only onnxruntime's code runs here.
                why = _message(error) if library.is_file() else "there is no such file"
                raise InputError(
                    f"--custom-ops takes a library of onnxruntime ops, not {library}: {why}"
                ) from None
        return options


def known_ops() -> set[tuple[str, str]]:
    """Return the domain and op type of each op that ONNX or onnxruntime defines."""
    from onnxruntime.capi import onnxruntime_pybind11_state as bindings

    schemas = (*onnx.defs.get_all_schemas(), *getattr(bindings, "get_all_operator_schema", list)())
    return {(schema.domain, schema.name) for schema in schemas}


def _find_provider(name: str) -> str:
    import onnxruntime

    available: list[str] = onnxruntime.get_available_providers()
    for provider in available:
        if provider.lower() in (name.lower(), f"{name}ExecutionProvider".lower()):
            return provider
    raise InputError(f"this onnxruntime has no provider {name!r}; choose from {', '.join(available)}")


@contextlib.contextmanager
def _as_runtime_failure(*, is_at_load: bool = False) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no narrower base.
        from onnxruntime.capi import onnxruntime_pybind11_state as errors

        failure = RuntimeFailure(_message(error))
        failure.lacks_kernel = isinstance(error, errors.NotImplemented)
        failure.is_at_load = is_at_load
        raise failure from None


def _message(error: Exception) -> str:
    return one_line(Exception(_NOISE.sub("", str(error))))


def _to_ort(array: Array) -> Any:
    from onnxruntime import OrtValue

    array = np.asarray(array, order="C")
    if array.dtype.isbuiltin == 1:
        return OrtValue.ortvalue_from_numpy(array)
    bits = array.view(f"u{array.itemsize}")
    return OrtValue.ortvalue_from_numpy_with_onnx_type(bits, int(ir.DataType.from_numpy(array.dtype)))


def _from_ort(value: Any) -> Array:
    if not value.is_tensor():
        raise TypeError("onnxruntime cannot return a sequence beside bfloat16 or narrower tensors")
    if not _NON_NUMPY_DTYPE.search(value.data_type()):
        return np.asarray(value.numpy())
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    proto = onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw)
    return ir.serde.deserialize_tensor(proto).numpy()
