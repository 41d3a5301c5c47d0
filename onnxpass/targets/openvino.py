"""OpenVINO as a target. The facts are those of its CPU plugin."""

from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.framework.consumer import IN_SUBGRAPH, Consumer, OpForm
from onnxpass.graph.constants import constant_value
from onnxpass.graph.ir_private import set_inputs, set_outputs
from onnxpass.graph.walking import captures, nested_nodes, subgraphs
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import known, require
from onnxpass.rewrite.driver import RuleStep
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.rewrite.functions.inlining import inline

_FIRST_OPSET_WITH_EXPAND = 8


class OpenVINO(Consumer):
    """The target `openvino`."""

    needs_whole_blocks = True
    activation_types = ("int8", "fp8")
    fuses_quantizers = True
    prefers_scan = False  # It rejects one that reads outer values.
    needs_fixed_loops = True
    flattens_references = True

    def objection(self, form: OpForm) -> str | None:
        if form.op_type == "GroupNormalization" and IN_SUBGRAPH in form.features:
            return "openvino cannot compile GroupNormalization in a loop"
        return super().objection(form)

    def adapt(self, model: ir.Model) -> Iterable[str]:
        """Inline all functions, since OpenVINO rejects them."""
        functions = list(model.functions.values())
        inline(model, functions)
        return [f"inlined {function.name}" for function in functions]

    def rules(self) -> Sequence[Any]:
        return [_Lowering()]


def _expand_rows(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Repeat a MatMul's left operand for each matrix of a stack of weights, such as a layer's experts.

    OpenVINO does not broadcast it, and then fails or gives an empty result.
    """
    op = rewriter.operation(node)
    require(len(op.shape(1)) == 3 and rewriter.opset >= _FIRST_OPSET_WITH_EXPAND)
    count, *_ = known(as_ints(op.shape(1)))
    if count == 1 or len(op.shape()) not in (2, 3) or op.shape()[:-2] == (count,):
        return False
    rows = rewriter.op("Expand", node.inputs[0], rewriter.constant([count, 1, 1]))
    return rewriter.change(node, "MatMul", [rows, node.inputs[1]])


def _carry_outer_values(rewriter: FullRewriter, node: ir.Node) -> bool:
    """Hand a Loop the outer values that it reads as state, which is copied in for each iteration.

    The CPU plugin may compute in the memory of an outer value, so that the next iteration reads the result.
    A Gather, by which a loop reads its stacks, never does.
    """
    (body,) = subgraphs(node)
    inside = set(nested_nodes(body))
    uses = {value: [use for use in value.uses() if use.node in inside] for value in captures(node)}
    outer = [
        value
        for value, found in uses.items()
        if constant_value(value) is None and rewriter.fact(value).dtype is not None
        if any((use.node.op_type, use.idx) != ("Gather", 0) for use in found)
    ]
    end = len(body.inputs) - 2
    for place, value in enumerate(outer, end):
        dtype, shape = rewriter.fact(value)[:2]
        sizes = None if shape is None else [size if isinstance(size, int) else None for size in shape]
        state, again, final = (
            ir.val(rewriter.fresh_name(f"{value.name}_state"), dtype, sizes) for _ in range(3)
        )
        for use in uses[value]:
            use.node.replace_input_with(use.idx, state)
        body.inputs.append(state)
        body.append(ir.Node("", "Identity", [state], outputs=[again]))
        body.outputs.insert(place + 1, again)
        set_inputs(node, [*node.inputs, *[None] * (2 - len(node.inputs)), value])
        set_outputs(node, [*node.outputs[:place], final, *node.outputs[place:]])
    return bool(outer)


class _Lowering(RuleStep):
    name = "lower-for-openvino"

    def __init__(self) -> None:
        self.rules = {"Loop": (_carry_outer_values,), "MatMul": (_expand_rows,)}
