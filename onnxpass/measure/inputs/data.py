"""A user's samples of real inputs: reading them, checking them against a model, and holding some back."""

import difflib
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import onnx_ir as ir

from onnxpass.errors import InputError, one_line
from onnxpass.measure.compare import is_float
from onnxpass.measure.inputs.given import fitted, read_npz
from onnxpass.measure.inputs.implied import implied_inputs, is_implied
from onnxpass.measure.inputs.usage import InputKind, Usage, usages
from onnxpass.measure.interface import Interface
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.settings import Feeds, FilePath

# One sample in so many is held back, up to a number that measures an error well.
_HELD_BACK_EVERY = 8
_MOST_HELD_BACK = 32
# A stack of samples is cut into batches of about this size.
_BATCH_BYTES = 1 << 20
_NO_BATCH_AXIS = re.compile("seq|len|time|frame|token|node|point", re.IGNORECASE)
# What numpy.savez calls an array without a name.
_UNNAMED = "arr_0"
# A name that is this similar to a missing input's is a mistake, and no surplus array.
_MISSPELT = 0.9


class StoredSample(Mapping[str, Any]):
    """One set of inputs, whose arrays are read from disk when they are asked for.

    Attributes:
        label: What an error calls it, such as its file.
    """

    def __init__(self, label: str, feeds: Feeds, spill: Spill[tuple[int, str]]) -> None:
        self.label = label
        self._spill = spill
        self._keys = {name: (len(spill), name) for name in feeds}
        for name, key in self._keys.items():
            spill[key] = feeds[name]

    def __getitem__(self, name: str) -> Any:
        return self._spill[self._keys[name]]

    def __contains__(self, name: object) -> bool:
        return name in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


class Data(Sequence[StoredSample]):
    """Samples in a temporary file, so that their number costs no memory.

    Args:
        name: What a message calls them all.
        samples: Each one's label and inputs.
    """

    def __init__(self, name: str, samples: Iterable[tuple[str, Feeds]]) -> None:
        self.name = name
        spill = Spill[tuple[int, str]]()
        self._samples = [StoredSample(label, feeds, spill) for label, feeds in samples]
        if not self._samples:
            raise InputError(f"{name} holds no samples")

    @overload
    def __getitem__(self, index: int) -> StoredSample: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[StoredSample]: ...
    def __getitem__(self, index: int | slice) -> StoredSample | Sequence[StoredSample]:
        return self._samples[index]

    def __len__(self) -> int:
        return len(self._samples)


class Split(NamedTuple):
    """The samples that fit a model: those to calibrate on, and those that only measure the result."""

    calibrating: Sequence[StoredSample]
    held_back: Sequence[StoredSample]


def data_files(path: FilePath) -> list[Path]:
    """Return the file, or the visible files under the folder in the order of their names."""
    root = Path(path)
    if not root.exists():
        raise InputError(f"there is no file or folder {root}")
    if not root.is_dir():
        return [root]
    files = (file for file in root.rglob("*") if file.is_file())
    return sorted(f for f in files if not any(part.startswith(".") for part in f.relative_to(root).parts))


def holds_arrays(path: FilePath) -> bool:
    """Whether the path is an .npz file, or a folder with some."""
    return any(file.suffix.lower() == ".npz" for file in data_files(path))


def read_arrays(path: FilePath) -> Data:
    """Return a sample for an .npz file, or for each that a folder holds."""
    files = [file for file in data_files(path) if file.suffix.lower() == ".npz"]
    if not files:
        raise InputError(f"{path} is no .npz file and no folder of them; write each with numpy.savez")
    return Data(os.fspath(path), ((str(file), read_npz(file)) for file in files))


def read_feeds(feeds: Iterable[Feeds] | Feeds) -> Data:
    """Return the samples of an iterable, which is read once."""

    def labelled() -> Iterator[tuple[str, Feeds]]:
        for index, one in enumerate([feeds] if isinstance(feeds, Mapping) else feeds):
            if not isinstance(one, Mapping):
                raise InputError(f"sample {index} is a {type(one).__name__}, and no dict of arrays by name")
            try:
                # A copy, since a loader may fill the same buffer again.
                arrays = {name: np.asarray(array).copy() for name, array in one.items()}
            except (ValueError, TypeError, RuntimeError) as error:
                raise InputError(f"sample {index} must hold numpy arrays: {one_line(error)}") from None
            yield f"sample {index}", arrays

    return Data("the data", labelled())


def missing_inputs(data: Data, model: ir.Model) -> list[str]:
    """Return the inputs that the first sample would still need for a model without functions."""
    return _Fitter(model).missing(data[0])


def fit(data: Data, model: ir.Model) -> Data:
    """Return the samples as a model without functions takes them, with masks, positions and empty caches.

    Raises:
        InputError: A sample does not fit. The message has its label.
    """
    fitter = _Fitter(model)

    def samples() -> Iterator[tuple[str, Feeds]]:
        for sample in data:
            try:
                for feeds in fitter.batches(fitter.own_arrays(sample), is_only_sample=len(data) == 1):
                    yield sample.label, fitter.completed(feeds)
            except InputError as error:
                raise InputError(f"{sample.label}: {error}") from None

    return Data(data.name, samples())


