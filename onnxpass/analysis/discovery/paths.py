"""Scopes from the paths in names: `model/block_0/MatMul` on a node, `layers.3.mlp.weight` on a weight."""

import functools
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxpass.analysis.ops import is_product
from onnxpass.analysis.roles import Role, Roles
from onnxpass.analysis.scopes import INFERRED, MAX_DEPTH, Frame, Scope, scope_from_folder

_PARAMETER = re.compile(r"(\w+(?:\.\w+)*)\.[^\W\d]\w*")
_NUMBER = re.compile(r"([._-]?\d{1,18})+$")


def named_scopes(nodes: Sequence[ir.Node], roles: Roles) -> dict[ir.Node, Scope]:
    """For the nodes whose names, or whose weights' names, hold a path: its modules, without the root."""
    found: dict[ir.Node, Scope] = {}
    by_weight = []
    for node in nodes:
        if scope := _in_folder(node.name) or (_in_folder(node.outputs[0].name) if node.outputs else ()):
            found[node] = scope
            continue
        for value in node.inputs:
            # Tools merge equal weights, and then the name is that of just one reader's.
            is_own = value is not None and roles.of(value) is Role.WEIGHT and len(value.uses()) == 1
            if is_own and value is not None and (scope := _of_weight(value, found)):
                found[node] = scope
                by_weight.append(node)
                break
    leading = (
        pair for node in by_weight if not is_product(node) for pair in _leading_up_to(node, found, roles)
    )
    return dict(leading) | found


def _in_folder(name: str | None) -> Scope:
    # TensorFlow Lite joins the names of fused ops with semicolons.
    return _of_folder(name.partition(";")[0].rpartition("/")[0]) if name and "/" in name else ()


def _of_weight(value: ir.Value, found: Mapping[ir.Node, Scope]) -> Scope:
    if (maker := value.producer()) is not None and maker in found:
        return found[maker]
    if match := _PARAMETER.fullmatch(value.name or ""):
        return _of_folder(re.sub(r"\.(?!\d+(\.|$))", "/", match[1]))
    return _in_folder(value.name)


@functools.lru_cache(maxsize=4096)
def _of_folder(folder: str) -> Scope:
    """A module's class is its name without the number, so that `block_0` and `block_1` are of one kind."""
    frames = scope_from_folder(folder)[1 : MAX_DEPTH - 4]
    words = (_NUMBER.sub("", frame.path[-256:]).rpartition(".")[2] or "module" for frame in frames)
    return tuple(Frame(frame.path, f"{INFERRED}.{word}") for frame, word in zip(frames, words, strict=True))


def _leading_up_to(
    last: ir.Node, named: Mapping[ir.Node, Scope], roles: Roles
) -> list[tuple[ir.Node, Scope]]:
    """The steps of a norm that come before its weight: the light nodes that only `last` needs."""
    inside = {last: None}
    for node in (pending := [last]):
        for maker in node.predecessors():
            if maker in named or maker in inside or roles.of_node(maker) is not Role.ACTIVATION:
                continue
            # What reads another module's result, such as a residual addition, is no part of the norm.
            is_fresh = any(source in named or is_product(source) for source in (maker, *maker.predecessors()))
            if not is_fresh and all(reader in inside for reader in maker.successors()):
                inside[maker] = None
                pending.append(maker)
    return [(node, named[last]) for node in inside] if len(inside) < 16 else []
