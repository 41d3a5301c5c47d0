"""Choosing which layers get quantized activations, and where the quantizers go for the target.

A target that fuses quantizers, as TensorRT does, gets one on each layer's input, and on the other operand of
an Add behind a convolution. onnxruntime runs a convolution on integers only if its result is quantized too.
So there a chain of convolutions, sums and poolings has a quantizer behind each link:

    Q DQ ─ Conv Relu ─ Q DQ ─ Conv ─ Q DQ ─ Add Relu ─ Q DQ
      └──────────────────────────────────────┘
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.framework.consumer import Consumer
from onnxpass.graph.dataflow import Op
from onnxpass.graph.values import has_one_consumer
from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.passes.quantize.sites import WeightSite
from onnxpass.passes.rounding_safety.activations import Activations
from onnxpass.rewrite.full_rewriter import FullRewriter

DYNAMIC = "dynamic"
# Whether calibration sees a node's operands, in all calls.
IsSeen = Callable[[ir.Node], object]


@dataclasses.dataclass
class Placement:
    """Where activations get a QuantizeLinear and a DequantizeLinear. An integer product has its own.

    Attributes:
        kind: The option `activations`.
        is_signed: Whether the target fuses quantizers, and so takes signed ones and float biases.
        operands: The operands that are quantized for their node alone.
        results: The nodes whose first result is quantized for all its consumers.
        ends: For each convolution, the one of those that ends it.
    """

    kind: str | None
    is_signed: bool
    operands: list[tuple[ir.Node, int]] = dataclasses.field(default_factory=list)
    results: list[ir.Node] = dataclasses.field(default_factory=list)
    ends: dict[ir.Node, ir.Node] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, kind: str | None, consumer: Consumer) -> "Placement":
        return cls(kind, is_signed=kind == "fp8" or (consumer.fuses_quantizers and kind != DYNAMIC))

    @property
    def dtype(self) -> ir.DataType:
        if self.kind == "fp8":
            return ir.DataType.FLOAT8E4M3FN
        return ir.DataType.INT8 if self.is_signed else ir.DataType.UINT8

    @property
    def searches_ranges(self) -> bool:
        return self.kind == "int8"

    def activate(self, site: WeightSite, activations: Activations, is_seen: IsSeen) -> None:
        """Set the site's `activation` and its bias, if its input can be quantized."""
        node = site.node
        rewriter = activations.rewriter
        op_types = ("Conv", "Gemm", "MatMul") if self.kind == "int8" else ("Gemm", "MatMul")
        if self.kind is None or site.bits != 8 or site.index != 1 or node.op_type not in op_types:
            return
        with rewriter.at(node):
            try:
                require(rewriter.can_pass_in() and node.inputs[0] in activations.varying)
                require(self.kind == DYNAMIC or is_seen(node))
                require(self.is_signed or site.dtype == ir.DataType.FLOAT)
                _find_bias(site, rewriter)
            except UnknownError:
                return
        site.activation = self.kind

    def place(self, sites: Sequence[WeightSite], activations: Activations, is_seen: IsSeen) -> None:
        """Find the quantizers' places for these sites, all of which are activated."""
        convolutions = [site.node for site in sites if site.is_convolution]
        if self.is_signed:
            self.operands = [(site.node, 0) for site in sites]
            self.operands += _residual_operands(convolutions, activations, is_seen)
        elif convolutions:
            self._place_chains(convolutions, activations, is_seen)
        # Consumers of one value share a quantizer, which has to stand before the first of them.
        positions = {op.node: at for at, op in enumerate(activations.flow.ops)}
        self.operands.sort(key=lambda operand: positions[operand[0]])

    def _place_chains(
        self, convolutions: Sequence[ir.Node], activations: Activations, is_seen: IsSeen
    ) -> None:
        flow = activations.flow
        rewriter = activations.rewriter
        self.ends = {node: _end_of(node, rewriter) for node in convolutions}
        candidates = (op.node for op in flow.ops if op.node and _is_link(op.node, activations, is_seen))
        links = {node: _end_of(node, rewriter) for node in candidates}
        crossed = {*links, *links.values()}

        def crossable(op: Op, index: int) -> bool:
            return op.is_call or (op.node in crossed and (index == 0 or op.op_type == "Add"))

        # A link is quantized if it lies on a path from one convolution to another.
        between = flow.downstream((end.outputs[0] for end in self.ends.values()), crossable)
        between &= flow.upstream((known(node.inputs[0]) for node in convolutions), crossable)
        links = {node: end for node, end in links.items() if end.outputs[0] in between}
        self.results = [*self.ends.values(), *links.values()]
        quantized = {node.outputs[0] for node in self.results}
        passed_on = {value for op in flow.ops if op.is_call for value in op.outputs}
        sources = (value for value in flow.consumers if value not in quantized and value not in passed_on)
        floats = flow.downstream(sources, lambda op, at: op.is_call)
        operands = [(node, 0) for node in convolutions]
        operands += ((node, index) for node in links for index in range(len(node.inputs)))
        self.operands = [(node, index) for node, index in operands if node.inputs[index] in floats]


