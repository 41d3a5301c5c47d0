"""Which of the user's modules become functions, under which names, and with which attributes."""

import dataclasses
import enum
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
    """A module whose calls become calls of a function. `is_named` is false where `True` selected it."""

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
    """Read `export_modules_as_functions`, and add what the as-plugin passes select. The keys are paths.

    `repeated` gives the paths that `auto` means.
    """
    named = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    modules = {path: module for path, module in named if _can_be_hooked(module)}
    root = _tree(model, modules)
    selected = {}
    if wanted is True:
        selected = {
            path: SelectedModule(module, type(module).__name__, False) for path, module in modules.items()
        }
    for pattern, name in _patterns(wanted) if wanted and wanted is not True else ():
        paths = _paths(pattern, root, modules, repeated)
        if not paths:
            label = getattr(pattern, "__name__", pattern)
            warn(f"export_modules_as_functions: {label!r} finds no module in the model")
        for path in paths:
            if name or path not in selected:
                selected[path] = SelectedModule(modules[path], name or type(modules[path]).__name__)
    for selector, keeps_body in plugins:
        for pattern, _ in _patterns(selector):
            renamed = [path for path, choice in selected.items() if choice.name == pattern]
            for path in renamed or _paths(pattern, root, modules, repeated):
                name = selected[path].name if path in selected else type(modules[path]).__name__
                selected[path] = SelectedModule(
                    modules[path], name, is_plugin=True, is_bodiless=not keeps_body
                )
    return selected


def annotated_members(module: torch.nn.Module) -> dict[str, ir.Attr]:
    """The members that the class annotates and the instance sets, where an attribute can hold them."""
    attributes = {}
    for base in reversed(type(module).__mro__):
        annotations = {} if base in torch.nn.Module.__mro__ else inspect.get_annotations(base)
        for name, annotation in annotations.items():
            value = None if name.startswith("_") else getattr(module, name, None)
            if not _is_weight(module, name, base) and (attribute := as_attribute(name, value)) is not None:
                attributes[name] = _as_annotated(attribute, annotation)
    return attributes


def _as_annotated(attribute: ir.Attr, annotation: object) -> ir.Attr:
    """`scale: float = 1` and an empty `list[str]` get the type that other instances give that attribute."""
    words = set(re.findall(r"\w+", str(annotation)))  # It may be text already, and nested in any way.
    if "float" in words and attribute.type == ir.AttributeType.INT:
        return ir.AttrFloat32(attribute.name, float(attribute.as_int()))
    if "float" in words and attribute.type == ir.AttributeType.INTS:
        return ir.AttrFloat32s(attribute.name, list(map(float, attribute.as_ints())))
    if "str" in words and attribute.type == ir.AttributeType.INTS and not attribute.as_ints():
        return ir.AttrStrings(attribute.name, [])
    return attribute


def as_attribute(name: str, value: Any) -> ir.Attr | None:
    value = _plain(value)
    if isinstance(value, torch.Tensor):
        return ir.AttrTensor(name, torch_private.onnx_tensor(value.detach()))
    if isinstance(value, torch.dtype):
        return ir.AttrInt64(name, int(torch_private.onnx_dtype(value)))
    is_list = isinstance(value, list | tuple)
    items = list(map(_plain, value)) if is_list else [value]
    if all(isinstance(item, int) for item in items):
        return ir.AttrInt64s(name, list(map(int, items))) if is_list else ir.AttrInt64(name, int(value))
    if all(isinstance(item, int | float) for item in items):
        return ir.AttrFloat32s(name, list(map(float, items))) if is_list else ir.AttrFloat32(name, value)
    if all(isinstance(item, str) for item in items):
        return ir.AttrStrings(name, items) if is_list else ir.AttrString(name, value)
    if all(isinstance(item, torch.Tensor) for item in items):
        return ir.AttrTensors(name, [torch_private.onnx_tensor(item.detach()) for item in items])
    return None


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return value.value if isinstance(value, enum.Enum) else value


def _is_weight(module: torch.nn.Module, name: str, annotator: type) -> bool:
    """Parameters are annotated for type checkers, and so are most buffers. They are inputs of the call."""
    if name in dict(module.named_parameters(recurse=False, remove_duplicate=False)):
        return True
    buffer = dict(module.named_buffers(recurse=False, remove_duplicate=False)).get(name)
    is_torch = annotator.__module__.startswith("torch.")
    if buffer is None:
        return is_torch and isinstance(getattr(module, name, None), torch.Tensor)
    return is_torch or buffer.numel() > SMALL_ELEMENTS


def _patterns(wanted: Any) -> list[tuple[type | str, str | None]]:
    """Each class or pattern, with its new name if it has one, in an order that no hash decides."""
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
    """The tree that selectors match, as an export would record it: without containers."""
    nodes = {}
    for path, module in {"": model, **modules}.items():
        nodes[path] = Module(path, f"{type(module).__module__}.{type(module).__qualname__}")
        parent = path.rpartition(".")[0]
        while parent not in nodes:
            parent = parent.rpartition(".")[0]
        nodes[parent].children += [nodes[path]] if path else []
    return nodes[""]
