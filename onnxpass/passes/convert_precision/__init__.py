"""The `convert-precision` pass: float32 to float16 or bfloat16, with one decision for all calls of a body.

To *narrow* an op or a value is to give it the half-precision dtype.

1. `keeping.py` finds the nodes that `keep` names, and copies a body whose calls differ in that.
2. `planning.py` chooses the ops that are safe to narrow, by `floats.py`, `unfit_constants.py` and `masks.py`.
3. `activation_ranges.py` runs the model, or `bounds.py` bounds it, to find those that would still overflow.
4. `casting.py` rewrites the model.
"""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

import onnx_ir as ir

from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.options import PortNames, Selectors, read_selectors
from onnxpass.framework.traits import Goal, Loss, goal_of
from onnxpass.graph.inference import opset_of
from onnxpass.graph.walking import all_nodes, is_pinned, root_graphs
from onnxpass.graph.weights import stored_bytes, stored_tensors
from onnxpass.measure.calibrate.observing import Calibration
from onnxpass.modules.selectors import matching_names
from onnxpass.opsets.conversion import align, convert
from onnxpass.passes.convert_precision.activation_ranges import out_of_range
from onnxpass.passes.convert_precision.casting import Narrowing
from onnxpass.passes.convert_precision.floats import FLOAT, Floats
from onnxpass.passes.convert_precision.keeping import KeepEntries, kept_nodes
from onnxpass.passes.convert_precision.magnitudes import Scanner
from onnxpass.passes.convert_precision.planning import PrecisionPlan
from onnxpass.passes.convert_precision.unfit_constants import Constants
from onnxpass.passes.rounding_safety.matrices import is_matrix
from onnxpass.rewrite.driver import analyzed
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.targets.registry import consumer_of
from onnxpass.units import format_size

_LOSSES = {"float16": Loss(error=0.02, kl=0.005), "bfloat16": Loss(error=0.15, kl=0.05)}
# The first opsets in which these ops take bfloat16.
_BFLOAT16_OPSETS = {"Conv": 22, "ConvTranspose": 22, "Gemm": 13, "MatMul": 13}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrecisionReport(Report):
    """What was converted. A body's ops count once.

    Attributes:
        float32_ops: The number of ops that stay in float32, by reason.
        kept: The entries of `keep`, with those that the pass added.
    """

    bytes_before: int
    bytes_after: int
    converted_ops: int
    casts: int
    float32_ops: dict[str, int]
    kept: tuple[str, ...]

    def summary(self) -> dict[str, object]:
        return {
            "weights": f"{format_size(self.bytes_before)} -> {format_size(self.bytes_after)}",
            "converted": f"{self.converted_ops:,} ops, with {self.casts:,} casts",
            "in float32": self.float32_ops,
            "kept": self.kept,
        }


