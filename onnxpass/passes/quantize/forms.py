"""Writing a quantized weight in one of two forms: standard ONNX's, or onnxruntime's own ops.

    MatMul(x, w)      →   MatMul(x, DequantizeLinear(codes, scales))       or   MatMulNBits(x, codes, scales)
    Gather(w, ids)    →   Gather(DequantizeLinear(codes, scales), ids)     or   GatherBlockQuantized(codes, …)

A consumer that expands int8 on loading gets `MatMul(x, Cast(codes)) * scales`, with a scale for each row.

The *codes* are the integers. A product sums over K and has N output channels.

onnxruntime's ops go into a body, which gets the codes and the scales as inputs. DequantizeLinear goes before
each call: TensorRT's parser rejects one in a body that it reads twice, and both runtimes fuse after inlining.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.graph.calls import nodes_under_control_flow
from onnxpass.graph.scopes import SCOPE_KEYS
from onnxpass.graph.walking import all_nodes
from onnxpass.ops.shapes.facts import UnknownError, known, require
from onnxpass.ops.shapes.movement import permutation_of
from onnxpass.passes.quantize.sites import Matrix, WeightSite
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.tensors.layouts import reshaped, transposed
from onnxpass.tensors.quantizing import CodeLayout, Format, Rounded, quantized, quantized_by_row
from onnxpass.tensors.recipes import Tensor

FIRST_OPSET_WITH_BLOCKS = 21
FIRST_OPSET_WITH_HALF_SCALES = 19  # And with float8.
_FIRST_OPSET_WITH_SLICE_INPUTS = 11  # And with negative axes.
# onnxruntime then rounds the activations to int8 too, as it does when it fuses the standard form. It is for
# float32 only: in half precision, the CPU provider gives zeros below its highest optimization level.
_ACCURACY_LEVEL = 4


def unfusable(model: ir.Model, sites: Sequence[WeightSite], *, in_float16: bool) -> set[Matrix]:
    """Return the matrices to store as [N, K], a layout that onnxruntime does not fuse with its product.

    A lookup needs that layout. In a subgraph the fusion looks for the weight in the wrong graph, so that the
    model would not load. With `in_float16`, the fused op gives zeros at some optimization levels.
    """
    enclosed = set(nodes_under_control_flow(model))
    chosen = (site for site in sites if in_float16 or site.is_lookup or site.node in enclosed)
    return {matrix for site in chosen for matrix in site.matrices}


def declare_results_of_calls(rewriter: FullRewriter) -> None:
    """Declare the dtypes of calls' results, which ONNX's checker cannot infer through onnxruntime's ops."""
    model = rewriter.model
    calls = (node for node in all_nodes(model) if node.op_identifier() in model.functions)
    for value in (value for call in calls for value in call.outputs if value.name and value.type is None):
        if (fact := rewriter.fact(value)).dtype is not None and fact.shape is not None:
            value.type = ir.TensorType(fact.dtype)


