"""Warnings that point at the user's call, and errors that name the user's module and line."""

import itertools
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
    """A warning from onnxpass's exporter, as opposed to one from torch or transformers."""


def warn(warning: str | ExportWarning) -> None:
    """Issue an `ExportWarning` that points at the first caller outside onnxpass."""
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
    """Return an error that names the user's module and line, and then PyTorch's innermost complaint.

    Args:
        model: The exported model, or a name to use if the traceback shows none of its modules.
        step: Completes "could not be ...", such as "captured".
        way_out: The advice, unless the innermost error is ours and has its own.
    """
    chain = list(_causes(error))
    last = chain[-1]
    if isinstance(last, ExportError):
        prefix = ""
        cause = last.problem
        way_out = last.way_out or way_out
    else:
        prefix = f"{type(last).__name__}: "
        cause = str(last).strip().split("\n\n")[0]
    reason = prefix + one_line(Exception(cause), 300).rstrip(".")
    return ExportError(f"{_place_of(chain, model)} could not be {step}: {reason}", way_out=way_out)


def _place_of(chain: list[BaseException], model: object) -> str:
    """Return the innermost of the user's modules and lines that the tracebacks pass through."""
    paths = {id(m): path for path, m in model.named_modules()} if isinstance(model, torch.nn.Module) else {}
    module = model if isinstance(model, str) else type(model).__name__
    line = ""
    frames = itertools.chain.from_iterable(traceback.walk_tb(link.__traceback__) for link in chain)
    for frame, number in frames:
        owner = frame.f_locals.get("self")
        if id(owner) in paths:
            module = module_label(paths[id(owner)], type(owner).__name__)
        if not is_library_file(frame.f_code.co_filename):
            line = f"{frame.f_code.co_filename}:{number}"
        elif (node := _fx_node(frame)) is not None:
            if stack := node.meta.get("nn_module_stack"):
                path, kind = list(stack.values())[-1]
                module = module_label(without_root(path), str(kind).rpartition(".")[2])
            line = _users_line(node.meta["stack_trace"]) or line
    return f"{module} at {line}" if line else module


def describe_origin(node: ir.Node) -> str:
    """Describe the module and the source line that a translated node came from."""
    path, class_name = (scope_of(node) or [("", "the model")])[-1]
    line = _users_line(node.metadata_props.get(STACK_TRACE, ""))
    return module_label(path, class_name.rpartition(".")[2]) + (f" at {line}" if line else "")


def _users_line(stack_trace: str) -> str | None:
    """Return the innermost `file:line` of a node's stack trace that is the model's own code."""
    frames = reversed(STACK_FRAME.findall(stack_trace))
    return next((f"{file}:{number}" for file, number in frames if not is_library_file(file)), None)


def is_caused_by(error: BaseException, kind: type[BaseException]) -> bool:
    return any(isinstance(cause, kind) for cause in _causes(error))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _fx_node(frame: FrameType) -> torch.fx.Node | None:
    """Return the FX node that a frame works on. After capture only it remembers the user's lines."""
    nodes = (frame.f_locals.get(name) for name in ("node", "n"))
    return next((n for n in nodes if isinstance(n, torch.fx.Node) and n.meta.get("stack_trace")), None)
