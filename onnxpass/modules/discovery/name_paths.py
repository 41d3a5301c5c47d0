"""Reading scopes from names: `model/block_0/MatMul` on a node, `layers.3.mlp.weight` on a weight."""

import collections
import functools
import re
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.scopes import INFERRED, MAX_DEPTH, Frame, Scope, scope_from_folder
from onnxpass.ops.traits import is_product

_MOST_STEPS = 16
_PARAMETER = re.compile(r"(\w+(?:\.\w+)*)\.[^\W\d]\w*")
_NUMBER = re.compile(r"([._-]?\d{1,18})+$")


def named_scopes(nodes: Sequence[ir.Node], roles: Roles) -> dict[ir.Node, Scope]:
    """Return a scope, without the root, for each node whose name or whose weight's name holds a path."""
    found: dict[ir.Node, Scope] = {}
    reads = collections.Counter(value for node in nodes for value in node.inputs)
    by_weight = []
    for node in nodes:
        if scope := _in_folder(node.name) or (_in_folder(node.outputs[0].name) if node.outputs else ()):
            found[node] = scope
            continue
        for value in node.inputs:
            # Tools merge equal weights, and then the name is that of just one consumer's.
            is_own = reads[value] == 1 and roles.of(value) is Role.WEIGHT
            if is_own and value is not None and (scope := _of_weight(value, found)):
                found[node] = scope
                by_weight.append(node)
                break
    norms = (node for node in by_weight if not is_product(node))
    return {step: found[last] for last in norms for step in _steps_before(last, found, reads, roles)} | found


def _in_folder(name: str | None) -> Scope:
    """Return the scope that the part of a name before its last slash spells."""
    # TensorFlow Lite joins the names of fused ops with semicolons.
    return _of_folder(name.partition(";")[0].rpartition("/")[0]) if name and "/" in name else ()


def _of_weight(value: ir.Value, found: Mapping[ir.Node, Scope]) -> Scope:
    """Return the scope that a weight's producer has, or that its name spells."""
    if (producer := value.producer()) is not None and producer in found:
        return found[producer]
    if match := _PARAMETER.fullmatch(value.name or ""):
        return _of_folder(re.sub(r"\.(?!\d+(\.|$))", "/", match[1]))
    return _in_folder(value.name)


@functools.lru_cache(maxsize=4096)
def _of_folder(folder: str) -> Scope:
    """Return the scope of `a/block_0`. A class is a name without its number, so all blocks are one kind."""
    frames = scope_from_folder(folder)[1 : MAX_DEPTH - 4]
    words = (_NUMBER.sub("", frame.path[-256:]).rpartition(".")[2] or "module" for frame in frames)
    return tuple(Frame(frame.path, f"{INFERRED}.{word}") for frame, word in zip(frames, words, strict=True))


def _steps_before(
    last: ir.Node, named: Mapping[ir.Node, Scope], reads: Mapping[ir.Value | None, int], roles: Roles
) -> list[ir.Node]:
    """Return the nodes of a norm that only `last`, the node that applies its weight, depends on."""
    steps = [last]
    read_inside = collections.Counter[ir.Value | None]()
    for node in steps:
        for value in node.inputs:
            read_inside[value] += 1
            producer = value.producer() if value is not None and read_inside[value] == reads[value] else None
            if producer is None or producer.outputs[1:] or roles.of_node(producer) is not Role.ACTIVATION:
                continue
            # What reads another module's result, such as a residual addition, is no part of the norm.
            if not any(
                source in named or is_product(source) for source in (producer, *producer.predecessors())
            ):
                steps.append(producer)
    return steps if len(steps) <= _MOST_STEPS else []