@dataclasses.dataclass
class SiteRewriter:
    """Rewrites sites to use quantized weights.

    Attributes:
        precision: The dtype that the pipeline will give the scales, if any.
        opset: The newest that may be used. Without blocks, each row has one scale.
        by_rows: The matrices that are stored as [N, K] for all their consumers; see `unfusable`.
        tables: The matrices that a lookup reads.
        paired: The matrices that an integer kernel reads, whose adjacent codes must not saturate.
        rounded: The matrices whose codes calibration has chosen, for a size of block.
    """

    rewriter: FullRewriter
    precision: ir.DataType | None
    opset: int
    by_rows: set[Matrix]
    tables: set[Matrix] = dataclasses.field(default_factory=set)
    paired: set[Matrix] = dataclasses.field(default_factory=set)
    rounded: dict[tuple[Matrix, int], Rounded] = dataclasses.field(default_factory=dict)
    _quantized: dict[tuple[Matrix, Format, int], Sequence[Tensor]] = dataclasses.field(default_factory=dict)
    _dequantized: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = dataclasses.field(default_factory=dict)

    def can_use_own_op(self, site: WeightSite) -> bool:
        """Whether one of onnxruntime's ops can stand for the node."""
        with self.rewriter.at(site.node):
            op = self.rewriter.operation(site.node)
            try:
                if site.is_lookup:
                    require(site.axis == 1 and len({matrix.shape for matrix in site.matrices}) == 1)
                    is_padded = site.matrices[0].shape[1] % site.block
                    require(not is_padded or self.rewriter.opset >= _FIRST_OPSET_WITH_SLICE_INPUTS)
                else:
                    require(site.index == 1 and not op.attribute("transA"))
                    require(op.attribute("alpha", 1) == op.attribute("beta", 1) == 1)
                    for bias in filter(None, site.node.inputs[2:]):  # It has no type if a call leaves it out.
                        known(self.rewriter.fact(bias).dtype)
            except UnknownError:
                return False
            return self.rewriter.can_pass_in()

    def use_own_op(self, site: WeightSite) -> None:
        """Replace the site's node by MatMulNBits or GatherBlockQuantized."""
        rewriter = self.rewriter
        node = site.node
        with rewriter.at(node):
            codes, scales = self._stored(site, site.matrices, CodeLayout.PACKED)
            result = (self._lookup if site.is_lookup else self._product)(site, codes, scales)
            rewriter.replace(node, result)
            result.name = node.outputs[0].name

    def _product(self, site: WeightSite, codes: ir.Value, scales: ir.Value) -> ir.Value:
        rewriter = self.rewriter
        x, _, *bias = site.node.inputs
        rows, depths = zip(*(matrix.shape for matrix in site.matrices), strict=True)
        product = rewriter.op(
            "com.microsoft.MatMulNBits", x, codes, scales,
            K=rewriter.attribute_per_call(depths, "K"), N=rewriter.attribute_per_call(rows, "N"),
            bits=site.bits, block_size=site.block,
            accuracy_level=_ACCURACY_LEVEL if site.dtype == ir.DataType.FLOAT else None,
        )  # fmt: skip
        return self.plain_op("Add", product, *bias) if any(bias) else product

    def _lookup(self, site: WeightSite, codes: ir.Value, scales: ir.Value) -> ir.Value:
        rewriter = self.rewriter
        depth = site.matrices[0].shape[1]
        table = self.plain_op("Reshape", codes, rewriter.constant([0, -1]))
        rows = rewriter.op(
            "com.microsoft.GatherBlockQuantized", table, site.node.inputs[1], scales,
            bits=site.bits, block_size=site.block, gather_axis=0, quantize_axis=1,
        )  # fmt: skip
        if depth % site.block:
            return self.plain_op("Slice", rows, *(rewriter.constant([number]) for number in (0, depth, -1)))
        return rows

    def can_gather_codes(self, site: WeightSite) -> bool:
        """Whether the site is a lookup of int8 rows with one scale each, which `gather_codes` can rewrite."""
        with self.rewriter.at(site.node):
            is_by_row = site.is_lookup and site.axis == 1 and not site.block and not site.is_float8
            return is_by_row and site.dtype == ir.DataType.FLOAT and self.rewriter.can_pass_in()

    def gather_codes(self, site: WeightSite) -> None:
        """Look up the codes and the scales, so that only the rows that are needed are dequantized."""
        rewriter = self.rewriter
        node = site.node
        with rewriter.at(node):
            stored = self._stored(site, site.matrices, CodeLayout.ROWS)
            codes, scales = (self.plain_op("Gather", table, node.inputs[1]) for table in stored)
            scales = self.plain_op("Unsqueeze", scales, rewriter.constant([-1]))
            result = rewriter.op("Mul", self.plain_op("Cast", codes, to=site.dtype), scales)
            rewriter.replace(node, result)
            result.name = node.outputs[0].name

    def can_cast_codes(self, site: WeightSite) -> bool:
        """Whether the site is a plain product with int8 rows, which `cast_codes` can rewrite."""
        is_product = not (site.is_lookup or site.is_convolution)
        return (
            is_product
            and not site.block
            and not site.is_float8
            and site.dtype == ir.DataType.FLOAT
            and self.can_use_own_op(site)
        )

    def cast_codes(self, site: WeightSite) -> None:
        """Multiply by the codes as floats, and scale the result. Scaled weights would be a second copy."""
        rewriter = self.rewriter
        node = site.node
        x, _, *bias = node.inputs
        with rewriter.at(node):
            codes, scales = self.columns(site)
            product = rewriter.op("MatMul", x, self.plain_op("Cast", codes, to=site.dtype))
            result = self.plain_op("Mul", product, scales)
            result = self.plain_op("Add", result, *bias) if any(bias) else result
            rewriter.replace(node, result)
            result.name = node.outputs[0].name

    def columns(self, site: WeightSite) -> Sequence[ir.Value]:
        """Return the codes as [K, N], and the scales. A tied table is transposed when the model is loaded."""
        if self.tables.isdisjoint(site.matrices):
            return self._stored(site, site.matrices, CodeLayout.COLUMNS)
        codes, scales = self._stored(site, site.matrices, CodeLayout.ROWS)
        return self.plain_op("Transpose", codes, perm=[1, 0]), scales

    def use_standard_op(self, site: WeightSite) -> None:
        """Feed the site from a DequantizeLinear.

        Raises:
            UnknownError: A pinned function holds or computes the weight. Nothing has changed then.
        """
        for is_trial in (True, False):
            with self.rewriter.at(site.node):
                self._dequantize(site, site.node, site.index, site.axis, site.matrices, is_trial=is_trial)

    def _dequantize(
        self,
        site: WeightSite,
        node: ir.Node,
        index: int,
        axis: int,
        matrices: Sequence[Matrix],
        *,
        is_trial: bool,
    ) -> None:
        """Replace an operand, whose blocks lie along `axis`, of the site's node or of a call around it."""
        value = known(node.inputs[index])
        if not self.rewriter.can_pass_in():
            self._dequantize_at_calls(site, value, axis, matrices, is_trial=is_trial)
            return
        if is_trial:
            return
        is_product = node is site.node and node.op_type in ("Gemm", "MatMul") and index == 1
        stored_axis = 0 if is_product else axis
        if not site.is_convolution and not self.by_rows.isdisjoint(matrices):
            stored_axis = 1
        weight = self._weight(site, node, matrices, stored_axis)
        if node.op_type == "Gemm" and is_product:
            node.attributes["transB"] = ir.AttrInt64("transB", stored_axis)
        elif stored_axis != axis:
            weight = self.plain_op("Transpose", weight, perm=[1, 0])
        node.replace_input_with(index, weight)
        self.rewriter.pruner.release([value])

    def _dequantize_at_calls(
        self, site: WeightSite, value: ir.Value, axis: int, matrices: Sequence[Matrix], *, is_trial: bool
    ) -> None:
        """Let the callers of a function that has to keep its inputs pass the dequantized weight."""
        rewriter = self.rewriter
        while (producer := rewriter.made_by(value, "Transpose", "Identity")) is not None:
            if producer.op_type == "Transpose":
                require(not site.is_convolution)
                axis = permutation_of(rewriter.operation(producer))[axis]
            value = known(producer.inputs[0])
        inputs = known(rewriter.function).inputs
        remaining = iter(matrices)

        def before_call(_: ir.Value) -> None:
            share = [next(remaining) for _ in range(rewriter.count_calls())]
            self._dequantize(
                site, known(rewriter.origin), inputs.index(value), axis, share, is_trial=is_trial
            )

        rewriter.at_each_argument(value, before_call)

    def _weight(self, site: WeightSite, consumer: ir.Node, matrices: Sequence[Matrix], axis: int) -> ir.Value:
        """Return the dequantized weight. In a body, it is a new input that the main graph computes."""
        rewriter = self.rewriter
        if rewriter.function is not None:

            def before_call(share: Sequence[Matrix]) -> ir.Value:
                return self._weight(site, known(rewriter.origin), share, axis)

            return rewriter.passed_in(matrices, self._name(site), before_call)
        layout = CodeLayout.ROWS if axis or site.is_convolution else CodeLayout.COLUMNS
        codes, scales = self._stored(site, matrices, layout)
        # A table is large, so its lookup and its head share the work.
        is_table = consumer is site.node and matrices[0] in self.by_rows
        if is_table and (consumer.graph, codes) in self._dequantized:
            return self._dequantized[consumer.graph, codes]
        if site.block:
            weight = self.plain_op("DequantizeLinear", codes, scales, axis=axis, block_size=site.block)
        else:
            weight = self.plain_op("DequantizeLinear", codes, scales, axis=1 - axis)
        if self._scale_dtype(site) != site.dtype:
            weight = self.plain_op("Cast", weight, to=site.dtype)
        weight.type = ir.TensorType(site.dtype)
        weight.shape = codes.shape
        if is_table:
            self._dequantized[consumer.graph, codes] = weight
        return weight

    def plain_op(self, op_type: str, *operands: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a further node for a site. It gets the module, but no copy of the long stack trace."""
        result = self.rewriter.op(op_type, *operands, **attributes)
        metadata = known(result.producer()).metadata_props
        for key in metadata.keys() - SCOPE_KEYS:
            del metadata[key]
        return result

    def _name(self, site: WeightSite) -> str:
        return self.rewriter.weight_name(known(site.node.inputs[site.index]))

    def _scale_dtype(self, site: WeightSite) -> ir.DataType:
        is_free = site.has_own_op or self.opset >= FIRST_OPSET_WITH_HALF_SCALES
        return site.dtype if is_free else ir.DataType.FLOAT

    def format_of(self, site: WeightSite, matrix: Matrix, layout: CodeLayout = CodeLayout.ROWS) -> Format:
        scale_dtype = self._scale_dtype(site)
        precision = self.precision if scale_dtype == ir.DataType.FLOAT and self.precision else scale_dtype
        block = site.block or matrix.shape[1]
        limits_pairs = not site.block and matrix in self.paired
        return Format(known(site.bits), block, layout, scale_dtype, precision, site.is_float8, limits_pairs)

    def _stored(self, site: WeightSite, matrices: Sequence[Matrix], layout: CodeLayout) -> list[ir.Value]:
        """Return the values that hold the codes and the scales."""
        name = self._name(site)
        columns = zip(
            *(self._codes_and_scales(site, matrix, layout, name) for matrix in matrices), strict=True
        )
        return [
            self.rewriter.constant_per_call(tensors, f"{name}_{suffix}")
            for tensors, suffix in zip(columns, (site.type, "scales"), strict=True)
        ]

    def _codes_and_scales(
        self, site: WeightSite, matrix: Matrix, layout: CodeLayout, name: str
    ) -> Sequence[Tensor]:
        """Return a matrix's codes and scales. It is quantized once per format."""
        form = self.format_of(site, matrix, layout)
        key = matrix, form, site.block
        if key not in self._quantized:
            source = self.rounded.get((matrix, site.block), matrix.by_rows)
            codes: Tensor
            codes, scales = (quantized if site.block else quantized_by_row)(source, form)
            if site.is_convolution:
                shape = [matrix.tensor.shape.numpy()[axis] for axis in matrix.row_order]
                codes = transposed(reshaped(codes, shape), matrix.row_order)
            codes.name = f"{matrix.tensor.name or name}_{site.type}"
            scales.name = f"{matrix.tensor.name or name}_scales"
            self._quantized[key] = codes, scales
        return self._quantized[key]
