"""A sentence's embedding from its tokens' states: as nodes for the graph, and in PyTorch to verify those.

Both work in float32 whatever the model's type, since a sum over tokens overflows float16.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional

from onnxpass.exporter.hf.loading.sentence_modules import ACTIVATIONS, OUTPUT, SentenceModule
from onnxpass.graph.builder import Builder
from onnxpass.graph.inference import opset_of
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import Frame, scope_of, set_scope
from onnxpass.ops.shapes.facts import known
from onnxpass.opsets.conversion import convert

STATES, MASK = "last_hidden_state", "attention_mask"
_FLOAT = ir.DataType.FLOAT
# The nodes are written for the first opset that has all their ops, and then converted.
_OPSET = 20


def embed(modules: Sequence[SentenceModule], states: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Compute the embeddings in PyTorch."""
    x = states.float()
    for _, kind, choices, weight, bias in modules:
        if kind == "Pooling":
            rows = [
                [_pool(mode, row, kept.nonzero()[:, 0]) for mode in choices]
                for row, kept in zip(x, mask, strict=True)
            ]
            x = torch.stack([torch.cat(row) for row in rows])
        elif kind == "Dense":
            x = getattr(torch.nn, choices[0])()(functional.linear(x, known(weight), bias))
        elif kind == "LayerNorm":
            x = functional.layer_norm(x, x.shape[1:], weight, bias)
        else:
            x = functional.normalize(x)
    return x.to(states.dtype)


def _pool(mode: str, states: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Pool one row's states over its real tokens, which are at `places`."""
    tokens = states[places]
    pooled: torch.Tensor = {
        "cls": tokens[0],
        "lasttoken": tokens[-1],
        "max": tokens.amax(0),
        "mean": tokens.mean(0),
        "mean_sqrt_len_tokens": tokens.sum(0) / len(tokens) ** 0.5,
        "weightedmean": (places + 1).float() @ tokens / (places + 1).sum(),
    }[mode]
    return pooled


def add_embedding(modules: Sequence[SentenceModule], width: int, model: ir.Model) -> None:
    """Give the model one more output, of this width. Each module's nodes get its folder's name as a scope."""
    graph = model.graph
    build = Builder(Names.of_values(model))
    ports = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    states = ports[STATES]
    made = list[ir.Node]()
    root = scope_of(known(states.producer()))[:1] or (Frame("", ""),)
    x = states
    for module in modules:
        nodes: list[ir.Node] = []
        x = _nodes_of(module, x, ports[MASK], build.into(nodes.append), graph)
        if module is modules[-1]:
            x = build.op("Cast", x, to=states.dtype, outputs=[OUTPUT])
        for node in nodes:
            set_scope(node, (*root, Frame(module.path, f"sentence_transformers.{module.kind}")))
        made += nodes
    graph.extend(made)
    x.type = states.type
    x.shape = ir.Shape([known(states.shape)[0], width])
    graph.outputs.append(x)
    convert(model, opset_of(graph), dict.fromkeys(made, _OPSET))


def _nodes_of(
    module: SentenceModule, x: ir.Value, mask: ir.Value, build: Builder, graph: ir.Graph
) -> ir.Value:
    """Build one module's nodes on `x`, and add its weights to the graph."""

    def stored(name: str, tensor: torch.Tensor | None) -> ir.Value | None:
        if tensor is None:
            return None
        value = ir.val(
            build.fresh_name(f"{module.path}.{name}"), const_value=ir.Tensor(tensor.contiguous().numpy())
        )
        graph.register_initializer(value)
        return value

    op = build.op
    if module.kind == "Pooling":
        x = op("Cast", x, to=_FLOAT)
        kept = op("Unsqueeze", op("Cast", mask, to=_FLOAT), build.constant([2]))
        return op("Concat", *(_pooling_nodes(mode, x, kept, build) for mode in module.choices), axis=1)
    if module.kind == "Normalize":
        return op("Div", x, op("Max", op("ReduceL2", x, build.constant([1])), build.constant(1e-12)))
    if module.kind == "LayerNorm":
        return op(
            "LayerNormalization", x, stored("norm.weight", module.weight), stored("norm.bias", module.bias)
        )
    x = op("MatMul", x, stored("linear.weight_transpose", known(module.weight).T))
    x = x if module.bias is None else op("Add", x, stored("linear.bias", module.bias))
    return op(ACTIVATIONS[module.choices[0]], x)


def _pooling_nodes(mode: str, x: ir.Value, kept: ir.Value, build: Builder) -> ir.Value:
    """Build one pooling mode. `kept` is the mask as floats, with the shape [batch, tokens, 1]."""
    op, constant = build.op, build.constant
    if mode == "max":
        masked = op("Where", op("Cast", kept, to=ir.DataType.BOOL), x, constant(np.finfo(np.float32).min))
        return op("ReduceMax", masked, constant([1]), keepdims=0)
    if mode in ("cls", "lasttoken", "weightedmean"):
        length = op("Gather", op("Shape", kept), constant(1))
        places = op("Cast", op("Range", constant(0), length, constant(1)), to=_FLOAT)
        rising = op("Mul", kept, op("Unsqueeze", op("Add", places, constant(1.0)), constant([1])))
        if mode != "weightedmean":
            place = op("ArgMax", kept if mode == "cls" else rising, axis=1)
            across = op("Concat", constant([1, 1]), op("Shape", x, start=2), axis=0)
            return op("Squeeze", op("GatherElements", x, op("Expand", place, across), axis=1), constant([1]))
        kept = rising
    total = op("ReduceSum", op("Mul", x, kept), constant([1]), keepdims=0)
    count = op("Max", op("ReduceSum", kept, constant([1]), keepdims=0), constant(1e-9))
    return op("Div", total, op("Sqrt", count) if mode == "mean_sqrt_len_tokens" else count)
