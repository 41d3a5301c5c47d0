"""Passes by name: ours, onnx-ir's, installed ones and the user's own. Each is imported only when named."""

import functools
import importlib.metadata
import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from onnxpass import passes
from onnxpass.errors import InputError, did_you_mean, one_line
from onnxpass.framework.adapters import as_pass_class
from onnxpass.framework.base import Pass
from onnxpass.passes.catalog import CATALOG

ENTRY_POINTS = "onnxpass.passes"
_IR_PREFIX = "ir-"

PassClass = type[ir.passes.PassBase]

_added: dict[str, PassClass] = {}
# What `--load` found besides passes, for options that take an object by its name.
named_objects: dict[str, object] = {}


def canonical(name: str) -> str:
    """`FoldConstants`, `fold_constants` and `fold-constants` are one name."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", name)
    return re.sub(r"[\W_]+", "-", words).strip("-").lower()


def add(pass_class: PassClass, name: str | None = None) -> str:
    """Make a user's pass known, and return its name. It never takes the name of one of ours."""
    name = canonical(name or pass_class.__name__) or "pass"
    if name in CATALOG or name in _ir_passes() or name == "repeat":
        name = f"my-{name}"
    _added[name] = pass_class
    return name


def name_of(pass_class: PassClass) -> str:
    for name, entry in CATALOG.items():
        if pass_class.__name__ == entry.class_name and pass_class is getattr(passes, entry.class_name):
            return name
    known = (name for table in (_added, _ir_passes()) for name, other in table.items() if other is pass_class)
    return next(known, None) or add(pass_class)


def find(name: str) -> PassClass:
    wanted = canonical(name)
    if wanted in CATALOG:
        ours: PassClass = getattr(passes, CATALOG[wanted].class_name)
        return ours
    if found := _added.get(wanted) or _ir_passes().get(wanted):
        return found
    if entry := _installed().get(wanted):
        return _added[add(_load_installed(entry), wanted)]
    if defined := [cls for cls in _subclasses(Pass) if _is_users(cls) and canonical(cls.__name__) == wanted]:
        return _added[add(defined[-1])]
    if wanted == "repeat":
        raise InputError("repeat is a group, not a pass; write repeat{max=10}(a, b)")
    hint = did_you_mean(wanted, names()) or "; `onnxpass passes` lists them"
    raise InputError(f"there is no pass {name!r}{hint}")


def names() -> list[str]:
    return list(dict.fromkeys([*CATALOG, *_added, *_installed(), *_ir_passes()]))


def origin(name: str) -> str:
    """Who provides the pass."""
    if name in CATALOG:
        return "onnxpass"
    if name in _ir_passes():
        return "onnx-ir"
    return "installed" if name in _installed() else "loaded"


@functools.cache
def _ir_passes() -> dict[str, PassClass]:
    from onnx_ir.passes import common

    classes = {name: getattr(common, name) for name in common.__all__ if name.endswith("Pass")}
    return {_IR_PREFIX + canonical(name.removesuffix("Pass")): cls for name, cls in classes.items()}


def _installed() -> dict[str, importlib.metadata.EntryPoint]:
    return _installed_on(tuple(sys.path))


@functools.lru_cache(maxsize=1)
def _installed_on(search_path: tuple[str, ...]) -> dict[str, importlib.metadata.EntryPoint]:
    entries = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {canonical(entry.name): entry for entry in sorted(entries, key=lambda entry: entry.name)}


def _load_installed(entry: importlib.metadata.EntryPoint) -> PassClass:
    try:
        return as_pass_class(entry.load(), entry.name)
    except Exception as error:
        raise InputError(
            f"the installed pass {entry.name!r} ({entry.value}) does not load: {one_line(error)}; "
            "repair or uninstall its package"
        ) from error


def _subclasses(cls: Any) -> Iterator[PassClass]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _is_users(cls: type) -> bool:
    return not inspect.isabstract(cls) and not cls.__module__.startswith("onnxpass.")
