"""transformers.js as a target. The facts are those of its onnxruntime-web, on wasm and on WebGPU."""

from collections.abc import Iterator, Sequence
from typing import Any

import onnx_ir as ir

from onnxpass.framework.consumer import IN_INTEGER_ENCODER, SOFT_CAP, Faults, OpForm
from onnxpass.graph.constants import constant_value
from onnxpass.graph.inference import opset_of
from onnxpass.graph.state_guessing import state_of
from onnxpass.graph.walking import all_nodes, describe, qualified_op
from onnxpass.graph.weights import stored_bytes, stored_tensors
from onnxpass.ops.shapes.facts import known
from onnxpass.targets.onnxruntime import OnnxRuntime
from onnxpass.targets.transformers_js.folder import TransformersJsFolder
from onnxpass.targets.transformers_js.lowering import GROUPED_QUERY, LOOKUP, Lowering, quantizes_activations
from onnxpass.targets.transformers_js.weight_types import weight_bits

_T = ir.DataType
_DTYPES = {_T.BOOL, _T.FLOAT, _T.FLOAT16, _T.INT8, _T.INT32, _T.INT64, _T.UINT8, _T.UINT32, _T.UINT64}
# DequantizeLinear takes these too, and no other op computes with them.
_CODES = {_T.INT4, _T.UINT4, _T.INT16, _T.UINT16}
# The ops of onnxruntime's own that passes may make, since they were tried in the browser.
_OWN_OPS = {
    f"com.microsoft.{op}"
    for op in """CausalConvWithState GroupQueryAttention LinearAttention MatMulIntegerToFloat MatMulNBits
        SkipSimplifiedLayerNormalization""".split()
}
_IGNORES_SOFT_CAP = "WebGPU ignores the soft cap of GroupQueryAttention"
_NEWEST_OPSET = 26
_NEWEST_IR_VERSION = 13
# wasm addresses 4 GiB, which must hold the floats, and three copies of the codes while they load.
_MOST_FLOAT_BYTES = 3 << 29


class TransformersJs(OnnxRuntime):
    """The target `transformers.js`. Its version is that of the onnxruntime-web under it."""

    name = "transformers.js"
    default_version = oldest_version = (1, 31)
    rejected_ops = (
        *(LOOKUP, "com.microsoft.BeamSearch", "com.microsoft.GreedySearch"),
        *("Optional", "OptionalGetElement", "OptionalHasElement", "TfIdfVectorizer"),
    )
    folder = TransformersJsFolder
    extra_fusions = (
        "masked-grouped-query-attention",
        "packed-projections",
        "skip-norm",
        "linear-attention",
        "causal-convolution",
    )
    activation_types = ("int8", "dynamic")
    tries_dynamic_activations = True
    folds_cast_codes = False  # It has no float8 to cast.

    def objection(self, form: OpForm) -> str | None:
        if form.op_type == "Attention" and IN_INTEGER_ENCODER not in form.features:
            return "WebGPU leaves Attention to the CPU, and runs the plain ops itself"
        if form.op_type == GROUPED_QUERY and SOFT_CAP in form.features:
            return _IGNORES_SOFT_CAP
        if form.op_type in (*_OWN_OPS, LOOKUP):  # The rules spell a lookup out.
            return None
        if form.op_type.startswith("com.microsoft."):
            return f"{form.op_type} is not tested in the browser"
        return super().objection(form)

    def expands_int8(self, model: ir.Model) -> bool:
        """Whether the floats fit in memory. Each branch of a merged decoder has its own."""
        is_merged = any(piece.first == "computed" for piece in state_of(model))
        return stored_bytes(model) * (2 if is_merged else 1) <= _MOST_FLOAT_BYTES

    def rules(self) -> Sequence[Any]:
        return [Lowering()]

    def faults(self, model: ir.Model) -> Faults:
        misread, rejected = super().faults(model)
        wrong = {fault: node for node in all_nodes(model) if (fault := _webgpu_fault(node))}
        misread += tuple(f"{fault}: {describe(node)}" for fault, node in wrong.items())
        return Faults(misread, (*rejected, *_missing_dtypes(model), *_missing_opsets(model)))

    def notes(self, model: ir.Model) -> Iterator[str]:
        if any(node.op_type == "MatMulNBits" for node in all_nodes(model)):
            form, factor = ("int4", "seven") if weight_bits(model) == 4 else ("int8 in blocks", "eleven")
            yield f"{form} is for WebGPU: on wasm it is about {factor} times slower than float32"
        if quantizes_activations(model):
            yield "quantized activations are for wasm: WebGPU leaves integer products to the CPU"


def _webgpu_fault(node: ir.Node) -> str | None:
    """Return what WebGPU silently gets wrong of this node, if anything."""
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    if qualified_op(node) == GROUPED_QUERY and settings.get("softcap", 0) != 0:
        return _IGNORES_SOFT_CAP
    if qualified_op(node) == "Pad" and settings.get("mode") == "wrap":
        pads = constant_value(known(node.inputs[1]))
        if pads is not None and (pads.numpy() < 0).any():
            return "WebGPU gets a Pad wrong that cuts and wraps"
    return None


def _missing_dtypes(model: ir.Model) -> list[str]:
    """Return a line for each dtype that has no kernels, with the first place that it comes from."""
    sources = [(value.dtype, f"the input {value.name!r}") for value in model.graph.inputs]
    stored = ((value, tensor) for value, tensor in stored_tensors(model) if tensor.dtype not in _CODES)
    sources += [(tensor.dtype, f"the constant {value.name!r}") for value, tensor in stored]
    casts = (node for node in all_nodes(model) if qualified_op(node) == "Cast")
    sources += [(_T(to), describe(node)) for node in casts if (to := node.attributes["to"].value)]
    first = {dtype: place for dtype, place in reversed(sources) if dtype and dtype not in _DTYPES}
    return [f"the browser cannot compute in {dtype.name.lower()}: {place}" for dtype, place in first.items()]


def _missing_opsets(model: ir.Model) -> Iterator[str]:
    if node := next((node for node in all_nodes(model) if node.domain == "ai.onnx.ml"), None):
        yield f"the browser has no op of ai.onnx.ml: {describe(node)}"
    if opset_of(model.graph) > _NEWEST_OPSET:
        yield f"the browser reads no opset after {_NEWEST_OPSET}; add --opset {_NEWEST_OPSET}"
    elif model.ir_version > _NEWEST_IR_VERSION:
        yield f"the browser reads no IR version after {_NEWEST_IR_VERSION}"
