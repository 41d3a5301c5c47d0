"""Replacing routed experts, as `graph/experts.py` describes them, by onnxruntime's QMoE or MoE.

The kernel would route by its own softmax. So it gets each choice of each token as a row that chooses one
expert with weight 1, and the model's own ops still weigh and sum the results. That serves any router, and is
as fast.

The `target` pass does this, when the weights have their final form, however they were quantized.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxpass.framework.consumer import Consumer
from onnxpass.graph.experts import GROUPED_GEMM, SORT, is_call_of, routes_experts
from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import known, require
from onnxpass.passes.fuse.matching import shape_of
from onnxpass.passes.fuse.swiglu import SwiGlu, match_swiglu
from onnxpass.rewrite.driver import analyzed, attempt
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.tensors.expert_stacks import stacked_by_expert
from onnxpass.tensors.layouts import transposed
from onnxpass.tensors.recipes import Tensor

MOE, QUANTIZED_MOE = "com.microsoft.MoE", "com.microsoft.QMoE"
_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_INT8_ACTIVATIONS = 4


class _Quantized(NamedTuple):
    """The attributes that MatMulNBits and QMoE have in common, under QMoE's names."""

    expert_weight_bits: int
    block_size: int
    accuracy_level: int


class _Expert(NamedTuple):
    """One expert's product.

    Attributes:
        form: None if its weight is in floats.
        tensors: By role, the tensor in each call of the function at hand. Each has a row for each output.
    """

    form: _Quantized | None
    tensors: dict[str, list[Tensor]]


def use_expert_kernels(model: ir.Model, consumer: Consumer, *, in_floats: bool) -> int:
    """Make QMoE of quantized experts, and with `in_floats` MoE of the others. Return how many were made."""
    kernels = list(filter(consumer.takes, [QUANTIZED_MOE, MOE] if in_floats else [QUANTIZED_MOE]))
    if not kernels or not routes_experts(model):
        return 0
    count = 0
    with analyzed(model) as rewriter:
        for node in [node for node in all_nodes(model) if node.op_type == "Gather" and not node.domain]:
            with rewriter.at(node):
                if attempt(rewriter, _fuse, rewriter, node, kernels):
                    count += rewriter.count_calls()
    return count


def _fuse(rewriter: FullRewriter, last: ir.Node, kernels: Sequence[str]) -> bool:
    """Fuse the experts whose results this Gather puts back into the tokens' order."""
    results, places = _gathered(rewriter, last.outputs[0])
    sort = known(places.producer())
    require(is_call_of(sort, SORT) and sort.outputs[2:] == (places,))
    tokens, sizes, _ = sort.outputs
    down = _grouped_gemm(results, sizes)
    swiglu = match_swiglu(rewriter, known(down.inputs[0]))
    up = _grouped_gemm(swiglu.projection, sizes)
    x, indices = _gathered(rewriter, known(up.inputs[0]))
    require(indices is tokens and rewriter.fact(x).dtype in _DTYPES)
    require(shape_of(rewriter, x)[1:] == shape_of(rewriter, results)[1:])

    first, second = (_experts_of(rewriter, call) for call in (up, down))
    form = first[0].form
    kernel = QUANTIZED_MOE if form else MOE
    require(kernel in kernels and all(expert.form == form for expert in (*first, *second)))
    require(("zero_points" in first[0].tensors) == ("zero_points" in second[0].tensors))
    fc1 = _stacked(rewriter, first, "fc1", interleaves=not swiglu.is_interleaved)
    fc2 = _stacked(rewriter, second, "fc2", interleaves=False)
    roles = ("weight", "scales", "bias") if form else ("weight", "bias")
    operands = [stack.get(role) for stack in (fc1, fc2) for role in roles]
    if "zero_points" in fc1:
        operands += [None, None, None, fc1["zero_points"], fc2["zero_points"]]
    rows, logits = _one_choice_per_row(rewriter, x, known(sort.inputs[0]), len(first))
    settings = _activation(rewriter, swiglu) | (form._asdict() if form else {})
    fused = rewriter.op(kernel, rows, logits, *operands, k=1, normalize_routing_weights=1, **settings)
    return rewriter.replace(last, fused)


