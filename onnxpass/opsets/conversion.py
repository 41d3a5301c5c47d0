"""Converting a model to another opset, each node one version of its op at a time.

The nodes are visited in running order, with shapes known. Each node has its own opset until it has arrived,
so a step can add nodes in the form that is easiest, and these are then converted too.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxpass.errors import PassError
from onnxpass.framework.consumer import Consumer
from onnxpass.graph.inference import opset_of
from onnxpass.graph.optional_outputs import drop_unread_outputs
from onnxpass.graph.scopes import module_of
from onnxpass.graph.walking import all_nodes, describe, nested_nodes, root_graphs
from onnxpass.ops.shapes.facts import UnknownError
from onnxpass.ops.versions import default_of, is_known, schema_of, version_at, versions_of
from onnxpass.opsets.expansions import EXPANSIONS
from onnxpass.opsets.ir_version import version_for_opsets
from onnxpass.opsets.schemas import NoPathError, misfit
from onnxpass.opsets.steps import CHANGES
from onnxpass.opsets.steps.change import VersionChange
from onnxpass.rewrite.driver import RewriteStep, run_steps
from onnxpass.rewrite.full_rewriter import FullRewriter

OLDEST_TARGET = 11
_OPSET_OF_STEPS = 13


class OpsetError(PassError):
    """An op cannot be converted. `problem` says which and why, for a caller with another way out."""

    def __init__(self, problem: str, *, way_out: str = "") -> None:
        super().__init__(f"{problem}; {way_out}" if way_out else problem)
        self.problem = problem


def newest_opset() -> int:
    return int(onnx.defs.onnx_opset_version())


def convert(
    model: ir.Model,
    wanted: int,
    written_for: Mapping[ir.Node, int] | None = None,
    consumer: Consumer | None = None,
) -> list[str]:
    """Bring the model and its functions to this opset. Return warnings of what got slower or lost its kernel.

    Args:
        written_for: The nodes that are written for another opset than the graph that holds them.
        consumer: Whose missing kernels to warn of.

    Raises:
        OpsetError: An op has no path. The model is then half converted, so run this inside a pass.
    """
    if not written_for and all(opset_of(root) in (0, wanted) for root in root_graphs(model)):
        return []
    conversion = _Conversion(wanted, written_for or {})
    at_risk = kernels_at_risk(model, consumer) if consumer else {}
    run_steps(model, [conversion], rounds=1)
    for root in root_graphs(model):
        if opset_of(root) or root is model.graph:
            root.opset_imports[""] = wanted
    model.ir_version = max(model.ir_version, version_for_opsets(model))
    slower = [
        f"at opset {wanted}, {count:,} {op_type} {cost}; the first is {_place(conversion.first[op_type])}"
        for (op_type, cost), count in conversion.costs.items()
    ]
    lost = [
        f"the runtime has no kernel for {op_type} from opset {first} on; choose --opset {first - 1}"
        for op_type, first in at_risk.items()
        if first <= wanted
    ]
    return slower + lost


def align(model: ir.Model) -> list[str]:
    """Give the functions the opset of the main graph, as inlining them needs."""
    return convert(model, opset_of(model.graph) or max(map(opset_of, root_graphs(model))))


def raise_to_fit(model: ir.Model, limit: int | None = None, consumer: Consumer | None = None) -> list[str]:
    """Raise the opset as far as the nodes need that are written for a newer one, and no further.

    With a `limit`, such nodes are lowered to it.
    """
    written_for = newer_nodes(model)
    highest = max(*written_for.values(), *map(opset_of, root_graphs(model)), 0)
    is_standard = any(not node.domain for node in all_nodes(model))
    if not (is_standard and highest):
        return []
    return convert(model, min(highest, limit or highest), written_for, consumer)


def kernels_at_risk(model: ir.Model, consumer: Consumer) -> dict[str, int]:
    """Return the model's ops that the consumer runs now, each with the opset from which it would not."""
    gaps = consumer.opset_gaps
    return {
        node.op_type: gaps[node.op_type]
        for root in root_graphs(model)
        for node in nested_nodes(root)
        if not node.domain and opset_of(root) < gaps.get(node.op_type, 0)
    }


def newer_nodes(model: ir.Model) -> dict[ir.Node, int]:
    """Return the nodes that are invalid in their graph's opset, each with the first newer one that fits."""
    written_for = {}
    for root in root_graphs(model):
        opset = opset_of(root) or opset_of(model.graph)
        for node in nested_nodes(root):
            if not node.domain and node.op_identifier() not in model.functions and misfit(node, opset):
                newer = (v for v in versions_of(node.op_type) if v > opset and not misfit(node, v))
                if version := next(newer, None):
                    written_for[node] = version
    return written_for


def _place(node: ir.Node) -> str:
    module = module_of(node)
    return describe(node) + (f" in {module}" if module else "")


