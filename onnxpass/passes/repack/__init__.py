"""The `repack` pass: write a quantized checkpoint's own codes in the consumer's form.

An export loads such weights as floats that remember their codes (`tensors/dequantizing.py`). `choosing.py`
picks a form for each, and `forms.py` rewrites the products.
"""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal

import onnx_ir as ir

from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.consumer import Consumer
from onnxpass.framework.traits import Goal, Loss, goal_of
from onnxpass.graph.inference import opset_of
from onnxpass.graph.weights import stored_bytes
from onnxpass.ops.shapes.facts import UnknownError
from onnxpass.opsets.conversion import convert, raise_to_fit
from onnxpass.passes.quantize.forms import declare_results_of_calls, unfusable
from onnxpass.passes.quantize.mixtures import unstack_products
from onnxpass.passes.quantize.sites import Matrix, WeightSite, find_sites
from onnxpass.passes.repack.choosing import Packing, for_own_op, for_standard_ops
from onnxpass.passes.repack.forms import SiteRepacker
from onnxpass.passes.rounding_safety.activations import Activations
from onnxpass.rewrite.driver import analyzed
from onnxpass.targets.registry import consumer_of
from onnxpass.tensors import recipes
from onnxpass.tensors.dequantizing import has_dequantized
from onnxpass.tensors.quantizing import Scales
from onnxpass.tensors.repacking import standard_dtype
from onnxpass.units import format_size

# What rounding the activations to int8 may cost.
FAST_LOSS = Loss(error=0.15, kl=0.05)
_NEWEST_OPSET_NEEDED = 23


@dataclasses.dataclass(frozen=True, kw_only=True)
class RepackReport(Report):
    """`packed` counts the weights of each type."""

    bytes_before: int
    bytes_after: int
    packed: dict[str, int]

    def summary(self) -> dict[str, object]:
        sizes = f"{format_size(self.bytes_before)} -> {format_size(self.bytes_after)}"
        return {"weights": sizes, "packed": self.packed}


class Repack(Pass, built_in=True, is_repacker=True):
    """In the export of a quantized checkpoint, write its own codes in the form that the target runs.

    An export adds this pass unless you name it. It changes no other model.

    Example:
        passes.Repack("fast")(model)
    """

    form: Annotated[
        Literal["exact", "fast", "float"],
        "fast lets onnxruntime's ops round the activations to int8; float writes the weights as floats",
    ] = "exact"

    def declared_goal(self) -> Goal:
        return Goal(loss=FAST_LOSS) if self.form == "fast" else Goal()

    def call(self, model: ir.Model) -> Result[RepackReport]:
        bytes_before = stored_bytes(model)
        weights = quantized_floats(model)
        packed: dict[Matrix, str] = {}
        warnings: list[str] = []
        if self.form == "float":
            for value, tensor in weights.items():
                value.const_value = _without_codes(tensor)
        elif weights:
            packed, warnings = self._repack(model)
        report = RepackReport(
            bytes_before=bytes_before,
            bytes_after=stored_bytes(model),
            packed=dict(Counter(packed.values())),
            warnings=(*warnings, *_warning_of_floats(model)),
        )
        return Result(model, weights != quantized_floats(model), report)

    def _repack(self, model: ir.Model) -> tuple[dict[Matrix, str], list[str]]:
        """Rewrite the sites. Return the type of each matrix that was packed, and the warnings."""
        goal = goal_of(model)
        consumer = consumer_of(model)
        packed: dict[Matrix, str] = {}
        if any(len(tensor.shape) == 3 for tensor in quantized_floats(model).values()):
            unstack_products(model, {})
        with analyzed(model) as rewriter:
            sites = [site for site in find_sites(Activations(rewriter)) if not site.is_convolution]
            is_half = ir.DataType.FLOAT16 in (goal.precision, *(site.dtype for site in sites))
            by_rows = unfusable(model, sites, in_float16=is_half and consumer.fuses_float16_wrongly)
            forms = SiteRepacker(rewriter, None, goal.opset or _NEWEST_OPSET_NEEDED, by_rows)
            plans = [(site, self._choose(site, forms, consumer)) for site in sites]
            if any(site.has_own_op for site in sites):
                declare_results_of_calls(rewriter)
            for site, packings in plans:
                packed |= self._rewrite(site, packings, forms)
        standard = [p for site, own in plans if not site.has_own_op for m, p in own.items() if m in packed]
        return packed, _raise_versions(model, standard) if standard else []

    def _choose(self, site: WeightSite, forms: SiteRepacker, consumer: Consumer) -> dict[Matrix, Packing]:
        """Return the packings of those of the site's matrices that have one, and set `has_own_op`."""
        if not site.is_lookup and consumer.takes("com.microsoft.MatMulNBits") and forms.can_use_own_op(site):
            packings = _alike_for_own_op(site.matrices, site.dtype)
            # Its exact kernel for 8 bits is many times slower than what the standard form becomes.
            is_slow = self.form == "exact" and site.dtype == ir.DataType.FLOAT
            if packings and not (is_slow and packings[site.matrices[0]].quantized.element.bitwidth == 8):
                site.has_own_op = True
                return packings
        found = ((m, for_standard_ops(m, site.dtype, consumer, forms.opset)) for m in site.matrices)
        return {matrix: packing for matrix, packing in found if packing is not None}

    def _rewrite(
        self, site: WeightSite, packings: dict[Matrix, Packing], forms: SiteRepacker
    ) -> dict[Matrix, str]:
        if not packings:
            return {}
        forms.packings = packings
        try:
            if site.has_own_op:
                rounds = self.form == "fast" and site.dtype == ir.DataType.FLOAT
                forms.use_matmul_nbits(site, rounds_activations=rounds)
            else:
                forms.use_standard_op(site)
        except UnknownError:  # It stays in floats, which the report says.
            return {}
        return {m: standard_dtype(p.quantized.element).name.lower() for m, p in packings.items()}


