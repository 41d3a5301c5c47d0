"""Deciding which files in the output's folder a save may replace or remove, and naming its data files.

A file belongs to the output if it has one of the output's names, or if it is a data file of the model being
replaced and the new model was loaded from it. It is untouchable all the same while another model uses it.
"""

import collections
import contextlib
import functools
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from onnxpass.errors import InputError
from onnxpass.storage.commit.neighbours import DataReference, data_references
from onnxpass.storage.commit.transaction import TEMPORARY
from onnxpass.storage.read.references import real_path
from onnxpass.storage.write.plan import SavePlan
from onnxpass.tensors.files import FileTensor
from onnxpass.tensors.recipes import leaves

_OWN_ENDING = r"(\.alt\d+)?(-\d{5,}-of-\d{5,})?\.(data|safetensors)"
# As Optimum and transformers.js expect: `model.onnx_data`, then `model.onnx_data_1` and so on.
_UNDERSCORE = "_data"
_UNDERSCORE_ENDING = r"(\.alt\d+)?_data(_\d+)?"
_MOST_PADDING = 1 << 16
_SHORTEST_HEADER = 64


class Ownership:
    """What a save does with each file of the output's folder. Creating it changes nothing.

    Attributes:
        names: The names of the new data files.
        old_data: The data files of the model that is being replaced.
        takes_over_names: Whether a new data file gets a name that is in use until the commit.
        debris: The leftovers of killed saves, which can be removed at once.
        stale: The files to remove after the commit.
        replaced: All files whose old content is gone after the save.
    """

    def __init__(self, out: Path, plan: SavePlan) -> None:
        self._out = out
        self._shared = {source.file.path for source in plan.shared.values()}
        self.notes: list[str] = []
        with os.scandir(out.parent) as entries:
            self._files = sorted(out.parent / entry.name for entry in entries if not _is_folder(entry))
        self._listed = set(self._files)
        self._spellings = {path.name.casefold(): path.name for path in self._files}

        earlier = data_references(out) if out.is_file() else []
        self._in_use = {reference.path for reference in earlier}
        inside = (path for path in self._in_use if path.is_relative_to(out.parent))
        self.old_data = sorted(filter(os.path.isfile, inside))
        is_in_place = not plan.origin.data_files.isdisjoint(self.old_data)
        self._keeps_names = is_in_place and not plan.options.data_suffix and plan.suffix == ".data"

        suffix, named = self._suffix_and_own_files(plan)
        temporary = self._named(TEMPORARY)
        # Whether the save could replace or remove a file that holds some model's data.
        self._at_stake = bool(named or temporary or earlier or (out.is_file() and out.suffix != ".onnx"))
        self._check_output(plan)

        # `model.safetensors` beside the output `model` is somebody's checkpoint, unless the model uses it.
        self._lookalikes = set() if out.suffix == ".onnx" else named - self._in_use
        adopted = self._filled_by(earlier) & plan.origin.data_files
        count = len(plan.shards)
        self.names = self._former_names(adopted - named, count) or self._choose_names(count, suffix)
        self._choose_removals(named, temporary, adopted)

    def _suffix_and_own_files(self, plan: SavePlan) -> tuple[str, set[Path]]:
        """Return the suffix for the new data files, and the existing files named after the output."""
        underscored = self._named(_UNDERSCORE_ENDING)
        suffix = _UNDERSCORE if self._keeps_names and underscored & self._in_use else plan.suffix
        named = self._named(_OWN_ENDING)
        return suffix, named | underscored if suffix == _UNDERSCORE else named

    def _check_output(self, plan: SavePlan) -> None:
        """Refuse an output path that holds data which is still needed, or names a file in another case."""
        out = self._out
        if out.is_file() and out in self._users:
            raise InputError(f"{out} holds the data of {self._users[out]}; choose another output")
        if out.suffix == ".safetensors" and out in _files_read_by(plan):
            raise InputError(f"{out} holds the weights that are being saved; choose another output")
        listed = self._spellings.get(out.name.casefold())
        if out.is_file() and out not in self._listed and listed:
            raise InputError(f"this file system takes {out.name} for {listed}; spell the output that way")

    def _choose_removals(self, named: set[Path], temporary: set[Path], adopted: set[Path]) -> None:
        """Set which files go, and when. `adopted` hold only the replaced model's tensors, under any name."""
        out = self._out
        finals = {out.parent / name for name in self.names}
        taken = {*self._files, *self._in_use, *map(real_path, self._in_use)}
        self.takes_over_names = not finals.isdisjoint(taken)
        # With no model at the path and no sign of a killed save, the data's model has gone elsewhere.
        own = temporary | (named - self._lookalikes if out.is_file() or temporary else set())
        free = {path for path in (own | adopted) - finals - {out} if path not in self._users}
        self.debris = sorted((free & temporary) - self._in_use)
        self.stale = sorted(free.difference(self.debris))
        self.replaced = {out, *self.stale, *finals.intersection(self._files)}
        self._explain(removed=sorted(free & (adopted - own)))

    def _explain(self, removed: list[Path]) -> None:
        if removed:
            self.notes.append(f"removed the replaced model's data: {_and_more(removed)}")
        if left := [path for path in self.old_data if path not in self.replaced and path not in self._users]:
            may_be_checkpoint = any(path.suffix == ".safetensors" for path in left)
            advice = "" if may_be_checkpoint else "; remove it if nothing else does"
            self.notes.append(f"the model no longer uses {_and_more(left)}{advice}")

    def _named(self, ending: str) -> set[Path]:
        """Return the folder's files whose name is the output's, followed by this regular expression."""
        pattern = re.compile(re.escape(self._out.name) + ending)
        return {path for path in self._files if pattern.fullmatch(path.name)}

    def _former_names(self, own_data: set[Path], count: int) -> list[str]:
        """Return the old data file's name, such as `weights.bin`, if a model saved over itself keeps it."""
        names = [path.name for path in self.old_data if path in own_data and not self._obstacle(path.name)]
        return names if self._keeps_names and count == len(names) == len(self.old_data) == 1 else []

    def _choose_names(self, count: int, suffix: str) -> list[str]:
        """Return the usual names or, if one is in use, the first free set with `.alt1`, `.alt2` and so on."""
        endings = (
            [f"-{index + 1:05}-of-{count:05}{suffix}" for index in range(count)] if count != 1 else [suffix]
        )
        if suffix == _UNDERSCORE:
            endings = [f"{suffix}_{index}" if index else suffix for index in range(count)]
        reason = ""
        for attempt in itertools.count():
            stem = f"{self._out.name}.alt{attempt}" if attempt else self._out.name
            names = [stem + ending for ending in endings]
            obstacle = next(filter(None, map(self._obstacle, names)), "")
            if not obstacle:
                break
            reason = reason or obstacle
        if reason:
            self.notes.append(f"the data is in {names[0]}, since {reason}")
        return names

    def _obstacle(self, name: str) -> str:
        """Return why a new data file cannot have this name, or "" if it can."""
        path = self._out.parent / name
        if path in self._users:
            return f"{self._users[path]} still uses {name}"
        if path in self._lookalikes:
            return f"{name} is not this model's"
        if path not in self._listed and (listed := self._spellings.get(name.casefold())):
            return f"macOS and Windows take {name} for {listed}"
        return f"{name} is a folder" if path.is_dir() else ""

    def _filled_by(self, references: list[DataReference]) -> set[Path]:
        """Return the folder's files that hold these tensors and nothing else.

        A file with a header, such as a checkpoint, an array or another model, has other uses.
        """
        covered: collections.Counter[Path] = collections.Counter()
        for path, _, length in set(references):
            covered[path] += length + min(length, _MOST_PADDING)
        bare = {path for path, offset, _ in references if offset < _SHORTEST_HEADER}
        return {
            path
            for path in bare.intersection(self._files)
            if path.suffix not in (".safetensors", ".onnx") and path.lstat().st_size <= covered[path]
        }

    @functools.cached_property
    def _users(self) -> dict[Path, str]:
        """The files that a model other than the replaced one needs, each with that model's name."""
        users = dict.fromkeys(self._shared, "the new model")
        for model, references in self._other_models():
            for path in {reference.path for reference in references}:
                users.update(dict.fromkeys(_link_chain(path), model.name))
        return users

    def _other_models(self) -> Iterator[tuple[Path, list[DataReference]]]:
        """Yield the other files here, and the `.onnx` files in folders above, each with its references."""
        for path in self._files:
            if self._out in _link_chain(path) or re.search(f"{TEMPORARY}$", path.name):
                continue
            try:
                if path.is_file():
                    yield path, data_references(path)
            except FileNotFoundError:
                continue
            except PermissionError as error:
                if path.suffix == ".onnx" and self._at_stake:
                    raise InputError(
                        f"cannot read {path} to see which data it needs; write the output into another folder"
                    ) from error
        # A model may keep its data in a folder below its own.
        for folder in self._out.parent.parents if self._at_stake else ():
            for path in sorted(folder.glob("*.onnx")):
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if path.is_file():
                        yield path, data_references(path)


def _files_read_by(plan: SavePlan) -> set[Path]:
    tensors = (leaf for hole in plan.holes for leaf in leaves(hole.tensor))
    return {tensor.source.file.path for tensor in tensors if isinstance(tensor, FileTensor)}


def _and_more(paths: list[Path]) -> str:
    return f"{paths[0]} and {len(paths) - 1:,} more files" if paths[1:] else str(paths[0])


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return entry.is_dir(follow_symlinks=False)


def _link_chain(path: Path) -> list[Path]:
    """Return the path, and each path that it leads to through symbolic links."""
    chain = [path]
    while os.path.islink(path) and chain.count(path) == 1:  # noqa: PTH114  Path's raises on a long name.
        target = path.parent / path.readlink()
        path = real_path(target.parent) / target.name
        chain.append(path)
    return chain
