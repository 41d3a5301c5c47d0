"""Telling repeated layers apart, so that a rewrite does not make one of them differ from the rest."""

import re
from collections.abc import Hashable

import onnx_ir as ir

from onnxpass.analysis.scopes import scope_of, source_line
from onnxpass.analysis.shapes.facts import UnknownError
from onnxpass.errors import InputError
from onnxpass.passes.rewriting.values import made_by

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def _path_of(node: ir.Node) -> str | None:
    try:
        scope = scope_of(node)
    except InputError:  # Optimizing does not depend on the scopes being readable.
        return None
    return scope[-1].path if scope else None


def role_of(node: ir.Node) -> Hashable:
    """What a node has in common with its peers in other layers, or None if it lies in no numbered layer."""
    blanked, indices = _INDEX.subn("*", _path_of(node) or "")
    return (blanked, node.op_type, source_line(node)) if indices else None


def fusable_producer(node: ir.Node, *op_types: str) -> ir.Node:
    """The node that makes this one's first operand. The rule does not apply unless it is one of these ops."""
    first = made_by(node.inputs[0], *op_types)
    if first is None or not _in_one_layer(first, node):
        raise UnknownError
    return first


def _in_one_layer(first: ir.Node, second: ir.Node) -> bool:
    """False if a numbered layer begins or ends between the nodes. The first layer has no such neighbour."""
    paths = [_path_of(first), _path_of(second)]
    if None in paths or paths[0] == paths[1]:
        return True
    layers = [path[: max((m.end() for m in _INDEX.finditer(path)), default=0)] for path in map(str, paths)]
    return layers[0] == layers[1]
