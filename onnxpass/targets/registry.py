"""Finding a consumer by name: a built-in one, one that the user has defined, or an installed one."""

import importlib.metadata
import pkgutil
import re
from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean, one_line
from onnxpass.framework.consumer import Consumer
from onnxpass.framework.traits import goal_of
from onnxpass.targets.catalog import SHORT_NAMES, TARGETS
from onnxpass.targets.default import NO_TARGET

ENTRY_POINTS = "onnxpass.targets"


def consumer_of(model: ir.Model) -> Consumer:
    """Return the target of the pipeline that is running on the model, or the default one."""
    return goal_of(model).target or NO_TARGET


def is_consumer_class(item: object) -> bool:
    return isinstance(item, type) and issubclass(item, Consumer) and item is not Consumer


def is_built_in(consumer_class: type[Consumer]) -> bool:
    return consumer_class.__module__.startswith("onnxpass.")


def find_consumer(name: str) -> tuple[str, type[Consumer]]:
    """Return the usual spelling of a target's name, and its class. Case and punctuation do not matter."""
    wanted = SHORT_NAMES.get(_key(name), _key(name))
    for known, place in TARGETS.items():
        if _key(known) == wanted:
            return known, pkgutil.resolve_name(place)
    defined = [cls for cls in _subclasses(Consumer) if not is_built_in(cls)]
    for cls in reversed(defined):
        if _key(cls.name) == wanted:
            return cls.name, cls
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS)
    for entry in installed:
        if _key(entry.name) == wanted:
            return entry.name, _load(entry)
    names = list(dict.fromkeys([*TARGETS, *(cls.name for cls in defined), *sorted(installed.names)]))
    hint = did_you_mean(name, names) or f"; choose from {', '.join(names)}"
    raise InputError(f"there is no target {name!r}{hint}")


def _key(name: str) -> str:
    return re.sub(r"[\W_]+", "", name).lower()


def _subclasses(cls: type[Consumer]) -> Iterator[type[Consumer]]:
    for subclass in cls.__subclasses__():
        yield subclass
        yield from _subclasses(subclass)


def _load(entry: importlib.metadata.EntryPoint) -> type[Consumer]:
    problem = f"the installed target {entry.name!r} ({entry.value})"
    try:
        loaded: type[Consumer] = entry.load()
    except Exception as error:  # Importing runs the package's own code.
        raise InputError(
            f"{problem} does not load: {one_line(error)}; repair or uninstall its package"
        ) from error
    if not is_consumer_class(loaded):
        raise InputError(f"{problem} is no subclass of Consumer; repair or uninstall its package")
    return loaded
