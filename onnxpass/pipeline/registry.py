"""Passes by name: ours, onnx-ir's, installed ones and the user's own. Each is imported only when named."""

import functools
import importlib.metadata
import inspect
import itertools
import sys
import weakref
from collections.abc import Container, Iterator, MutableMapping
from typing import Any

import onnx_ir as ir

from onnxpass import passes
from onnxpass.errors import InputError, did_you_mean, one_line
from onnxpass.framework.adapters import as_pass_class
from onnxpass.framework.base import Pass, traits_of
from onnxpass.framework.traits import canonical
from onnxpass.passes.catalog import CATALOG

ENTRY_POINTS = "onnxpass.passes"
_IR_PREFIX = "ir-"

PassClass = type[ir.passes.PassBase]

# These references are weak, since a rule may hold a whole model.
_added: MutableMapping[str, PassClass] = weakref.WeakValueDictionary()
# Rules and functions, for options that take an object by its name.
named_objects: MutableMapping[str, object] = weakref.WeakValueDictionary()
# Keeps alive what the user has loaded or installed.
_lasting: list[object] = []


def add(pass_class: PassClass, name: str) -> None:
    """Register a pass under a name that the user chose. A built-in pass's name gets the prefix `my-`."""
    _added[_unreserved(name)] = pass_class
    _lasting.append(pass_class)


def add_object(item: object, name: str) -> None:
    """Register a rule or a function under a name that the user chose."""
    named_objects[name] = item
    _lasting.append(item)


def register(pass_class: PassClass) -> str:
    """Return the name under which `find` gives this class. A class without one gets an unused name."""
    if name := name_of(pass_class):
        return name
    name = _free_name(_unreserved(traits_of(pass_class).name), {*_added, *_installed()})
    _added[name] = pass_class
    return name


def register_object(item: Any) -> str:
    """Return the name of an object in an option, such as a rule. One without a name gets an unused one."""
    name = next((name for name, other in named_objects.items() if other is item), None)
    name = name or _free_name(item.name, named_objects)
    named_objects[name] = item
    return name


def name_of(pass_class: PassClass) -> str | None:
    """Return the name under which the class is registered, if it is."""
    if (traits := traits_of(pass_class)).built_in:
        return traits.name
    return next(
        (name for table in (_added, _ir_passes()) for name, other in table.items() if other is pass_class),
        None,
    )


def _unreserved(name: str) -> str:
    name = canonical(name) or "pass"
    return f"my-{name}" if name in CATALOG or name in _ir_passes() or name == "repeat" else name


def _free_name(name: str, taken: Container[str]) -> str:
    numbered = (f"{name}-{n}" for n in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def find(name: str) -> PassClass:
    """Return the pass class of this name, in any spelling, or raise `InputError`.

    It tries the built-in passes, then loaded ones, onnx-ir's, installed ones, and any subclass of `Pass`.
    """
    wanted = canonical(name)
    if wanted in CATALOG:
        ours: PassClass = getattr(passes, CATALOG[wanted].class_name)
        return ours
    if found := _added.get(wanted) or _ir_passes().get(wanted):
        return found
    if entry := _installed().get(wanted):
        _lasting.append(_added.setdefault(wanted, _load_installed(entry)))
        return _added[wanted]
    if defined := [cls for cls in _subclasses(Pass) if _is_users(cls) and canonical(cls.__name__) == wanted]:
        return defined[-1]
    if wanted == "repeat":
        raise InputError("repeat is a group, not a pass; write repeat{max=10}(a, b)")
    hint = did_you_mean(wanted, names()) or "; `onnxpass passes` lists them"
    raise InputError(f"there is no pass {name!r}{hint}")


def names() -> list[str]:
    return list(dict.fromkeys([*CATALOG, *_added, *_installed(), *_ir_passes()]))


def origin(name: str) -> str:
    """Return who provides the pass: onnxpass, onnx-ir, an installed package or a loaded file."""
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
    """Return the entry points of passes. `search_path` is only the cache's key."""
    entries = importlib.metadata.entry_points(group=ENTRY_POINTS)
    return {canonical(entry.name): entry for entry in sorted(entries, key=lambda entry: entry.name)}


def _load_installed(entry: importlib.metadata.EntryPoint) -> PassClass:
    try:
        return as_pass_class(entry.load(), entry.name)
    except Exception as error:  # Importing another package can fail in any way.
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