def _find_bias(site: WeightSite, rewriter: FullRewriter) -> None:
    """Set the operand that adds a constant to each of the site's results, if there is one.

    Raises:
        UnknownError: The node scales or transposes, or is a convolution whose bias is computed.
    """
    node = site.node
    op = rewriter.operation(node)
    require(not op.attribute("transA") and op.attribute("alpha", 1) == op.attribute("beta", 1) == 1)
    owner = node
    index = 2
    if node.op_type == "MatMul" and (use := _only_use(node, rewriter, "Add")) is not None:
        owner = use[0]
        index = 1 - use[1]
    value = next(iter(owner.inputs[index:]), None)
    if value is None:
        return
    require(not rewriter.may_be_omitted(value))
    try:
        tensors = rewriter.constants(value)
        require([t.shape.numpy() for t in tensors] == [matrix.shape[:1] for matrix in site.matrices])
    except UnknownError:
        require(not site.is_convolution)
        return
    site.bias = owner, index
    site.biases = tensors


def _only_use(node: ir.Node, rewriter: FullRewriter, *op_types: str) -> tuple[ir.Node, int] | None:
    """Return the only consumer of the node's result and its index there, if that is one of these ops."""
    result = node.outputs[0]
    if not has_one_consumer(result):
        return None
    ((consumer, index),) = result.uses()
    with rewriter.at(consumer):
        fits = (
            consumer.graph is node.graph and consumer.op_type in op_types and rewriter.understands(consumer)
        )
    return (consumer, index) if fits else None


def _end_of(node: ir.Node, rewriter: FullRewriter) -> ir.Node:
    """Return the Relu or Clip behind the node, which a quantizer's range makes needless, or else the node."""
    use = None if node.op_type == "MaxPool" else _only_use(node, rewriter, "Clip", "Relu")
    return node if use is None or use[1] else use[0]


def _is_link(node: ir.Node, activations: Activations, is_seen: IsSeen) -> bool:
    """Whether the node is an Add or a MaxPool of activations that could be quantized."""
    if node.op_type not in ("Add", "MaxPool") or len(node.outputs) > 1 or not is_seen(node):
        return False
    rewriter = activations.rewriter
    with rewriter.at(node):
        if not (rewriter.understands(node) and rewriter.can_pass_in()):
            return False
    values = [known(value) for value in node.inputs]
    ranks = {len(rewriter.fact(value).shape or ()) for value in values}
    are_floats = all(activations.is_activation(value) and value in activations.varying for value in values)
    return are_floats and len(ranks) == 1 and min(ranks) > 2


def _residual_operands(
    convolutions: Sequence[ir.Node], activations: Activations, is_seen: IsSeen
) -> Iterator[tuple[ir.Node, int]]:
    """Yield the other operand of each Add behind a convolution, which can then be fused with that."""
    sums = (_only_use(node, activations.rewriter, "Add") for node in convolutions)
    for node, index in dict(filter(None, sums)).items():
        if _is_link(node, activations, is_seen):
            yield node, 1 - index
