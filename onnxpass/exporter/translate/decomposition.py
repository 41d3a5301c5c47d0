"""Rewriting a captured program into functional ops that all have a translation."""

import dataclasses
import operator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from onnxpass.exporter import torch_private
from onnxpass.exporter.translate.operators import Operators

aten = torch.ops.aten

_DROPOUTS = (
    aten.dropout.default,
    aten.feature_dropout.default,
    aten.alpha_dropout.default,
    aten.feature_alpha_dropout.default,
)


def decompose(program: Any, operators: Operators) -> Any:
    """Return the program with every call rewritten as `operators` says."""
    _alias_idle_dropouts(program.graph_module)
    program = torch_private.decompose(program, operators.decompositions)
    for module in program.graph_module.modules():
        _round_sizes_down(module.graph)
    _follow_the_outputs(program)
    return program


def _alias_idle_dropouts(module: torch.fx.GraphModule) -> None:
    """Turn each dropout that drops nothing into an alias, if the program edits any tensor in place.

    Such a dropout returns its input itself. torch would export a copy, which loses the later edits.
    """
    schemas = (torch_private.schema_of(node.target) for node in module.graph.nodes)
    if not any(schema is not None and schema.is_mutable for schema in schemas):
        return
    for node in module.graph.nodes:
        if node.target in _DROPOUTS and len(node.args) == 3 and (not node.args[2] or node.args[1] == 0):
            node.target = aten.alias.default
            node.args = node.args[:1]
    module.recompile()


def _follow_the_outputs(program: Any) -> None:
    """Point the signature at the graph's present outputs, since type promotion may have cast them."""
    results = program.graph.output_node().args[0]
    for spec, result in zip(program.graph_signature.output_specs, results, strict=True):
        if isinstance(result, torch.fx.Node):
            spec.arg = dataclasses.replace(spec.arg, name=result.name)


def _round_sizes_down(graph: torch.fx.Graph) -> None:
    """Rewrite `a // b` on sizes as `(a - a % b) // b`.

    ONNX's Div rounds toward zero, which breaks `-(-n // 4)`.
    """
    for node in graph.find_nodes(op="call_function", target=operator.floordiv):
        dividend, divisor = node.args
        a, b = torch.fx.map_arg(node.args, lambda operand: operand.meta["val"])
        if isinstance(node.meta["val"], torch.SymInt) and not statically_known_true((a >= 0) & (b >= 0)):
            with graph.inserting_before(node):
                rest = graph.call_function(operator.mod, (dividend, divisor))
                multiple = graph.call_function(operator.sub, (dividend, rest))
            rest.meta = node.meta | {"val": a % b}
            multiple.meta = node.meta | {"val": a - a % b}
            node.args = multiple, divisor
