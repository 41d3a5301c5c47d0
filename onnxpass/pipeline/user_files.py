"""Loading the files that a command line names: Python files with passes, and pipeline files."""

import codecs
import hashlib
import inspect
import sys
import traceback
import types
from pathlib import Path

import onnx_ir as ir

from onnxpass.errors import InputError, one_line
from onnxpass.framework.adapters import as_pass_class, is_rewrite_rule, is_script_function
from onnxpass.ops.declarations import count_declarations
from onnxpass.pipeline import registry
from onnxpass.rewrite.rules import UserRule
from onnxpass.targets.registry import is_consumer_class

_MAX_PIPELINE_BYTES = 1 << 20


def load_passes(path: Path) -> None:
    """Run a Python file, and register the passes, rewrite rules and onnxscript functions at its top level."""
    declared = count_declarations()
    module = _run(path)
    found = count_declarations() > declared
    for name, item in vars(module).items():
        if name.startswith("_") or (isinstance(item, type) and item.__module__ != module.__name__):
            continue
        if is_script_function(item):
            registry.add_object(item, name)
        elif isinstance(item, UserRule):
            registry.add_object(item, name)
            registry.add(item.as_pass_class, name)
        elif is_rewrite_rule(item) or _is_pass_class(item):
            registry.add(as_pass_class(item, name), name)
        elif not is_consumer_class(item):  # Defining it has made it known.
            continue
        found = True
    if not found:
        raise InputError(
            f"{path} defines no pass; subclass onnxpass.passes.Pass, or decorate with @passes.as_pass"
        )


def read_pipeline_file(path: Path) -> str:
    data = _read(path, _MAX_PIPELINE_BYTES + 1)
    if len(data) > _MAX_PIPELINE_BYTES:
        raise InputError(
            f"{path} is over 1 MiB, too large for a pipeline file; name the file with the passes"
        )
    if not data.strip():
        raise InputError(f"{path} is empty; write passes in it, such as to-functions{{select=auto}}")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8") from None


def _is_pass_class(item: object) -> bool:
    return isinstance(item, type) and issubclass(item, ir.passes.PassBase) and not inspect.isabstract(item)


def _read(path: Path, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None


def _run(path: Path) -> types.ModuleType:
    """Run a Python file as a module of its own. An error in it is reported with its line."""
    source, location = _read(path), path.resolve()
    # A name of its own, so that a file called passes.py or onnx.py hides no real module.
    module = types.ModuleType(f"loaded_{hashlib.sha256(bytes(location)).hexdigest()[:8]}")
    module.__file__ = str(location)
    sys.modules[module.__name__] = module
    sys.path.append(str(location.parent))
    try:
        exec(compile(source, location, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(location)]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        raise InputError(f"{path}:{line} does not load: {type(error).__name__}: {one_line(error)}") from error
    return module