class _Conversion(RewriteStep):
    """Converts each node that the driver offers.

    Attributes:
        costs: How many nodes of each op got slower, by op and by what they now do.
        first: The first such node of each op.
    """

    name = "convert-opset"

    def __init__(self, wanted: int, written_for: Mapping[ir.Node, int]) -> None:
        self._wanted = wanted
        self._written_for = written_for
        self.costs: Counter[tuple[str, str]] = Counter()
        self.first: dict[str, ir.Node] = {}
        # What steps have made, and the wanted opset's schemas have yet to accept.
        self._unchecked: set[ir.Node] = set()

    def start_round(self, rewriter: FullRewriter) -> int:
        rewriter.inference.written_for.update(self._written_for)
        return 0

    def rewrite(self, rewriter: FullRewriter, node: ir.Node) -> bool:
        opsets = rewriter.inference.written_for
        opset = opsets.get(node, rewriter.opset)
        op_type = node.op_type
        is_done = opset == self._wanted and node not in self._unchecked
        if is_done or node.domain or node.op_identifier() in rewriter.model.functions:
            return False
        drop_unread_outputs(node)
        try:
            opsets[node] = self._step(rewriter, node, opset)
        except (NoPathError, UnknownError) as error:
            why = str(error) or "a type, a rank or an operand of it is unknown before the model runs"
            function = rewriter.function
            where = _place(node) + (f" of function {function.name!r}" if function else "")
            raise OpsetError(
                f"{op_type} has no path from opset {opset} to {self._wanted}: {why} ({where})",
                way_out="choose another opset, or export the model for that one",
            ) from None
        for added in rewriter.added:
            opsets.setdefault(added, _OPSET_OF_STEPS)
        self._unchecked.update(rewriter.added if node.op_type == op_type else (node, *rewriter.added))
        return True

    def _step(self, rewriter: FullRewriter, node: ir.Node, opset: int) -> int:
        """Convert the node until it becomes another op or arrives. Return the opset that it is in then."""
        op_type, wanted = node.op_type, self._wanted
        is_up = opset < wanted
        crossed = _versions_between(op_type, opset, wanted)
        for version in crossed:
            if not is_known(op_type, version) and (op_type, version) not in CHANGES:
                raise NoPathError(f"its version {version} is newer than onnxpass knows")
            if not is_up and _expand_at(rewriter, node, version):
                return wanted
            self._cross(rewriter, node, version, is_up=is_up)
            if node.op_type != op_type:
                # Up to opset 11 an op is renamed to its successor. Later steps make plain ops of opset 13.
                return version if version <= OLDEST_TARGET else _opset_with_place_for(node)
        if crossed or node in self._unchecked:
            values = (*node.inputs, *node.outputs)
            _require_place(node, wanted, [None if v is None else rewriter.fact(v).dtype for v in values])
        self._unchecked.discard(node)
        return wanted

    def _cross(self, rewriter: FullRewriter, node: ir.Node, version: int, *, is_up: bool) -> None:
        """Convert the node from just below this version of its op to it, or back."""
        op_type = node.op_type
        change = CHANGES.get((op_type, version), VersionChange())
        step = change.up if is_up else change.down
        if cost := step(rewriter, node):
            self.costs[op_type, cost] += 1
            self.first.setdefault(op_type, node)
        if node.op_type == op_type:
            old, new = (version - 1, version) if is_up else (version, version - 1)
            _drop_defaults(rewriter, node, old, new)


def _versions_between(op_type: str, opset: int, wanted: int) -> list[int]:
    """Return the versions of the op that a conversion crosses, in the order in which it does."""
    low, high = sorted((opset, wanted))
    if high > newest_opset() or version_at(op_type, opset) is None:
        raise NoPathError(f"onnx {onnx.__version__} does not define it there")
    return sorted(
        (version for version in versions_of(op_type) if low < version <= high), reverse=opset > wanted
    )


def _expand_at(rewriter: FullRewriter, node: ir.Node, version: int) -> bool:
    """Decompose the node if its op is not kept below this version. Return whether it was."""
    first_version, expansion = EXPANSIONS.get(node.op_type, (None, None))
    if expansion is None or version != first_version:
        return False
    _require_place(node, version)  # The expansion knows nothing of what came later.
    rewriter.inference.written_for[node] = version
    rewriter.replace(node, expansion(rewriter, node))
    return True


def _opset_with_place_for(node: ir.Node) -> int:
    """Return the first opset from 13 on in which the node is valid."""
    newer = (version for version in versions_of(node.op_type) if version > _OPSET_OF_STEPS)
    return next((opset for opset in (_OPSET_OF_STEPS, *newer) if not misfit(node, opset)), _OPSET_OF_STEPS)


def _require_place(node: ir.Node, opset: int, types: Sequence[ir.DataType | None] = ()) -> None:
    """Raise `NoPathError` unless the node is valid in this opset."""
    if what := misfit(node, opset, types):
        raise NoPathError(f"opset {opset} has no place for {what}")


def _drop_defaults(rewriter: FullRewriter, node: ir.Node, old: int, new: int) -> None:
    """Leave out the attributes that the new version lacks, if they say what it does anyway."""
    schema = schema_of(node.op_type, new)
    for name in [name for name in node.attributes if schema and name not in schema.attributes]:
        default = default_of(node.op_type, old, name)
        values = rewriter.settings(node, name, default)
        if all(value == default or (name == "dilations" and set(value) == {1}) for value in values):
            del node.attributes[name]
