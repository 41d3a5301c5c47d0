"""Finding the user's module and source line behind one of PyTorch's errors."""

import sysconfig
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import numpy
import onnxscript
import sympy
import torch

from onnxpass.analysis.scopes import STACK_FRAME
from onnxpass.errors import ExportError, one_line
from onnxpass.exporter.flat import without_root

_PACKAGES = (torch, numpy, sympy, onnxscript)
_LIBRARIES = (*(str(Path(p.__file__ or "").parent) for p in _PACKAGES), str(Path(__file__).parents[1]))
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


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
    module, line = model if isinstance(model, str) else type(model).__name__, ""
    chain = list(_chain(error))
    for frame, number in (entry for link in chain for entry in traceback.walk_tb(link.__traceback__)):
        owner, node = frame.f_locals.get("self"), _fx_node(frame)
        if id(owner) in paths:
            module = module_label(paths[id(owner)], type(owner).__name__)
        if not is_library_file(frame.f_code.co_filename):
            line = f"{frame.f_code.co_filename}:{number}"
        elif node is not None:
            for path, kind in list(node.meta.get("nn_module_stack", {}).values())[-1:]:
                module = module_label(without_root(path), str(kind).rpartition(".")[2])
            places = STACK_FRAME.findall(node.meta["stack_trace"])
            line = next((f"{f}:{n}" for f, n in reversed(places) if not is_library_file(f)), line)
    cause = str(chain[-1]).strip().split("\n\n")[0]
    kind = "" if isinstance(chain[-1], ExportError) else f"{type(chain[-1]).__name__}: "
    reason = f"{kind}{one_line(Exception(cause), 300).rstrip('.')}"
    return ExportError(f"{module}{f' at {line}' if line else ''} could not be {step}: {reason}; {way_out}")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _fx_node(frame: FrameType) -> torch.fx.Node | None:
    """After capture the user's frames are gone, but the node being worked on remembers them."""
    nodes = (frame.f_locals.get(name) for name in ("node", "n"))
    return next((n for n in nodes if isinstance(n, torch.fx.Node) and n.meta.get("stack_trace")), None)