def hold_back(data: Data) -> Split:
    """Set aside an even spread of the samples. Empty batches are dropped, since they would show no error."""
    full = [one for one in data if any(getattr(array, "size", 1) for array in one.values())]
    if len(full) < 2:
        found = "is one sample" if full else "holds only empty arrays"
        raise InputError(f"{data.name} {found}; give at least two, since some are held back")
    count = min(math.ceil(len(full) / _HELD_BACK_EVERY), _MOST_HELD_BACK)
    held = {(number + 1) * len(full) // count - 1 for number in range(count)}
    return Split([one for at, one in enumerate(full) if at not in held], [full[at] for at in sorted(held)])


class _Fitter:
    """Checks and completes samples for one model."""

    def __init__(self, model: ir.Model) -> None:
        interface = Interface.of(model)
        self._ports = {port.name: port for port in (*interface.inputs, *interface.defaulted)}
        self._usages = {usage.port.name: usage for usage in usages(model)}
        self._required = [name for name, usage in self._usages.items() if not is_implied(usage)]

    def missing(self, sample: Feeds) -> list[str]:
        is_unnamed = len(self._required) == 1 and _UNNAMED in sample
        return [] if is_unnamed else [name for name in self._required if name not in sample]

    def own_arrays(self, sample: Feeds) -> dict[str, Any]:
        """Return the sample's arrays without those that the model does not take, such as labels."""
        others = [str(name) for name in sample if name not in self._ports]
        if missing := self.missing(sample):
            found = ", ".join(others[:8]) or "nothing else"
            raise InputError(f"the model needs the input {missing[0]!r}, and the sample has {found}")
        left_out = [name for name in self._usages if name not in sample]
        for name in others:
            if meant := difflib.get_close_matches(name.lower(), left_out, 1, _MISSPELT):
                raise InputError(f"the model has no input {name!r}; did you mean {meant[0]!r}?")
        own = {name: sample[name] for name in self._ports if name in sample}
        return {name: sample[_UNNAMED] for name in self._required if name not in own} | own

    def batches(self, feeds: Feeds, *, is_only_sample: bool) -> Iterable[Feeds]:
        """Return the sample in batches that the model takes. One array may be a stack of many samples."""
        shapes = {name: np.shape(array) for name, array in feeds.items()}
        counts = {shape[0] if shape else 0 for shape in shapes.values()}
        declared = {name: self._ports[name].shape for name in feeds}
        if len(counts) != 1 or not min(counts) or not all(declared.values()):
            return [feeds]
        (count,) = counts
        excess = {len(shape) - len(declared[name] or ()) for name, shape in shapes.items()}
        if excess == {1}:
            return ({name: array[at] for name, array in feeds.items()} for at in range(count))
        if excess == {-1} and all(self._ports[name].accepts((1, *shapes[name])) for name in feeds):
            return [{name: array[None] for name, array in feeds.items()}]
        first_axes = {shape[0] for shape in declared.values() if shape}
        step = _batch_size(first_axes, count, feeds, is_only_sample=is_only_sample)
        return ({name: a[at : at + step] for name, a in feeds.items()} for at in range(0, count, step))

    def completed(self, feeds: Feeds) -> dict[str, Any]:
        given = {name: fitted(array, self._ports[name]) for name, array in feeds.items()}
        for name, usage in self._usages.items():
            if isinstance(given.get(name), np.ndarray):
                _check_elements(given[name], usage)
        return implied_inputs(list(self._usages.values()), given) | given


def _batch_size(first_axes: set[int | str], count: int, feeds: Feeds, *, is_only_sample: bool) -> int:
    """Return how many of the `count` rows go into one batch, given the inputs' declared first axes."""
    fixed = {axis for axis in first_axes if isinstance(axis, int)}
    if fixed:
        return min(fixed) if len(first_axes) == 1 and min(fixed) and not count % min(fixed) else count
    if not is_only_sample or any(_NO_BATCH_AXIS.search(str(axis)) for axis in first_axes):
        return count
    size = sum(np.asarray(array).nbytes for array in feeds.values())
    return max(1, min(count // _HELD_BACK_EVERY, count * _BATCH_BYTES // max(size, 1)))


def _check_elements(array: np.ndarray, usage: Usage) -> None:
    name = usage.port.name
    if is_float(array):
        is_bad = np.isnan(array) if usage.kind is InputKind.MASK else ~np.isfinite(array)
        if is_bad.any():
            raise InputError(f"input {name!r} holds NaN or infinity; mend or remove the sample")
    elif usage.rows and usage.kind is InputKind.DATA and array.size and array.max() >= usage.rows:
        raise InputError(f"input {name!r} holds {array.max()}, and its table has only {usage.rows:,} rows")
