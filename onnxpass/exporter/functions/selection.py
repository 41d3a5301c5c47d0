"""Which of the user's modules become functions, under which names, and with which attributes."""

import dataclasses
import enum
import functools
import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxpass.errors import InputError
from onnxpass.exporter import torch_private
from onnxpass.exporter.messages import warn
from onnxpass.framework.options import read_selectors
from onnxpass.modules.selectors import Selector, find, means_auto, outermost
from onnxpass.modules.tree import Module
from onnxpass.tensors.tiles import SMALL_ELEMENTS


@dataclasses.dataclass(frozen=True)
class SelectedModule:
    """A module whose calls become calls of a function.

    Attributes:
        is_named: False if `export_modules_as_functions=True` selected it, along with every other.
        is_bodiless: Whether it is a plugin whose body may be left out if it cannot be captured.
    """

    module: torch.nn.Module
    name: str
    is_named: bool = True
    is_plugin: bool = False
    is_bodiless: bool = False

    @property
    def domain(self) -> str:
        return str(type(self.module).__module__)


def select(
    model: Any,
    wanted: Any,
    plugins: Iterable[tuple[str, bool]] = (),
    repeated: Callable[[], Collection[str]] = tuple,
) -> dict[str, SelectedModule]:
    """Return the modules that become functions, by path.

    Args:
        wanted: The value of `export_modules_as_functions`.
        plugins: The selector of each as-plugin pass, and whether that keeps the body.
        repeated: Gives the paths that `auto` selects.
    """
    named = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    modules = {path: module for path, module in named if _can_be_hooked(module)}
    find_paths = functools.partial(_paths, root=_tree(model, modules), modules=modules, repeated=repeated)
    selected = _wanted_modules(wanted, modules, find_paths)
    for selector, keeps_body in plugins:
        for pattern, _ in _patterns(selector):
            renamed = [path for path, choice in selected.items() if choice.name == pattern]
            for path in renamed or find_paths(pattern):
                name = selected[path].name if path in selected else type(modules[path]).__name__
                selected[path] = SelectedModule(
                    modules[path], name, is_plugin=True, is_bodiless=not keeps_body
                )
    return selected


def _wanted_modules(
    wanted: Any, modules: Mapping[str, torch.nn.Module], find_paths: Callable[[type | str], list[str]]
) -> dict[str, SelectedModule]:
    if wanted is True:
        return {path: SelectedModule(m, type(m).__name__, is_named=False) for path, m in modules.items()}
    selected = {}
    for pattern, name in _patterns(wanted or ()):
        paths = find_paths(pattern)
        if not paths:
            label = getattr(pattern, "__name__", pattern)
            warn(f"export_modules_as_functions: {label!r} finds no module in the model")
        for path in paths:
            if name or path not in selected:
                selected[path] = SelectedModule(modules[path], name or type(modules[path]).__name__)
    return selected


def annotated_members(module: torch.nn.Module) -> dict[str, ir.Attr]:
    """Return a module's function attributes: the annotated members that an attribute can hold."""
    attributes = {}
    for base in reversed(type(module).__mro__):
        annotations = {} if base in torch.nn.Module.__mro__ else inspect.get_annotations(base)
        for name, annotation in annotations.items():
            value = None if name.startswith("_") else getattr(module, name, None)
            if not _is_weight(module, name, base) and (attribute := as_attribute(name, value)) is not None:
                attributes[name] = _as_annotated(attribute, annotation)
    return attributes


def _as_annotated(attribute: ir.Attr, annotation: object) -> ir.Attr:
    """Give an attribute its annotated type, so that `scale: float = 1` is a float as in other instances."""
    words = set(re.findall(r"\w+", str(annotation)))  # It may be text already, and nested in any way.
    if "float" in words and attribute.type == ir.AttributeType.INT:
        return ir.AttrFloat32(attribute.name, float(attribute.as_int()))
    if "float" in words and attribute.type == ir.AttributeType.INTS:
        return ir.AttrFloat32s(attribute.name, list(map(float, attribute.as_ints())))
    if "str" in words and attribute.type == ir.AttributeType.INTS and not attribute.as_ints():
        return ir.AttrStrings(attribute.name, [])
    return attribute


