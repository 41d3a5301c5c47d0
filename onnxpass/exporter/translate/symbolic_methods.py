"""TorchScript's graph-building API (`g.op`, values and types) for `autograd.Function.symbolic` methods."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch

from onnxpass.errors import ExportError
from onnxpass.exporter import torch_private
from onnxpass.exporter.functions.selection import as_attribute
from onnxpass.exporter.inputs import trees
from onnxpass.graph.builder import Builder
from onnxpass.graph.editing import replace_values
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import inherit_origin
from onnxpass.rewrite.functions.onnxscript_import import add_script_function

_TYPED_ATTRIBUTE = re.compile(r"(.+)_([ifstgz]|ty)")
_CONVERSIONS: dict[str, Callable[[Any], Any]] = {"i": int, "f": float}
_SCALAR_TYPES = {
    torch.float32: "Float",
    torch.float64: "Double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int64: "Long",
    torch.int32: "Int",
    torch.int16: "Short",
    torch.int8: "Char",
    torch.uint8: "Byte",
    torch.bool: "Bool",
}


@dataclasses.dataclass(frozen=True)
class ScriptType:
    """A stand-in for TorchScript's TensorType, with the methods that symbolic functions call."""

    element: torch.dtype | None
    axes: Sequence[int | None] | None

    def dtype(self) -> torch.dtype | None:
        return self.element

    def scalarType(self) -> str | None:
        return _SCALAR_TYPES.get(self.element)

    def dim(self) -> int | None:
        return None if self.axes is None else len(self.axes)

    def varyingSizes(self) -> list[int | None] | None:
        return None if self.axes is None else list(self.axes)

    def sizes(self) -> list[int | None] | None:
        return None if self.axes is None or None in self.axes else list(self.axes)

    def with_sizes(self, sizes: Sequence[int | None] | None) -> "ScriptType":
        return ScriptType(self.element, sizes)

    def with_dtype(self, dtype: torch.dtype) -> "ScriptType":
        return ScriptType(dtype, self.axes)

    def kind(self) -> str:
        return "TensorType"

    def isSubtypeOf(self, other: Any) -> bool:
        return bool(other.kind() == self.kind())


class ScriptValue:
    """A stand-in for TorchScript's Value. The results' real types come from `forward`."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value
        element = next(
            (dtype for dtype in _SCALAR_TYPES if torch_private.onnx_dtype(dtype) == value.dtype), None
        )
        axes = (
            None if value.shape is None else [size if isinstance(size, int) else None for size in value.shape]
        )
        self._type: Any = ScriptType(element, axes)

    def type(self) -> Any:
        return self._type

    def setType(self, new: Any) -> "ScriptValue":
        self._type = new
        return self

    def setTypeAs(self, other: "ScriptValue") -> "ScriptValue":
        return self.setType(other.type())

    def debugName(self) -> str:
        return self.value.name or ""


class ScriptGraph:
    """The `g` of a symbolic method. It collects the nodes that replace one call."""

    def __init__(self, model: ir.Model, opset: int, names: Names) -> None:
        self.opset = opset
        self.nodes: list[ir.Node] = []
        self._model = model
        self._build = Builder(names).into(self.nodes.append)

    def run(self, symbolic: Callable[..., Any], args: Sequence[Any], count: int) -> list[ir.Value]:
        """Call a symbolic method, and return its `count` results."""
        result = symbolic(self, *args)
        results = [item.value for item in (result if isinstance(result, list | tuple) else [result]) if item]
        if len(results) != count:
            raise ExportError(f"it returns {len(results)} values and forward {count} tensors")
        return results

    def op(self, opname: str, *args: Any, outputs: int = 1, **attributes: Any) -> Any:
        """Add a node, as TorchScript's `g.op` does."""
        domain, _, op_type = opname.rpartition("::")
        typed = [_attribute(key, value) for key, value in attributes.items() if value is not None]
        inputs = [self.input(item) for arg in args for item in _spread(arg)]
        values = self.node("" if domain == "onnx" else domain, op_type, inputs, typed, outputs)
        return ScriptValue(values[0]) if outputs == 1 else tuple(map(ScriptValue, values))

    def onnxscript_op(self, function: Any, *args: Any, outputs: int = 1, **attributes: Any) -> Any:
        add_script_function(self._model, function)
        return self.op(f"{function.opset.domain}::{function.name}", *args, outputs=outputs, **attributes)

    def node(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        attributes: list[ir.Attr],
        count: int,
    ) -> Sequence[ir.Value]:
        self._model.opset_imports.setdefault(domain, 1 if domain else self.opset)
        settings = {attribute.name: attribute for attribute in attributes}
        node = self._build.node(f"{domain}.{op_type}", *inputs, outputs=[op_type.lower()] * count, **settings)
        return node.outputs

    def input(self, arg: Any) -> ir.Value | None:
        """Return the value for an argument of `op`. A number or a tensor becomes a Constant."""
        if arg is None or isinstance(arg, ScriptValue):
            return None if arg is None else arg.value
        return self.node("", "Constant", [], [_attribute("value_t", arg)], 1)[0]


def replace_nodes(
    graph: ir.Graph,
    new_builder: Callable[[], ScriptGraph],
    build: Callable[[ScriptGraph, ir.Node], Sequence[ir.Value] | None],
) -> None:
    """Replace each node by the values that `build` returns for it. None keeps the node."""
    replaced = []
    replacements = dict[ir.Value, ir.Value]()
    for node in list(graph):
        builder = new_builder()
        results = build(builder, node)
        if results is None:
            continue
        taken = set()
        for old, new in zip(node.outputs, results, strict=True):
            if new.producer() not in builder.nodes or new in taken:
                (new,) = builder.node("", "Identity", [new], [], 1)
            new.name, new.type, new.shape = old.name, old.type, old.shape
            replacements[old] = new
            taken.add(new)
        for new_node in builder.nodes:
            inherit_origin(new_node, node)
        graph.insert_before(node, builder.nodes)
        replaced.append(node)
    replace_values(graph, replacements)
    graph.remove(replaced, safe=True)


def _spread(arg: Any) -> Sequence[Any]:
    """Return the inputs that one argument of `op` stands for. A list of numbers is one constant."""
    is_values = isinstance(arg, list | tuple) and not all(map(trees.is_scalar, arg))
    return arg if is_values else [arg]


def _attribute(key: str, value: Any) -> ir.Attr:
    """Convert a keyword of `op`, whose suffix gives its type: `eps_f=1` is the float attribute `eps`."""
    match = _TYPED_ATTRIBUTE.fullmatch(key)
    name, kind = match.groups() if match else (key, "")
    if kind == "t":
        value = torch.as_tensor(value)
    elif convert := _CONVERSIONS.get(kind):
        value = list(map(convert, value)) if isinstance(value, list | tuple) else convert(value)
    if (attribute := as_attribute(name, value)) is None:
        raise ExportError(f"attribute {key} cannot hold {value!r}")
    return attribute