class ConvertPrecision(Pass, built_in=True, needs_layers=True):
    """Convert layers, their weights and the activations between them to half precision.

    Only ops that are known to be safe are converted, and the report counts the others by reason. By default
    the model is first run in onnxruntime, to find the activations that would overflow.

    Raises:
        InputError: An entry of `keep` or `io` matches nothing.

    Example:
        passes.ConvertPrecision("float16", keep=["Softmax", "layers.1"])(model)
    """

    type: Annotated[Literal["float16", "bfloat16"], "what float32 becomes"]
    keep: Annotated[Selectors, "modules, op types, MODULE:Op or names of nodes that stay in float32"] = ()
    io: Annotated[PortNames, "the inputs and outputs that change type too, as names or globs"] = ()
    ranges: Annotated[
        Literal["measure", "bound", "assume"],
        "run the model to find what overflows, keep all that cannot be bounded, or assume that the rest fits",
    ] = "measure"

    @property
    def _half(self) -> ir.DataType:
        return ir.DataType[self.type.upper()]

    def declared_goal(self) -> Goal:
        loss = _LOSSES[self.type]
        return Goal(precision=self._half, loss=loss, changes_interface=bool(self.io), calibrates=True)

    def call(self, model: ir.Model) -> Result[PrecisionReport]:
        bytes_before = stored_bytes(model)
        scanner = Scanner()
        half_io = self._half_io(model)
        warnings = self._settle_opset(model)
        entries = self._all_to_keep(model, scanner, warnings)
        with self._planned(model, entries, scanner) as plan:
            narrowing = Narrowing(plan)
            narrowing.run(half_io)
        reasons = (
            why for op, why in plan.reasons.items() if op.node and not op.moves and plan.floats.operands(op)
        )
        report = PrecisionReport(
            bytes_before=bytes_before,
            bytes_after=stored_bytes(model),
            converted_ops=sum(op.node is not None and op.op_type != "Constant" for op in plan.halved),
            casts=narrowing.casts,
            float32_ops=dict(sorted(Counter(reasons).items())),
            kept=tuple(entries),
            notes=tuple(self._notes(model, narrowing.changed)),
            warnings=(*warnings, *self._warnings(model)),
        )
        replay = dataclasses.replace(self, keep=entries, ranges="assume")
        return Result(model, bool(narrowing.changed or narrowing.casts), report, replay)

    def _all_to_keep(self, model: ir.Model, scanner: Scanner, warnings: list[str]) -> list[str]:
        """Return `keep`, and entries for the weights and activations that are out of range.

        It works on a copy, so that the model's bodies are split just as they are when the result is replayed.
        """
        calibration = Calibration.of(model)
        entries = [*read_selectors(self.keep)]
        copy = model.clone()
        copy.meta.update(model.meta)
        with self._planned(copy, entries, scanner) as plan:
            names = KeepEntries(copy)
            for value, peak in plan.constants.overflowing_weights():
                places = names.for_consumers_of(value) if value.is_initializer() else []
                entries += places
                warnings.append(
                    f"the weight {value.name!r} reaches {peak:.3g}, which overflows "
                    f"{self.type}; {', '.join(places) or 'what reads it'} stays in float32"
                )
        if self.ranges != "assume":
            with self._planned(copy, entries, scanner) as plan:
                found = out_of_range(plan, scanner, None if self.ranges == "bound" else calibration)
            entries += found.entries
            if found.entries and found.not_measured:
                warnings.append(
                    f"the model was not run, since {found.not_measured}; so all that cannot be bounded "
                    "stays in float32. If you know that it fits, give the pass ranges=assume"
                )
        return list(dict.fromkeys(entries))

    @contextlib.contextmanager
    def _planned(self, model: ir.Model, entries: Sequence[str], scanner: Scanner) -> Iterator[PrecisionPlan]:
        """Plan the conversion with these entries kept. The plan's rewriter works only inside the block."""
        kept = kept_nodes(model, entries)
        with analyzed(model) as rewriter:
            _replace_cast_like(rewriter)
            floats = Floats(rewriter, self._half)
            yield PrecisionPlan(floats, Constants(floats, scanner), kept, self._half_io(model))

    def _half_io(self, model: ir.Model) -> set[ir.Value]:
        """Return the float32 inputs and outputs that `io` names."""
        interface = [*model.graph.inputs, *model.graph.outputs]
        names = matching_names(self.io, interface, "input or output")
        return {value for value in interface if value.name in names and value.type == ir.TensorType(FLOAT)}

    def _settle_opset(self, model: ir.Model) -> list[str]:
        """Raise the opset, as far as the user allows, until products take bfloat16. Return the warnings."""
        warnings = align(model)
        needed = max((_BFLOAT16_OPSETS.get(node.op_type, 0) for node in all_nodes(model)), default=0)
        needed = min(needed, goal_of(model).opset or needed)
        if self.type == "bfloat16" and needed > max(map(opset_of, root_graphs(model))):
            warnings += convert(model, needed, consumer=consumer_of(model))
        return warnings

    def _notes(self, model: ir.Model, changed: set[ir.Value]) -> Iterator[str]:
        for function in filter(is_pinned, model.functions.values()):
            if not changed.isdisjoint((*function.inputs, *function.outputs)):
                yield f"the pinned function {function.name} now takes or gives {self.type}; keep= prevents it"
        if consumer_of(model).shares_cache and not self.io:
            yield "the cache stays in float32 and is cast at every step; add io=[past*,present*] to the pass"

    def _warnings(self, model: ir.Model) -> Iterator[str]:
        matrices = [(value, tensor.dtype) for value, tensor in stored_tensors(model) if is_matrix(tensor)]
        if count := sum(value.is_graph_input() and dtype == FLOAT for value, dtype in matrices):
            yield f"{count:,} weights are also inputs, and keep their type; name them with io=..."
        others = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE} - {self._half}
        for dtype, count in Counter(dtype for _, dtype in matrices if dtype in others).items():
            yield f"{count:,} weights are {dtype.name.lower()} and stay so; only float32 is converted"


def _replace_cast_like(rewriter: FullRewriter) -> None:
    """Turn each CastLike from or to float32 into a Cast, so that no value is cast only to show a dtype."""
    nodes = [node for node in all_nodes(rewriter.model) if node.op_type == "CastLike" and not node.domain]
    for node in nodes:
        dtypes = [value and rewriter.fact(value).dtype for value in node.inputs]
        with rewriter.at(node):
            if rewriter.understands(node) and FLOAT in dtypes and dtypes[1] is not None:
                rewriter.change(node, "Cast", node.inputs[:1], {**node.attributes, "to": dtypes[1]})
    rewriter.finish()
