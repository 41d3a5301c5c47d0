"""The `to-functions` pass, which chooses the modules. `outlining/` turns them into functions."""

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.base import Pass, Result
from onnxpass.framework.options import Selectors, read_selectors
from onnxpass.framework.proof import ProvedReport, proved
from onnxpass.graph.editing import write_scopes
from onnxpass.graph.roles import Roles
from onnxpass.graph.scopes import scope_of
from onnxpass.modules.selectors import (
    Selector,
    find,
    function_domain,
    function_name,
    is_outlined,
    means_auto,
    outermost,
)
from onnxpass.modules.tree import Module, ModuleIndex, Site, is_inferred, kind_of
from onnxpass.outlining.auto import repeated_blocks
from onnxpass.outlining.cut import FunctionName, cut
from onnxpass.outlining.leftovers import weights_left_outside
from onnxpass.outlining.outline import MadeFunction, Outliner
from onnxpass.outlining.wiring import Strictness
from onnxpass.targets.registry import consumer_of

_MOST_SPLITS = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class ToFunctionsReport(ProvedReport):
    """`splits` has the number of calls of each module whose nodes were taken to be several calls."""

    functions: tuple[MadeFunction, ...]
    splits: Mapping[str, int]

    def summary(self) -> dict[str, object]:
        """Return the printed fields. The functions are left out, since later passes change them."""
        return {key: value for key, value in super().summary().items() if key not in ("functions", "splits")}

    def printed_notes(self) -> list[str]:
        bodies = [f"{f.name} is a separate body: {f.difference}" for f in self.functions if f.difference]
        splits = [f"{path or 'the root'} was taken to be {n} calls" for path, n in self.splits.items()]
        return [*bodies, *splits[:_MOST_SPLITS], *self.notes]


class ToFunctions(Pass, built_in=True, before_optimizer=True):
    """Turn modules into calls to shared functions.

    Modules that compute alike share one body, and each call passes its own weights. The result is proved
    equal to the original.

    Raises:
        InputError: A selector matches no module.

    Example:
        passes.ToFunctions("LlamaDecoderLayer=Block")(model)  # Or "auto", for whatever repeats.
    """

    select: Annotated[Selectors, "classes, paths or globs, each with an optional =NewName, or auto"]
    _: dataclasses.KW_ONLY
    share: Annotated[
        Strictness,
        "pass differing constants as attributes, or keep a body for each set of shapes or constants",
    ] = "parameters"
    domain: Annotated[str | None, "the functions' domain, in place of their class's Python module"] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._selectors():
            raise InputError("to-functions needs a selector, such as Attention or auto")
        if self.domain is not None and (
            not self.domain or self.domain.startswith(("ai.onnx", "com.microsoft"))
        ):
            raise InputError(
                f"the domain {self.domain!r} belongs to ONNX or its runtime; choose one such as com.example"
            )

    def call(self, model: ir.Model) -> Result[ToFunctionsReport]:
        notes: list[str] = []
        with proved(model) as proof:
            index = ModuleIndex(model, find_blocks=True)
            targets = self._select(index, notes)
            write_scopes(model, index.inferred if targets else {})
            outliner = Outliner(model, strictness=self.share)
            splits = _outline(model, targets, index, outliner)
        if targets and any(map(is_inferred, index.root.walk())) and index.inferred:
            notes.append(
                "the file does not record all its modules, so they were inferred from structure and names"
            )
        if targets and not outliner.made:
            notes.append("the selected modules compute only constants and sizes, which make no function")
        consumer = consumer_of(model)
        hazards = [line for made in outliner.functions for line in consumer.function_warnings(made, model)]
        report = ToFunctionsReport(
            functions=tuple(outliner.made),
            splits=splits,
            proof=proof,
            notes=tuple(notes),
            warnings=(*outliner.warnings, *hazards),
        )
        return Result(model, bool(outliner.made or (targets and index.inferred)), report)

    def _selectors(self) -> list[Selector]:
        return [Selector.parse(text) for text in read_selectors(self.select)]

    def _select(self, index: ModuleIndex, notes: list[str]) -> dict[Site, FunctionName]:
        """Return the selected modules' sites, each with the name and domain of its function."""
        targets: dict[Site, FunctionName] = {}
        # Where two selectors find one module, one that names the function wins.
        for selector in sorted(self._selectors(), key=lambda selector: selector.new_name is None):
            modules = self._modules_for(selector.pattern, index, notes)
            if any(map(is_outlined, modules)):
                notes.append(f"modules that {selector.pattern!r} selects are functions already")
            for module in itertools.filterfalse(is_outlined, modules):
                domain = self.domain or function_domain(modules[0] if selector.new_name else module)
                for site in index.sites[module]:
                    targets.setdefault(site, FunctionName(selector.new_name or function_name(module), domain))
        return targets

    def _modules_for(self, pattern: str, index: ModuleIndex, notes: list[str]) -> list[Module]:
        """Return the outermost modules that a pattern matches, or for `auto` the blocks that repeat."""
        if means_auto(pattern, index.root):
            blocks = repeated_blocks(index, index.roles, exact=self.share == "exact")
            if not blocks:
                notes.append(
                    "auto found no module or block of nodes that repeats, so the model is left as it is"
                )
            return blocks
        if not index.root.children and not index.root.qualified_name:
            raise InputError(
                f"no module matches {pattern!r}: the model has no scopes, and auto would find no repeats; "
                "export it with torch.onnx.export(dynamo=True), and keep its node metadata"
            )
        matches = find(index.root, pattern)
        modules = outermost(index.root, matches)
        if inner := matches.difference(modules):
            outer_names, inner_names = (
                ", ".join(sorted({module.class_name or kind_of(module) for module in found})[:4])
                for found in (modules, inner)
            )
            notes.append(f"{pattern!r} also matches {inner_names} inside {outer_names}; took the outermost")
        return modules


def _outline(
    model: ir.Model, targets: Mapping[Site, FunctionName], index: ModuleIndex, outliner: Outliner
) -> dict[str, int]:
    """Outline the targets, and return the number of calls of each module that was split into several."""
    splits: dict[str, int] = {}
    for level in _inside_out(targets):
        # The index describes the model only until the first function is made.
        roles = Roles(model) if outliner.made else index.roles
        regions = cut(level, roles, scope_of if outliner.made else index.scope_of)
        calls = collections.Counter((region.graph, region.scope) for region in regions)
        splits |= {scope[-1].path: count for (_, scope), count in calls.items() if count > 1}
        outliner.warnings += weights_left_outside(regions, roles)
        outliner.outline(regions, roles)
    return splits


def _inside_out(targets: Mapping[Site, FunctionName]) -> Iterator[dict[Site, FunctionName]]:
    """Yield the targets level by level, from those that contain no other to the outermost."""
    heights = dict.fromkeys(targets, 0)
    for owner, scope in sorted(targets, key=lambda site: -len(site[1])):
        for outer in ((owner, scope[:depth]) for depth in range(1, len(scope))):
            if outer in heights:
                heights[outer] = max(heights[outer], heights[owner, scope] + 1)
    for height in sorted(set(heights.values())):
        yield {site: target for site, target in targets.items() if heights[site] == height}