def _gathered(rewriter: FullRewriter, value: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return the matrix whose rows the value holds, and their indices."""
    gather = known(rewriter.made_by(value, "Gather"))
    require(rewriter.operation(gather).attribute("axis", 0) == 0)
    return known(gather.inputs[0]), known(gather.inputs[1])


def _grouped_gemm(result: ir.Value, sizes: ir.Value) -> ir.Node:
    call = known(result.producer())
    require(is_call_of(call, GROUPED_GEMM) and call.inputs[1:2] == (sizes,))
    return call


def _one_choice_per_row(
    rewriter: FullRewriter, x: ir.Value, choices: ir.Value, count: int
) -> tuple[ir.Value, ir.Value]:
    """Return the tokens repeated for each choice, and logits that are highest for that choice."""
    (chosen,) = known(as_ints(shape_of(rewriter, choices)[1:]))
    rows = rewriter.op("Unsqueeze", x, rewriter.constant([1]))
    rows = rewriter.op("Expand", rows, rewriter.constant([1, chosen, 1]))
    column = rewriter.op("Reshape", choices, rewriter.constant([-1, 1]))
    is_chosen = rewriter.op("Equal", column, rewriter.constant(np.arange(count, dtype=np.int64)))
    return rows, rewriter.op("Cast", is_chosen, to=rewriter.fact(x).dtype)


def _activation(rewriter: FullRewriter, swiglu: SwiGlu) -> dict[str, Any]:
    numbers = {"activation_alpha": swiglu.alpha, "activation_beta": swiglu.beta}
    if np.isfinite(swiglu.limit).any():
        numbers["swiglu_limit"] = swiglu.limit
    settings = {name: rewriter.attribute_per_call(list(each), name) for name, each in numbers.items()}
    return {"activation_type": "swiglu", "swiglu_fusion": 1, **settings}


def _stacked(
    rewriter: FullRewriter, experts: Sequence[_Expert], name: str, *, interleaves: bool
) -> dict[str, ir.Value]:
    """Return the experts' tensors of each role as one."""
    roles = list(experts[0].tensors)
    require(all(list(expert.tensors) == roles for expert in experts))
    per_call = [
        stacked_by_expert([[expert.tensors[role][call] for role in roles] for expert in experts], interleaves)
        for call in range(rewriter.count_calls())
    ]
    return {
        role: rewriter.constant_per_call(tensors, f"experts.{name}.{role}")
        for role, tensors in zip(roles, zip(*per_call, strict=True), strict=True)
    }


def _experts_of(rewriter: FullRewriter, call: ir.Node) -> list[_Expert]:
    """Return the products in a call of GroupedGemm, whose body other passes may have changed."""
    function = known(rewriter.model.functions.get(call.op_identifier()))
    joined = known(function.outputs[0].producer())
    require(joined.op_type == "Concat" and joined.attributes.get_int("axis") == 0)
    splits = function.inputs[0].consumers()
    require(len(splits) == 1 and splits[0].op_type == "Split" and "axis" not in splits[0].attributes)
    require(splits[0].inputs == tuple(function.inputs[:2]) and len(splits[0].outputs) == len(joined.inputs))
    reader = _BodyReader(rewriter, call, function)
    return [reader.expert(*pair) for pair in zip(splits[0].outputs, map(known, joined.inputs), strict=True)]


class _BodyReader:
    """Reads the weights and attributes of a body's products as one call sets them."""

    def __init__(self, rewriter: FullRewriter, call: ir.Node, function: ir.Function) -> None:
        self._rewriter = rewriter
        self._call = call
        self._arguments = dict(zip(function.inputs, call.inputs, strict=False))

    def expert(self, rows: ir.Value, result: ir.Value) -> _Expert:
        node = known(result.producer())
        bias = None
        if (node.domain, node.op_type) == ("", "Add"):
            node, bias = known(known(node.inputs[0]).producer()), node.inputs[1]
        require(node.inputs[:1] == (rows,))
        expert = self._in_floats(node) if node.op_type == "Gemm" else self._quantized(node)
        if bias is not None:
            require("bias" not in expert.tensors)
            expert.tensors["bias"] = self._tensors(bias)
        weights = expert.tensors["weight"]
        for role, tensors in expert.tensors.items():
            require(all(t.shape[:1] == w.shape[:1] for t, w in zip(tensors, weights, strict=True)))
            require(all((len(tensor.shape) == 1) == (role == "bias") for tensor in tensors))
        return expert

    def _in_floats(self, gemm: ir.Node) -> _Expert:
        require(not gemm.domain and gemm.attributes.keys() <= {"transB"})
        tensors = dict(zip(("weight", "bias"), map(self._tensors, gemm.inputs[1:]), strict=False))
        if not self._setting(gemm, "transB", 0):
            tensors["weight"] = [transposed(weight, (1, 0)) for weight in tensors["weight"]]
        return _Expert(None, tensors)

    def _quantized(self, product: ir.Node) -> _Expert:
        require((product.domain, product.op_type) == ("com.microsoft", "MatMulNBits"))
        require(not any(product.inputs[4:]))
        given = zip(("weight", "scales", "zero_points"), product.inputs[1:], strict=False)
        tensors = {role: self._tensors(value) for role, value in given if value is not None}
        require(all(tensor.dtype == ir.DataType.UINT8 for tensor in tensors.get("zero_points", ())))
        bits = self._setting(product, "bits", 4)
        block = self._setting(product, "block_size", 0)
        level = self._setting(product, "accuracy_level", 0)
        require(block and self._setting(product, "K", 0) % block == 0)
        # With 8 bits, QMoE rounds the activations whatever it is told.
        require(bits == 4 or (bits, level) == (8, _INT8_ACTIVATIONS))
        return _Expert(_Quantized(bits, block, level), tensors)

    def _tensors(self, formal: ir.Value | None) -> list[Tensor]:
        return self._rewriter.constants(known(self._arguments.get(known(formal))))

    def _setting(self, node: ir.Node, name: str, default: int) -> int:
        """Return an attribute of the body's node, which must be the same in every call of the caller."""
        attribute = node.attributes.get(name)
        if attribute is None or attribute.ref_attr_name is None:
            return default if attribute is None else attribute.as_int()
        values = set(self._rewriter.settings(self._call, attribute.ref_attr_name))
        require(len(values) == 1)
        return int(known(values.pop()))
