"""Writing quantized activations: as pairs of QuantizeLinear and DequantizeLinear, or as integer products.

    MatMul(x, w)   →   Mul(Cast(MatMulInteger(QuantizeLinear(x), codes)), scales)

onnxruntime gets products in this form, since it would join a MatMul between quantizers with the next Add,
and then run it in floats. Scales and zero points that differ between calls become inputs of the body.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.ops.shapes.facts import known
from onnxpass.passes.quantize.calibration.measuring import Bias, Measurements
from onnxpass.passes.quantize.calibration.ranges import Quantizer
from onnxpass.passes.quantize.forms import SiteRewriter, declare_results_of_calls
from onnxpass.passes.quantize.placement import DYNAMIC, Placement
from onnxpass.passes.quantize.sites import WeightSite
from onnxpass.rewrite.replacing import replace_together
from onnxpass.targets.registry import consumer_of

_FUSED_PRODUCT = "com.microsoft.MatMulIntegerToFloat"

# The codes of an activation, its scale and its zero point.
_Quantized = Sequence[ir.Value]


@dataclasses.dataclass
class ActivationRewriter:
    """Rewrites the sites whose input is quantized, and the values between them."""

    forms: SiteRewriter
    placement: Placement
    measured: Measurements
    _quantized: dict[tuple[ir.Graph | None, ir.Value, bool], _Quantized] = dataclasses.field(
        default_factory=dict
    )

    @property
    def _has_fused_products(self) -> bool:
        """onnxruntime makes this op of a dynamic product itself, but not of one with constant scales."""
        is_static = self.placement.kind == "int8" and not self.placement.is_signed
        return is_static and consumer_of(self.forms.rewriter.model).takes(_FUSED_PRODUCT)

    def apply(self, sites: Sequence[WeightSite]) -> None:
        rewriter = self.forms.rewriter
        if sites and self._has_fused_products:
            declare_results_of_calls(rewriter)
        for node, index in self.placement.operands:
            with rewriter.at(node):
                quantized = self._quantize_operand(node, index)
                node.replace_input_with(index, self.forms.plain_op("DequantizeLinear", *quantized))
        for site in sites:
            with rewriter.at(site.node):
                if site.is_convolution or self.placement.is_signed:
                    self.forms.use_standard_op(site)
                    self._replace_bias(site)
                else:
                    self._use_integer_product(site)
        for node in self.placement.results:
            with rewriter.at(node):
                rewriter.after(node)
                quantized = self._quantize(node.outputs[0], self.measured.results[node])
                result = self.forms.plain_op("DequantizeLinear", *quantized)
                replace_together(rewriter, node.outputs[:1], [result])
                rewriter.added.clear()

    def _quantize_operand(self, node: ir.Node, index: int) -> _Quantized:
        """Quantize an operand before its node, or return what an earlier consumer made of it."""
        value = known(node.inputs[index])
        key = node.graph, value, node.op_type in ("Gemm", "MatMul")
        if key not in self._quantized:
            self._quantized[key] = self._quantize(value, self.measured.operands.get((node, index), ()))
        return self._quantized[key]

    def _quantize(self, value: ir.Value, quantizers: Sequence[Quantizer]) -> _Quantized:
        rewriter = self.forms.rewriter
        name = value.name or "activation"
        floats = (rewriter.fact(value).dtype or ir.DataType.FLOAT).numpy()
        factors = [quantizer.factors.astype(floats) for quantizer in quantizers]
        if any((own != 1).any() for own in factors):
            value = self.forms.plain_op("Mul", value, self._per_call(factors, f"{name}_smoothing"))
        if self.placement.kind == DYNAMIC:
            codes = self.forms.plain_op("DynamicQuantizeLinear", value, outputs=3)
            return known(codes.producer()).outputs
        least = float(np.finfo(np.float16 if floats.itemsize == 2 else np.float32).smallest_subnormal)
        scales = [np.asarray(max(quantizer.scale, least), floats) for quantizer in quantizers]
        zeros = [np.asarray(quantizer.zero_point, self.placement.dtype.numpy()) for quantizer in quantizers]
        parameters = self._per_call(scales, f"{name}_scale"), self._per_call(zeros, f"{name}_zero_point")
        return self.forms.plain_op("QuantizeLinear", value, *parameters), *parameters

    def _per_call(self, arrays: Sequence[Any], name: str) -> ir.Value:
        """Return a value that holds `arrays[i]` in call i. It is an input of the body unless all are zero."""
        rewriter = self.forms.rewriter
        if rewriter.function is None or not any(array.ndim or array.any() for array in arrays):
            return rewriter.constant(arrays[0], name=name)
        return rewriter.passed_in(arrays, name, lambda share: self._per_call(share, name))

    def _biases(self, site: WeightSite) -> list[Bias]:
        """Return the site's corrected bias in each call, or none if it was not measured."""
        found = self.measured.biases.get(site.node, {})
        return [found[call] for call in range(len(found))]

    def _replace_bias(self, site: WeightSite) -> None:
        """Give the site its corrected bias. A convolution without one gets one, which costs it nothing."""
        biases = self._biases(site)
        if not biases or not (site.bias or site.is_convolution):
            return
        node, index = site.bias or (site.node, 2)
        name = f"{site.node.outputs[0].name}_bias"
        if site.is_convolution and not self.placement.is_signed:
            codes = self._per_call([np.rint(b.values / b.steps).astype(np.int32) for b in biases], name)
            steps = self._per_call([bias.steps for bias in biases], f"{name}_scales")
            value = self.forms.plain_op("DequantizeLinear", codes, steps, axis=0)
        else:
            value = self._per_call([bias.values.astype(site.dtype.numpy()) for bias in biases], name)
        old = node.inputs[index:][:1]
        node.resize_inputs(max(len(node.inputs), index + 1))
        node.replace_input_with(index, value)
        self.forms.rewriter.pruner.release(old)

    def _use_integer_product(self, site: WeightSite) -> None:
        forms = self.forms
        rewriter = forms.rewriter
        self._replace_bias(site)
        codes, scale, zero_point = self._quantize_operand(site.node, 0)
        weights, scales = forms.columns(site)
        last = site.node
        addend = next(iter(last.inputs[2:]), None)
        if self._has_fused_products:
            bias = None
            if site.bias is not None:
                last, index = site.bias
                bias = last.inputs[index]
                addend = None
            result = rewriter.op(_FUSED_PRODUCT, codes, weights, scale, scales, zero_point, None, bias)
        else:
            sums = rewriter.op("MatMulInteger", codes, weights, zero_point)
            floats = forms.plain_op("Cast", sums, to=ir.DataType.FLOAT)
            result = forms.plain_op("Mul", floats, forms.plain_op("Mul", scale, scales))
        if addend is not None:
            result = forms.plain_op("Add", result, addend)
        rewriter.replace(last, result)
        result.name = last.outputs[0].name
