"""Imports that wait until they are needed: a package's public names, and the optional extras."""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping

from onnxpass.errors import InputError


def lazy_names(
    package: str, homes: Mapping[str, str | None], root: str | None = None
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Return a package's `__getattr__` and `__dir__`, which import each name on first use.

    `homes` gives each name's module under `root`, or else under the package. None means that the name is
    itself a submodule.
    """

    def get(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        try:
            module = importlib.import_module(f"{root or package}.{homes[name] or name}")
        except InputError as missing_extra:  # Raise on use: help() and `import *` touch every name.
            return functools.partial(_refuse, str(missing_extra))
        return getattr(module, name) if homes[name] else module

    return get, lambda: sorted({*vars(sys.modules[package]), *homes})


def require_package(module: str, *, extra: str, purpose: str, hint: str = "") -> None:
    """Import an optional package, or say what to install."""
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module} ({error}); run `pip install {module}`, "
            f"or install onnxpass with its [{extra}] extra{hint}"
        ) from error


@functools.cache
def is_older(module: str, release: str) -> bool:
    """Whether an optional package is installed, and is from before a release such as "1.28"."""
    try:
        installed = importlib.import_module(module).__version__
    except ImportError:
        return False
    return [int(number) for number in installed.split(".")[:2]] < list(map(int, release.split(".")))


def _refuse(message: str, /, *_: object, **__: object) -> None:
    raise InputError(message)