def quantized_floats(model: ir.Model) -> dict[ir.Value, recipes.Tensor]:
    """Return the float weights that are computed from a checkpoint's quantized ones."""
    weights = ((value, value.const_value) for value in model.graph.initializers.values())
    return {
        value: tensor
        for value, tensor in weights
        if tensor is not None and tensor.dtype.is_floating_point() and has_dequantized(tensor)
        if not isinstance(recipes.uncast(tensor), Scales)
    }


def _alike_for_own_op(matrices: Sequence[Matrix], dtype: ir.DataType) -> dict[Matrix, Packing]:
    """Return packings of one dtype and block size, which a body's op has for all calls, or else none."""
    block = None
    while True:
        found = ((matrix, for_own_op(matrix, dtype, block=block)) for matrix in matrices)
        packings = {matrix: packing for matrix, packing in found if packing is not None}
        if len(packings) < len(set(matrices)) or len({p.quantized.element for p in packings.values()}) > 1:
            return {}
        blocks = {packing.block for packing in packings.values()}
        if len(blocks) == 1:
            return packings
        block = min(blocks)


def _raise_versions(model: ir.Model, packings: Sequence[Packing]) -> list[str]:
    """Raise the opset, and with it the IR version, to what the standard forms need. Return the warnings."""
    consumer = consumer_of(model)
    warnings = raise_to_fit(model, goal_of(model).opset, consumer)
    needed = max(packing.first_opset for packing in packings)
    if needed > opset_of(model.graph):  # That went by the nodes' attributes, and not by their dtypes.
        warnings += convert(model, needed, consumer=consumer)
    return warnings


def _without_codes(tensor: recipes.Tensor) -> recipes.Tensor:
    """Return the same floats as a recipe in which no pass finds codes."""
    compute = functools.partial(recipes.read, tensor)
    sources = list(recipes.leaves(tensor))
    plain = recipes.Recipe(compute, tensor.dtype, tensor.shape.numpy(), sources, recipes.tile_of(tensor))
    plain.name = tensor.name
    return plain


def _warning_of_floats(model: ir.Model) -> list[str]:
    left = quantized_floats(model)
    if not left:
        return []
    size = format_size(sum(tensor.nbytes for tensor in left.values()))
    return [
        f"{len(left):,} of the checkpoint's quantized weights are written as floats ({size}), such as "
        f"{next(iter(left)).name}: an adapter or the model changes them, or the target or opset has no form "
        "for them; --quantize rounds them anew"
    ]
