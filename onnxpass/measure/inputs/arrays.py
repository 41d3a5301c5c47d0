"""The values of inputs: read from the user's file, or made from a seed."""

import enum
import os
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean, one_line
from onnxpass.graph.axes import read_position
from onnxpass.measure.compare import Array, is_float
from onnxpass.measure.inputs.interface import Axis, Interface, Port
from onnxpass.measure.inputs.sizes import Plan, Role
from onnxpass.measure.inputs.usage import Kind, Usage
from onnxpass.measure.settings import FilePath, Inputs

_WORDS = np.array(["one", "two words", "Three", "and four more words", "5"], object)


class Style(enum.Enum):
    """What to fill inputs with. The tamer styles are for models that fail, or give NaN, on the first."""

    VARIED = enum.auto()
    POSITIVE = enum.auto()
    ZERO_INTEGERS = enum.auto()


def make_array(
    usage: Usage, shape: tuple[int, ...], plan: Plan, style: Style, rng: np.random.Generator
) -> Array:
    return np.asarray(_values(usage, shape, plan, style, rng)).astype(usage.dtype.numpy())


def _values(usage: Usage, shape: tuple[int, ...], plan: Plan, style: Style, rng: np.random.Generator) -> Any:
    dtype, kind, past = usage.dtype, usage.kind, plan.sizes[Role.PAST]
    if dtype == ir.DataType.STRING:
        return rng.choice(_WORDS, shape)
    if dtype.is_floating_point() or dtype.numpy().kind == "c":
        if kind is Kind.MASK:
            return np.full(shape, len(shape) == 2)  # With more axes it is added to the scores.
        is_signed = style is Style.VARIED and kind is not Kind.FACTOR
        return rng.standard_normal(shape, np.float32) if is_signed else rng.uniform(0.5, 1, shape)
    if style is Style.ZERO_INTEGERS:
        return np.zeros(shape)
    if kind is Kind.POSITIONS:
        positions = (past + np.arange(shape[-1] if shape else 1)) % (usage.rows or 2**31)
        return np.broadcast_to(positions, shape or (1,)).reshape(shape)
    lengths = {
        Kind.LENGTHS: plan.sizes[Role.LENGTH],
        Kind.PAST_LENGTH: past,
        Kind.TOTAL_LENGTH: plan.total,
        Kind.LAST_POSITION: plan.total - 1,
    }
    if kind in lengths:
        return np.full(shape, lengths[kind])
    if kind is Kind.MASK or style is Style.POSITIVE or is_flag(usage):
        return np.ones(shape)
    if dtype == ir.DataType.BOOL or usage.rows:
        return rng.integers(0, usage.rows or 2, shape)
    return rng.integers(0, 256, shape) if dtype == ir.DataType.UINT8 else rng.integers(1, 8, shape)


def is_flag(usage: Usage) -> bool:
    return usage.dtype == ir.DataType.BOOL and usage.port.shape in ((), (1,))


def padded(mask: Array) -> Array:
    """The mask with the last token of its last row masked out."""
    result = mask.copy()
    if mask.size and mask.shape[-1] > 1:
        result[-1, ..., -1] = -1e4 if is_float(mask) and mask.ndim > 2 else 0
    return result


def with_special_tokens(ids: Array, rows: int) -> Array:
    """Every other id from the ends of the vocabulary. Marks such as `</s>` cause the largest activations."""
    result = ids.copy()
    slots = result.reshape(-1)[::-2]
    slots[:] = np.resize([1, 0, -1, 2, 3, -2], slots.size) % rows
    return result


def read_dims(dims: Mapping[str, int], interface: Interface) -> dict[Axis, int]:
    """The axes that `dims` names, by their names or as `input:position`."""
    axes, ranks = interface.dynamic_axes(), {port.name: len(port.shape or ()) for port in interface.inputs}
    pins: dict[Axis, int] = {}
    for wanted, size in dims.items():
        if not isinstance(size, int | np.integer) or size < 0:
            raise InputError(f"--dim {wanted} takes a whole number, not {size!r}")
        place = read_position(wanted)
        matches = [axis for axis, name in axes.items() if wanted == name] or [
            axis for axis in axes if place in (axis, (axis.input, axis.position - ranks[axis.input]))
        ]
        if not matches:
            known = interface.axis_labels()
            listed = f"the dynamic axes are {', '.join(known[:12])}" if known else "all its axes are fixed"
            raise InputError(
                f"the first model has no input axis {wanted!r} ({listed}){did_you_mean(wanted, known)}"
            )
        pins |= dict.fromkeys(matches, int(size))
    return pins


def read_inputs(inputs: Inputs, interface: Interface) -> list[dict[str, Any]]:
    """The user's sets of inputs, in the model's types. A set may leave some inputs to be made."""
    if isinstance(inputs, str | os.PathLike):
        inputs = read_npz(inputs)
    sets = [inputs] if isinstance(inputs, Mapping) else inputs
    if not isinstance(sets, Sequence) or not sets or not all(isinstance(one, Mapping) for one in sets):
        raise InputError(
            "inputs must be the path of an .npz file, a dict of arrays by name, or a list of dicts"
        )
    ports = {port.name: port for port in (*interface.inputs, *interface.defaulted)}
    for name in (name for one in sets for name in one if name not in ports):
        known = ", ".join(port.name for port in interface.inputs[:12])
        raise InputError(
            f"the first model has no input {name!r} (it takes {known}){did_you_mean(str(name), ports)}"
        )
    return [{name: _fitted(array, ports[name]) for name, array in one.items()} for one in sets]


def read_npz(path: FilePath) -> dict[str, Array]:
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


def _fitted(given: Any, port: Port) -> Any:
    if not isinstance(port.type, ir.TensorType):
        return given
    try:
        array, dtype = np.asarray(given), port.type.dtype.numpy()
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
