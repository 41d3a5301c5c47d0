"""Reading the inputs and the sizes that the user gives, and checking them against the model."""

import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean, one_line
from onnxpass.measure.compare import Array, is_float
from onnxpass.measure.interface import Axis, Interface, Port
from onnxpass.measure.settings import FilePath, Inputs


def read_dims(dims: Mapping[str, int], interface: Interface) -> dict[Axis, int]:
    """Return the size of each axis that `dims` names, by its name, by a glob or as `input:position`."""
    pins: dict[Axis, int] = {}
    for label, size in interface.plain_dims(dims).items():
        if not isinstance(size, int | np.integer) or size < 0:
            raise InputError(f"--dim {label} takes a whole number, not {size!r}")
        matches = interface.axes_called(label)
        if not matches:
            known = interface.axis_labels()
            listed = f"the dynamic axes are {', '.join(known[:12])}" if known else "all its axes are fixed"
            raise InputError(
                f"the first model has no input axis {label!r} ({listed}){did_you_mean(label, known)}"
            )
        pins |= dict.fromkeys(matches, int(size))
    return pins


def read_inputs(inputs: Inputs | None, interface: Interface) -> list[dict[str, Any]]:
    """Return the user's sets of inputs in the model's dtypes. What a set leaves out is to be generated."""
    if inputs is None:
        return [{}]
    sets = _as_sets(inputs)
    ports = {port.name: port for port in (*interface.inputs, *interface.defaulted)}
    if unknown := [name for one in sets for name in one if name not in ports]:
        known = ", ".join(port.name for port in interface.inputs[:12])
        hint = did_you_mean(str(unknown[0]), ports)
        raise InputError(f"the first model has no input {unknown[0]!r} (it takes {known}){hint}")
    return [{name: fitted(array, ports[name]) for name, array in one.items()} for one in sets]


def read_npz(path: FilePath) -> dict[str, Array]:
    """Return the arrays of an .npz file. Pickled objects are refused."""
    try:
        with Path(path).open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not an .npz file")
            file.seek(0)
            return dict(np.load(file, allow_pickle=False))
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        why = getattr(error, "strerror", None) or one_line(error)
        raise InputError(
            f"cannot read {os.fspath(path)}: {why}; write it with numpy.savez(FILE, name=array, ...)"
        ) from None


def _as_sets(inputs: Inputs) -> Sequence[Mapping[str, Any]]:
    if isinstance(inputs, str | os.PathLike):
        return [read_npz(inputs)]
    sets = [inputs] if isinstance(inputs, Mapping) else inputs
    if not isinstance(sets, Sequence) or not sets or not all(isinstance(one, Mapping) for one in sets):
        raise InputError(
            "inputs must be the path of an .npz file, a dict of arrays by name, or a list of dicts"
        )
    return sets


def fitted(given: Any, port: Port) -> Any:
    """Return the array in the port's dtype. A wrong shape is refused, and so are integers that do not fit."""
    if not isinstance(port.type, ir.TensorType):
        return given
    dtype = port.type.dtype.numpy()
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {port.name!r} must be a numpy array: {one_line(error)}") from None
    if not port.accepts(array.shape):
        raise InputError(
            f"input {port.name!r} must have the shape {port.shape_text}, not {list(array.shape)}"
        )
    if array.dtype == dtype or (array.dtype == f"V{dtype.itemsize}" and dtype.isbuiltin != 1):
        return array.view(dtype)  # An .npz file forgets the name of bfloat16.
    if (array.dtype.kind in "OSU") == (dtype.kind == "O") and array.dtype.kind != "V":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        if is_float(converted) or np.array_equal(converted, array):
            return converted
    raise InputError(f"input {port.name!r} must be {dtype}, which cannot hold the {array.dtype} values given")
