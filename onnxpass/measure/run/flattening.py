"""Making a *flattened* copy of a model: its functions are inlined, and its random ops seeded."""

import contextlib
from collections.abc import Iterator

import onnx_ir as ir

from onnxpass import storage
from onnxpass.errors import InputError, OnnxPassError
from onnxpass.framework.rollback import restored_on_error
from onnxpass.graph.dead_code import live_nodes
from onnxpass.graph.purity import is_random
from onnxpass.graph.unrolling import unroll
from onnxpass.graph.walking import all_nodes, nested_nodes, subgraphs
from onnxpass.measure.run.runtime import ModelOrPath
from onnxpass.opsets.conversion import align
from onnxpass.rewrite.functions.inlining import inline

# On a node of a flattened model: the function that held it, and its name there.
FUNCTION = "onnxpass.measure.function"
NAME_IN_FUNCTION = "onnxpass.measure.node"
# Seeds count from 1, since onnxruntime draws the same numbers for 0, up to what a float32 holds exactly.
_SEEDS = 2**24


def flattened(source: ModelOrPath, seed: int = 0, *, keeps_loops: bool = False) -> ir.Model:
    """Return a copy of the model with its loops unrolled, its functions inlined and its random ops seeded."""
    model = _copy(source) if isinstance(source, ir.Model) else storage.load(source)
    if not keeps_loops:
        unroll(model)
    for function in model.functions.values():
        for node in nested_nodes(function.graph):
            node.metadata_props[FUNCTION] = function.name
            node.metadata_props[NAME_IN_FUNCTION] = node.name or ""
    if model.functions:
        # If that fails, a call counts as one node.
        with contextlib.suppress(OnnxPassError), restored_on_error(model):
            align(model)
            inline(model, list(model.functions.values()))
    if any(map(is_random, all_nodes(model))):
        for number, node in enumerate(_live_random_nodes(model.graph)):
            own = 1 + (seed + number) % _SEEDS
            given = ir.AttrInt64("seed", own) if node.op_type == "Dropout" else ir.AttrFloat32("seed", own)
            node.attributes.setdefault("seed", given)
    return model


def _copy(model: ir.Model) -> ir.Model:
    try:
        return model.clone()
    except RuntimeError:
        raise InputError("a node of the model reads a value before it is computed; sort the graph") from None


def _live_random_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield the random nodes that an output needs, so that dead ones do not shift the others' seeds."""
    for node in live_nodes(graph):
        if is_random(node):
            yield node
        for inner in subgraphs(node):
            yield from _live_random_nodes(inner)
