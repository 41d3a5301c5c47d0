"""Capturing a mixture of experts, through the one interface by which transformers runs every family's.

transformers' own ways loop over the experts that the data chose, or copy an expert's weights for each token.
Here the routed form is captured with two custom ops, which then become the functions of `graph/experts.py`.
The dense form runs every expert on every token, and has no shape that depends on data.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import onnx_ir as ir
import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from onnxpass.exporter.hf import transformers_private
from onnxpass.exporter.translate.custom_ops import custom_op
from onnxpass.graph import experts as functions
from onnxpass.graph.builder import Builder
from onnxpass.graph.inference import opset_of
from onnxpass.graph.ir_private import set_inputs
from onnxpass.graph.names import Names
from onnxpass.ops.shapes.facts import known
from onnxpass.tensors.layouts import original, unstacked

_FIRST_IR_WITH_FUNCTIONS = 8

_library = torch.library.Library("onnxpass", "FRAGMENT")
_library.define("sort_by_expert(Tensor choices, int count, int chosen) -> (Tensor, Tensor, Tensor)")
_library.define(
    "grouped_gemm(Tensor rows, Tensor sizes, Tensor weights, Tensor? biases, bool is_by_rows) -> Tensor"
)


def _sort_by_expert(choices: Any, count: int, chosen: int) -> tuple[Any, Any, Any]:
    order = choices.flatten().argsort()
    return order // chosen, choices.flatten().bincount(minlength=count), order.argsort().view(choices.shape)


def _sorted_shapes(choices: Any, count: int, chosen: int) -> tuple[Any, Any, Any]:
    return choices.new_empty(choices.numel()), choices.new_empty(count), choices.new_empty(choices.shape)


def _grouped_gemm(rows: Any, sizes: Any, weights: Any, biases: Any, is_by_rows: bool) -> Any:
    matrices = weights if is_by_rows else weights.transpose(1, 2)
    products = [
        torch.nn.functional.linear(group, matrices[expert], None if biases is None else biases[expert])
        for expert, group in enumerate(rows.split(sizes.tolist()))
    ]
    return torch.cat(products)


def _product_shape(rows: Any, sizes: Any, weights: Any, biases: Any, is_by_rows: bool) -> Any:
    return rows.new_empty(rows.shape[0], weights.shape[1 if is_by_rows else 2])


_library.impl("sort_by_expert", _sort_by_expert, "CompositeExplicitAutograd")
_library.impl("grouped_gemm", _grouped_gemm, "CompositeExplicitAutograd")
torch.library.register_fake("onnxpass::sort_by_expert", _sorted_shapes, lib=_library)
torch.library.register_fake("onnxpass::grouped_gemm", _product_shape, lib=_library)


@contextlib.contextmanager
def capturable_experts(model: Any, *, routed: bool) -> Iterator[None]:
    """Inside the block, the model's experts run in the routed or the dense form.

    A graph that was captured in the routed form needs `define_expert_functions`.
    """
    custom_op("onnxpass::sort_by_expert", f"{functions.DOMAIN}::{functions.SORT}")
    custom_op("onnxpass::grouped_gemm", f"{functions.DOMAIN}::{functions.GROUPED_GEMM}")
    name = "onnxpass_routed" if routed else "onnxpass_dense"
    ALL_EXPERTS_FUNCTIONS.register(name, functools.partial(_mixture, _routed if routed else _dense))
    with transformers_private.implementation(model, "experts", name):
        yield


def _mixture(
    run: Callable[..., Any], experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any
) -> Any:
    """Return the weighted sum of the chosen experts' results, which `run` gives as [tokens, k, width]."""
    choices = top_k_index.long()
    results = run(experts, hidden_states, choices)
    if experts.has_post_expert_norm:
        normalized = transformers_private.apply_expert_norm(experts, results.flatten(0, 1), choices.flatten())
        results = normalized.view(results.shape)
    return (results * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _routed(experts: Any, x: Any, choices: Any) -> Any:
    count = experts.down_proj.shape[0]
    tokens, sizes, places = torch.ops.onnxpass.sort_by_expert(choices, count, choices.shape[1])

    def project(rows: Any, weights: Any, biases: Any) -> Any:
        return torch.ops.onnxpass.grouped_gemm(rows, sizes, weights, biases, not experts.is_transposed)

    # `embedding` becomes one Gather, where indexing would become several ops.
    results = _feed_forward(experts, torch.nn.functional.embedding(tokens, x), project)
    return torch.nn.functional.embedding(places, results)


def _dense(experts: Any, x: Any, choices: Any) -> Any:
    def project(rows: Any, weights: Any, biases: Any) -> Any:
        product = rows @ (weights if experts.is_transposed else weights.transpose(1, 2))
        return product if biases is None else product + biases[:, None]

    results = _feed_forward(experts, x[None], project).transpose(0, 1)
    return torch.gather(results, 1, choices[..., None].expand(-1, -1, results.shape[-1]))


def _feed_forward(experts: Any, x: Any, project: Callable[[Any, Any, Any], Any]) -> Any:
    """Apply the experts' first projection, their own activation, and their second projection."""

    def layer(rows: Any, name: str) -> Any:
        biases = getattr(experts, f"{name}_bias") if experts.has_bias else None
        return project(rows, getattr(experts, name), biases)

    if experts.has_gate:
        return layer(transformers_private.apply_gate(experts, layer(x, "gate_up_proj")), "down_proj")
    return layer(experts.act_fn(layer(x, "up_proj")), "down_proj")


def define_expert_functions(model: ir.Model) -> None:
    """Give the captured custom ops their bodies, and replace each stack of weights by its matrices."""
    calls = [node for node in model.graph if node.domain == functions.DOMAIN]
    if not calls:
        return
    stacks = _Stacks(model)
    names = Names()

    @functools.cache
    def define(make: Callable[..., ir.Function], name: str, *settings: int) -> str:
        function = make(names.fresh(name), *settings, opset_of(model.graph))
        model.functions[function.identifier()] = function
        return function.name

    for call in calls:
        settings = {name: attribute.as_int() for name, attribute in call.attributes.items()}
        call.attributes.clear()
        if call.op_type == functions.SORT:
            call.op_type = define(
                functions.sort_function, call.op_type, settings["count"], settings["chosen"]
            )
            continue
        weights, *biases = (stacks.parts(known(stack), call) for stack in call.inputs[2:])
        set_inputs(call, [*call.inputs[:2], *weights, *(bias for part in biases for bias in part)])
        form = len(weights), bool(biases), settings["is_by_rows"]
        call.op_type = define(functions.grouped_gemm_function, call.op_type, *form)
    stacks.remove_unused()
    model.opset_imports[functions.DOMAIN] = model.opset_imports.pop(functions.DOMAIN)  # torch's order varies.
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_FUNCTIONS)


class _Stacks:
    """Takes stacks of weights apart, each once, without reading them."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._build = Builder(Names.of_values(model), Names(node.name for node in model.graph))
        self._parts: dict[ir.Value, list[ir.Value]] = {}

    def parts(self, stack: ir.Value, consumer: ir.Node) -> list[ir.Value]:
        """Return a value for each expert. A stack that the model computes is left to constant folding."""
        if stack not in self._parts and stack.is_initializer():
            tensors = unstacked(known(stack.const_value))
            self._parts[stack] = [self._stored(f"{stack.name}.{at}", t) for at, t in enumerate(tensors)]
        elif stack not in self._parts:
            build = self._build.before(consumer)
            count = known(stack.shape).numpy()[0]
            self._parts[stack] = [build.op("Gather", stack, build.constant(at)) for at in range(count)]
        return self._parts[stack]

    def _stored(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        shape = ir.Shape(tensor.shape.numpy())
        name = self._build.fresh_name(name)
        source, _ = original(tensor)
        source.name = source.name or name  # What is derived from it is named after it.
        value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def remove_unused(self) -> None:
        for stack in self._parts:
            if stack.is_initializer() and not stack.uses():
                del self._graph.initializers[known(stack.name)]