def as_attribute(name: str, value: Any) -> ir.Attr | None:
    """Convert a Python value to an ONNX attribute. None if no attribute can hold it."""
    value = _plain(value)
    if isinstance(value, list | tuple):
        return _as_list_attribute(name, list(map(_plain, value)))
    if isinstance(value, torch.Tensor):
        return ir.AttrTensor(name, torch_private.onnx_tensor(value.detach()))
    if isinstance(value, torch.dtype):
        return ir.AttrInt64(name, int(torch_private.onnx_dtype(value)))
    if isinstance(value, int):
        return ir.AttrInt64(name, int(value))
    if isinstance(value, float):
        return ir.AttrFloat32(name, value)
    return ir.AttrString(name, value) if isinstance(value, str) else None


def _as_list_attribute(name: str, items: list[Any]) -> ir.Attr | None:
    if all(isinstance(item, int) for item in items):
        return ir.AttrInt64s(name, list(map(int, items)))
    if all(isinstance(item, int | float) for item in items):
        return ir.AttrFloat32s(name, list(map(float, items)))
    if all(isinstance(item, str) for item in items):
        return ir.AttrStrings(name, items)
    if all(isinstance(item, torch.Tensor) for item in items):
        return ir.AttrTensors(name, [torch_private.onnx_tensor(item.detach()) for item in items])
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return value.value if isinstance(value, enum.Enum) else value


def _is_weight(module: torch.nn.Module, name: str, annotator: type) -> bool:
    """Whether an annotated member is a weight, which is an input of the call and not an attribute.

    Parameters and most buffers are annotated only for type checkers. A user's small buffer is an attribute.
    """
    if name in dict(module.named_parameters(recurse=False, remove_duplicate=False)):
        return True
    buffer = dict(module.named_buffers(recurse=False, remove_duplicate=False)).get(name)
    is_torch = annotator.__module__.startswith("torch.")
    if buffer is None:
        return is_torch and isinstance(getattr(module, name, None), torch.Tensor)
    return is_torch or buffer.numel() > SMALL_ELEMENTS


def _patterns(wanted: Any) -> list[tuple[type | str, str | None]]:
    """Return each class or pattern with its new name, if any, sorted so that a set's order is fixed."""
    items = [wanted] if isinstance(wanted, str | type) else wanted
    if not isinstance(items, Iterable) or not all(isinstance(item, str | type) for item in items):
        raise InputError(
            f"export_modules_as_functions takes True, or a set of classes or selectors, not {wanted!r}"
        )
    patterns: list[tuple[type | str, str | None]] = []
    for item in sorted(items, key=str):
        name = items[item] if isinstance(items, Mapping) else None
        if isinstance(item, str):
            patterns += [(s.pattern, name or s.new_name) for s in map(Selector.parse, read_selectors(item))]
        elif issubclass(item, torch.nn.Module):
            patterns.append((item, name))
        else:
            raise InputError(
                f"export_modules_as_functions has {item.__name__}, which is not a torch.nn.Module"
            )
    return patterns


def _paths(
    pattern: type | str,
    root: Module,
    modules: Mapping[str, torch.nn.Module],
    repeated: Callable[[], Collection[str]],
) -> list[str]:
    """Return the paths of the modules that a class or a selector's pattern matches."""
    if isinstance(pattern, type):
        return [path for path, module in modules.items() if type(module) is pattern]
    if means_auto(pattern, root):
        return [path for path in modules if path in repeated()]
    return [match.path for match in outermost(root, find(root, pattern)) if match.path in modules]


def _can_be_hooked(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return False
    return type(module).forward is not torch.nn.Module.forward or "forward" in vars(module)


def _tree(model: torch.nn.Module, modules: Mapping[str, torch.nn.Module]) -> Module:
    """Build the module tree that selectors match, as an export would record it: without containers."""
    nodes = {}
    for path, module in {"": model, **modules}.items():
        nodes[path] = Module(path, f"{type(module).__module__}.{type(module).__qualname__}")
        parent = path.rpartition(".")[0]
        while parent not in nodes:
            parent = parent.rpartition(".")[0]
        if path:
            nodes[parent].children.append(nodes[path])
    return nodes[""]
