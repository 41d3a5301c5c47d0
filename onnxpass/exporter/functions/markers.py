"""Recording the signature of each module call during capture.

Hooks pass a call's tensors to a marker op, before and after `forward`. Nothing reads a marker's result, so
it cannot change the model. The hooks keep no state, so they work inside `torch.cond` and strict capture.

    y = block(x, mask)   ->   mark([x, mask], closes=0);  y = ...;  mark([x, mask, y], closes=1)
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir
import torch

from onnxpass.exporter import torch_private
from onnxpass.exporter.inputs import trees

DOMAIN, MARK = "onnxpass.export", "Mark"
# A recorded tensor's role. State is a tensor inside an object, such as a cache.
ARGUMENT, STATE, RESULT, RETURNED_STATE = "a", "s", "r", "o"

_library = torch.library.Library("onnxpass", "FRAGMENT")
_library.define(
    "mark(Tensor[] tensors, str path, str labels, int closes) -> Tensor", alias_analysis="CONSERVATIVE"
)
_library.impl("mark", lambda *_: torch.empty(0), "CompositeExplicitAutograd")
torch.library.register_fake("onnxpass::mark", lambda *_: torch.empty(0), lib=_library)
mark = torch.fx.node.has_side_effect(torch.ops.onnxpass.mark.default)


class Recorded(NamedTuple):
    """A tensor that a marker holds.

    `kind` is one of the four roles, and `name` its path among the arguments.
    """

    kind: str
    name: str
    value: Any


def recorded_tensors(labels: str, values: Sequence[Any]) -> list[Recorded]:
    """Pair a marker's tensors with its labels, which have one line for each: a role's letter, then a name."""
    return [Recorded(label[0], label[1:], v) for label, v in zip(labels.split("\n"), values, strict=False)]


def translate_mark(tensors: Sequence[ir.Value], path: str, labels: str, closes: int) -> ir.Value:
    attributes = [
        ir.AttrString("path", path),
        ir.AttrString("labels", labels),
        ir.AttrInt64("closes", closes),
    ]
    return torch_private.emit(ir.Node(DOMAIN, MARK, tensors, attributes))[0]


def is_mark(node: ir.Node) -> bool:
    return node.op_type == MARK and node.domain == DOMAIN


def remove_marks(marks: Sequence[ir.Node]) -> None:
    for node in marks:
        if node.graph is not None:
            node.graph.remove(node, safe=True)


def record_calls(
    modules: Mapping[str, torch.nn.Module], plugins: Sequence[str] = (), sink: list[Any] | None = None
) -> None:
    """Hook the modules so that each call is captured between two markers. `preserved` removes the hooks.

    `sink` collects the markers' results, for a tracer that would drop them.
    """
    for path, module in modules.items():
        hooks = _Hooks(path, module, path in plugins, sink)
        # Inside the user's own hooks, so that these see what `forward` sees.
        module.register_forward_pre_hook(hooks.enter, with_kwargs=True)
        module.register_forward_hook(hooks.leave, with_kwargs=True, prepend=True)


class Arguments:
    """Names a call's arguments and puts them in `forward`'s order. Dynamo cannot trace `Signature.bind`."""

    def __init__(self, module: torch.nn.Module) -> None:
        try:
            parameters = list(inspect.signature(module.forward).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        self._positional = [
            p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        ]
        self._keywords = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")

    def tensors(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[trees.Leaf]:
        """Return the call's tensors, in the order of `forward`'s parameters."""
        named = dict(zip(self._positional, args, strict=False))
        named[self._rest + "*"] = tuple(args[len(self._positional) :])
        for name in [*self._keywords, *sorted(kwargs)]:
            if name in kwargs:
                named[name] = kwargs[name]
        return trees.tensors(named)


class _Hooks:
    def __init__(self, path: str, module: torch.nn.Module, is_plugin: bool, sink: list[Any] | None) -> None:
        self._path = path
        self._arguments = Arguments(module)
        self._is_plugin = is_plugin
        self._sink = sink

    def enter(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._record(self._arguments.tensors(args, kwargs), [], closes=0)

    def leave(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> Any:
        arguments = self._arguments.tensors(args, kwargs)
        if self._is_plugin:
            # A placeholder that returns an argument must still have a result of its own.
            returned = [r for r in trees.tensors(result) if any(r.value is a.value for a in arguments)]
            if copies := {r.path: r.value.clone() for r in returned if not r.is_state}:
                result = trees.rebuild(result, copies)
        self._record(arguments, trees.tensors(result), closes=1)
        return result

    def _record(self, arguments: list[trees.Leaf], results: list[trees.Leaf], *, closes: int) -> None:
        labels = [(STATE if leaf.is_state else ARGUMENT) + _name(leaf) for leaf in arguments]
        labels += [RETURNED_STATE if leaf.is_state else RESULT for leaf in results]
        marker = mark([leaf.value for leaf in (*arguments, *results)], self._path, "\n".join(labels), closes)
        if self._sink is not None:
            self._sink.append(marker)


def _name(leaf: trees.Leaf) -> str:
    return ".".join([str(key).replace("*", "").replace("\n", " ") for key in leaf.path])
