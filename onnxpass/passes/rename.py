"""The `rename` pass."""

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Annotated

import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.options import NAMES_PARTS
from onnxpass.framework.traits import Goal
from onnxpass.graph.names import rename_values


@dataclasses.dataclass(frozen=True, kw_only=True)
class RenameReport(Report):
    renamed: int


class Rename(Pass, built_in=True):
    """Rename inputs and outputs, all at once, so that two can swap their names.

    Raises:
        InputError: An old name does not exist, or two inputs or outputs would share a name.

    Example:
        passes.Rename({"input_ids": "tokens"})(model)
    """

    names: Annotated[Mapping[str, str], NAMES_PARTS, "the new name for each old one"]

    def declared_goal(self) -> Goal:
        return Goal(changes_interface=True)

    def call(self, model: ir.Model) -> Result[RenameReport]:
        graph = model.graph
        public = {value.name or "": value for value in (*graph.inputs, *graph.outputs)}
        self._check(public)
        wanted = {public[old]: new for old, new in self.names.items() if old in public and old != new}
        rename_values(graph, wanted)
        absent = [old for old in self.names if old not in public]
        warnings = tuple(f"nothing is called {old!r}; {self.names[old]!r} exists already" for old in absent)
        return Result(model, bool(wanted), RenameReport(renamed=len(wanted), warnings=warnings))

    def _check(self, public: Mapping[str, ir.Value]) -> None:
        if not self.names:
            raise InputError("give pairs such as old=new")
        for old, new in self.names.items():
            if not new:
                raise InputError(f"{old!r} cannot have an empty name; write {old}=NAME")
            if old not in public and new not in public:  # Otherwise it has been renamed already.
                hint = (
                    did_you_mean(old, public) or f"; the first are {', '.join(map(repr, list(public)[:5]))}"
                )
                raise InputError(f"no input or output is called {old!r}{hint}")
        for name, count in Counter(self.names.get(old, old) for old in public).items():
            if count > 1:
                raise InputError(f"two inputs or outputs would be called {name!r}; choose another name")
