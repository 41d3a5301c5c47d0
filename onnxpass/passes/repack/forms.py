"""Writing a checkpoint's codes into the graph. The nodes go where `quantize` puts its own.

With act-order, the codes' columns are sorted by group, and so is the other operand:

    MatMul(x, w)   →   MatMul(Gather(x, order), DequantizeLinear(sorted codes, scales, zeros))
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.facts import known, require
from onnxpass.passes.quantize.forms import SiteRewriter
from onnxpass.passes.quantize.sites import Matrix, WeightSite
from onnxpass.passes.repack.choosing import Form, Packing
from onnxpass.tensors.dequantizing import zeros_of
from onnxpass.tensors.layouts import reshaped, transposed
from onnxpass.tensors.recipes import Tensor, cast, elementwise
from onnxpass.tensors.repacking import as_standard, packed_rows, standard_dtype

_INT8_ACTIVATIONS = 4


@dataclasses.dataclass
class SiteRepacker(SiteRewriter):
    """Rewrites sites to use the codes of `packings`. A matrix that has none stays in floats."""

    packings: dict[Matrix, Packing] = dataclasses.field(default_factory=dict)
    _tensors: dict[tuple[object, ...], dict[str, Tensor]] = dataclasses.field(default_factory=dict)
    _reordered: dict[tuple[object, ...], ir.Value] = dataclasses.field(default_factory=dict)

    def use_matmul_nbits(self, site: WeightSite, *, rounds_activations: bool) -> None:
        """Replace the site's node. All of its matrices must have packings of one dtype and block size."""
        rewriter = self.rewriter
        packings = [self.packings[matrix] for matrix in site.matrices]
        has_zeros = any(packing.quantized.zeros is not None for packing in packings)
        with rewriter.at(site.node):
            self._check_reorderable(site)
            self._reorder_input(site)
            tensors = [self._for_matmul_nbits(site, matrix, has_zeros) for matrix in site.matrices]
            operands = [
                rewriter.constant_per_call([each[role] for each in tensors], f"{self._name(site)}_{role}")
                for role in tensors[0]
            ]
            x, _, *bias = site.node.inputs
            rows, depths = zip(*(matrix.shape for matrix in site.matrices), strict=True)
            product = rewriter.op(
                "com.microsoft.MatMulNBits", x, *operands,
                K=rewriter.attribute_per_call(depths, "K"), N=rewriter.attribute_per_call(rows, "N"),
                bits=packings[0].quantized.element.bitwidth, block_size=packings[0].block,
                accuracy_level=_INT8_ACTIVATIONS if rounds_activations else None,
            )  # fmt: skip
            result = self.plain_op("Add", product, *bias) if any(bias) else product
            rewriter.replace(site.node, result)
            result.name = site.node.outputs[0].name

    def _for_matmul_nbits(self, site: WeightSite, matrix: Matrix, has_zeros: bool) -> dict[str, Tensor]:
        packing = self.packings[matrix]
        key = (matrix, packing.block, site.dtype, has_zeros)
        if key not in self._tensors:
            quantized = packing.quantized
            bits = quantized.element.bitwidth
            rows, blocks = quantized.scales.shape.numpy()
            codes = packed_rows(quantized.codes, bits, blocks * packing.block)
            tensors = {
                f"int{bits}": reshaped(codes, (rows, blocks, packing.block * bits // 8)),
                "scales": cast(quantized.scales, site.dtype),
            }
            if has_zeros:
                tensors["zeros"] = packed_rows(zeros_of(quantized), bits, blocks)
            self._tensors[key] = self._named(site, matrix, tensors)
        return self._tensors[key]

    def use_standard_op(self, site: WeightSite) -> None:
        """Feed the site from standard ops.

        Raises:
            UnknownError: A pinned function or the site's op stands in the way. Nothing has changed then.
        """
        with self.rewriter.at(site.node):
            self._check_reorderable(site)
        super().use_standard_op(site)
        with self.rewriter.at(site.node):
            self._reorder_input(site)

    def _weight(self, site: WeightSite, consumer: ir.Node, matrices: Sequence[Matrix], axis: int) -> ir.Value:
        if self.rewriter.function is not None:
            return super()._weight(site, consumer, matrices, axis)
        matrix = matrices[0]
        packing = self.packings.get(matrix)
        key = (matrix, site.dtype, axis, packing and packing.block)
        if key not in self._tensors:
            tensors = _floats(matrix, site.dtype, axis) if packing is None else _standard(packing, axis)
            self._tensors[key] = self._named(site, matrix, tensors)
        values = [self.rewriter.constant_per_call([t], t.name or "") for t in self._tensors[key].values()]
        weight = values[0] if packing is None else self._computed(packing, axis, *values)
        if packing is not None and packing.scale_dtype != site.dtype:
            weight = self.plain_op("Cast", weight, to=site.dtype)
        weight.type = ir.TensorType(site.dtype)
        weight.shape = values[0].shape
        return weight

    def _computed(
        self, packing: Packing, axis: int, codes: ir.Value, scales: ir.Value, zeros: ir.Value | None = None
    ) -> ir.Value:
        """Return the floats, with the blocks along `axis`."""
        shape = known(codes.shape).numpy()
        if packing.form is Form.CAST:
            weight = self.plain_op("Cast", codes, to=packing.scale_dtype)
        else:
            layout = {"axis": 1 - axis} if packing.is_per_row else {"axis": axis, "block_size": packing.block}
            own_zeros = [zeros] if zeros is not None and packing.form is Form.DEQUANTIZE else []
            weight = self.plain_op("DequantizeLinear", codes, scales, *own_zeros, **layout)
        if packing.form is Form.DEQUANTIZE:
            return weight
        by_block = [*shape[:axis], -1, packing.block, *shape[axis + 1 :]]
        weight = self.plain_op("Reshape", weight, self.rewriter.constant(by_block))
        if packing.form is Form.CAST:
            weight = self.plain_op("Mul", weight, scales)
        if zeros is not None:
            weight = self.plain_op("Sub", weight, zeros)
        return self.plain_op("Reshape", weight, self.rewriter.constant(list(shape)))

    def _named(self, site: WeightSite, matrix: Matrix, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Name the tensors after their weight. One of the checkpoint's own keeps its name."""
        for role, tensor in tensors.items():
            tensor.name = tensor.name or f"{matrix.tensor.name or self._name(site)}_{role}"
        return tensors

    def _orders(self, site: WeightSite) -> list[np.ndarray] | None:
        """Return the order of the columns in each call, or None if no call has act-order."""
        orders = [getattr(self.packings.get(matrix), "order", None) for matrix in site.matrices]
        if all(order is None for order in orders):
            return None
        pairs = zip(orders, site.matrices, strict=True)
        return [np.arange(matrix.shape[1]) if order is None else order for order, matrix in pairs]

    def _check_reorderable(self, site: WeightSite) -> None:
        if self._orders(site) is not None:
            require(site.index == 1 and self.rewriter.can_pass_in())
            require(not self.rewriter.operation(site.node).attribute("transA"))

    def _reorder_input(self, site: WeightSite) -> None:
        """Sort the other operand's last axis as the codes are. Projections of one value share the Gather."""
        orders = self._orders(site)
        if orders is None:
            return
        x = known(site.node.inputs[0])
        key = (site.node.graph, x, *(order.tobytes() for order in orders))
        if key not in self._reordered:
            tensors = [order.astype(np.int32) for order in orders]
            indices = self.rewriter.constant_per_call(tensors, f"{self._name(site)}_order")
            self._reordered[key] = self.plain_op("Gather", x, indices, axis=-1)
        site.node.replace_input_with(0, self._reordered[key])


def _floats(matrix: Matrix, dtype: ir.DataType, axis: int) -> dict[str, Tensor]:
    return {"floats": cast(transposed(matrix.by_rows, (1 - axis, axis)), dtype)}


def _standard(packing: Packing, axis: int) -> dict[str, Tensor]:
    """Return the codes, scales and any zero points for the packing's form, with the blocks along `axis`."""
    quantized = packing.quantized
    dtype = packing.scale_dtype

    def laid_out(tensor: Tensor, *, is_operand: bool) -> Tensor:
        """Shape a number for each block as DequantizeLinear takes it, or else to broadcast over blocks."""
        tensor = transposed(tensor, (1 - axis, axis))
        shape = tensor.shape.numpy()
        if not is_operand:
            return reshaped(tensor, (*shape[: axis + 1], 1, *shape[axis + 1 :]))
        return reshaped(tensor, (tensor.size,)) if packing.is_per_row else tensor

    codes = transposed(as_standard(quantized.codes, quantized), (1 - axis, axis))
    tensors = {
        standard_dtype(quantized.element).name.lower(): codes,
        "scales": laid_out(cast(quantized.scales, dtype), is_operand=packing.form is not Form.CAST),
    }
    if quantized.zeros is not None and packing.form is Form.DEQUANTIZE:
        tensors["zeros"] = laid_out(as_standard(quantized.zeros, quantized), is_operand=True)
    elif quantized.zeros is not None:
        middle = np.float32(quantized.middle)
        offsets = elementwise(lambda z, s: (z - middle) * s, dtype, quantized.zeros, quantized.scales)
        tensors["offsets"] = laid_out(offsets, is_operand=False)
    return tensors
