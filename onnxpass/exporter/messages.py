"""Warnings that point at the user's call, and errors that name the user's module and line."""

import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import numpy
import onnx_ir as ir
import onnxscript
import sympy
import torch

from onnxpass.errors import ExportError, one_line
from onnxpass.exporter.capture.flat_module import without_root
from onnxpass.graph.scopes import STACK_FRAME, STACK_TRACE, scope_of

_OURS = Path(__file__).parents[1]
_LIBRARIES = (_OURS, *(Path(p.__file__ or "").parent for p in (torch, numpy, sympy, onnxscript, ir)))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class ExportWarning(UserWarning):
    """One of our own warnings, as opposed to those of the libraries."""


def warn(warning: str | ExportWarning) -> None:
    frame = sys._getframe()
    level = 1
    while frame.f_back is not None and Path(frame.f_code.co_filename).is_relative_to(_OURS):
        frame = frame.f_back
        level = level + 1
    warnings.warn(warning, ExportWarning, stacklevel=level)


def is_library_file(file: str) -> bool:
    """Whether the file is PyTorch's, ours or Python's, and so not the model's."""
    if file.startswith("<") and not file.startswith(("<stdin", "<ipython")):
        return True
    is_standard = Path(file).is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in file
    return is_standard or any(Path(file).is_relative_to(folder) for folder in _LIBRARIES)


def module_label(path: str, class_name: str) -> str:
    return f"{path} ({class_name})" if path else class_name


def export_error(error: BaseException, model: object, step: str, way_out: str) -> ExportError:
    """An error that starts with the module and the line, and goes on with PyTorch's innermost complaint."""
    paths = {id(m): path for path, m in model.named_modules()} if isinstance(model, torch.nn.Module) else {}
    module = model if isinstance(model, str) else type(model).__name__
    line = ""
    chain = list(_chain(error))
    for frame, number in (entry for link in chain for entry in traceback.walk_tb(link.__traceback__)):
        owner = frame.f_locals.get("self")
        node = _fx_node(frame)
        if id(owner) in paths:
            module = module_label(paths[id(owner)], type(owner).__name__)
        if not is_library_file(frame.f_code.co_filename):
            line = f"{frame.f_code.co_filename}:{number}"
        elif node is not None:
            for path, kind in list(node.meta.get("nn_module_stack", {}).values())[-1:]:
                module = module_label(without_root(path), str(kind).rpartition(".")[2])
            line = _users_line(node.meta["stack_trace"]) or line
    if isinstance(last := chain[-1], ExportError):
        kind = ""
        cause = last.problem
        way_out = last.way_out or way_out
    else:
        kind = f"{type(last).__name__}: "
        cause = str(last).strip().split("\n\n")[0]
    reason = f"{kind}{one_line(Exception(cause), 300).rstrip('.')}"
    return ExportError(
        f"{module}{f' at {line}' if line else ''} could not be {step}: {reason}", way_out=way_out
    )


def origin_of(node: ir.Node) -> str:
    """The module and the line that a translated node came from."""
    path, class_name = (scope_of(node) or [("", "the model")])[-1]
    line = _users_line(node.metadata_props.get(STACK_TRACE, ""))
    return module_label(path, class_name.rpartition(".")[2]) + (f" at {line}" if line else "")


def _users_line(stack_trace: str) -> str | None:
    frames = reversed(STACK_FRAME.findall(stack_trace))
    return next((f"{file}:{number}" for file, number in frames if not is_library_file(file)), None)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _fx_node(frame: FrameType) -> torch.fx.Node | None:
    """After capture the user's frames are gone, but the node being worked on remembers them."""
    nodes = (frame.f_locals.get(name) for name in ("node", "n"))
    return next((n for n in nodes if isinstance(n, torch.fx.Node) and n.meta.get("stack_trace")), None)
