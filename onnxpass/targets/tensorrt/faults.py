"""Finding what TensorRT would still misread in silence, and what it would reject."""

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.framework.consumer import Faults
from onnxpass.graph.calls import (
    bodiless_ops,
    call_depths,
    calls_by_function,
    nodes_under_control_flow,
    referenced_names,
    references_of,
)
from onnxpass.graph.plugins import NAMESPACE
from onnxpass.graph.walking import all_nodes, describe
from onnxpass.ops.shapes.facts import Operation, UnknownError
from onnxpass.ops.traits import is_standard_op
from onnxpass.rewrite.driver import analyzed
from onnxpass.rewrite.full_rewriter import FullRewriter
from onnxpass.targets.tensorrt.adapting import computed_operands
from onnxpass.targets.tensorrt.functions import MAX_DEPTH, field_problem, hazards, is_parser_op
from onnxpass.targets.tensorrt.ops import objection
from onnxpass.targets.tensorrt.quantizers import with_repeated_quantizers
from onnxpass.targets.tensorrt.reading import misreading

# NVIDIA's tools put ops here that are meant for the parser's own op of that name.
_OWN_DOMAIN = "trt"


def find_faults(model: ir.Model) -> Faults:
    with analyzed(model) as rewriter:
        misread, rejected = _of_nodes(rewriter)
    return Faults((*_misread_functions(model), *misread), (*_rejected_functions(model), *rejected))


def _misread_functions(model: ir.Model) -> Iterator[str]:
    """Yield the faults of pinned functions and plugins. `adapt` has mended the others."""
    names = Counter(function.name for function in model.functions.values())
    for function, calls in calls_by_function(model).items():
        if not calls:
            continue
        yield from hazards(function, model)
        if names[function.name] > 1:
            yield f"pinned function {function.name!r} shares its name, and TensorRT ignores the domain"
        for name in sorted(referenced_names(function)):
            if any(name not in call.attributes for call in calls):
                yield f"only some calls of {function.name!r} set {name}, and TensorRT ignores its default"
    for domain, op in bodiless_ops(model):
        if is_parser_op(op) and domain != _OWN_DOMAIN:
            yield f"TensorRT would run its own {op} in place of {domain}.{op}"


def _rejected_functions(model: ir.Model) -> Iterator[str]:
    calls = calls_by_function(model)
    for function, depth in call_depths(model).items():
        if depth > MAX_DEPTH:
            yield f"pinned function {function.name!r} is nested more than {MAX_DEPTH} deep"
        if any(None in call.inputs or len(call.inputs) < len(function.inputs) for call in calls[function]):
            yield f"a call of pinned function {function.name!r} omits an input, which TensorRT rejects"
    for function in with_repeated_quantizers(model):
        yield f"pinned function {function.name!r} quantizes, which TensorRT rejects from its second call on"
    for domain, op in bodiless_ops(model):
        if not is_parser_op(op):
            yield f"{domain}.{op} has no body, so TensorRT needs a plugin named {op}"


def _of_nodes(rewriter: FullRewriter) -> Faults:
    """Return one line for each kind of faulty node, with its first instance."""
    misread: dict[str, list[ir.Node]] = {}
    rejected: dict[str, list[ir.Node]] = {}
    for node in all_nodes(rewriter.model):
        with rewriter.at(node):
            found = _of_node(rewriter, node)
        for table, reasons in zip((misread, rejected), found, strict=True):
            for reason in reasons[:1]:
                table.setdefault(f"{node.op_type} {reason}", []).append(node)
    for node in nodes_under_control_flow(rewriter.model):
        if node.op_type == "Attention" and not node.domain:
            rejected.setdefault("Attention in a Loop, Scan or If", []).append(node)
    return Faults(tuple(_lines("would misread", misread)), tuple(_lines("rejects", rejected)))


def _lines(verb: str, nodes_by_problem: dict[str, list[ir.Node]]) -> Iterator[str]:
    for problem, (first, *others) in nodes_by_problem.items():
        more = f" and {len(others):,} more" if others else ""
        yield f"TensorRT {verb} {problem}: {describe(first)}{more}"


def _of_node(rewriter: FullRewriter, node: ir.Node) -> Faults:
    """Return the node's faults, in words that follow its op's name."""
    is_call = node.op_identifier() in rewriter.model.functions
    if NAMESPACE in node.attributes or not (is_call or is_standard_op(node.domain, node.op_type)):
        fields = (field for op in _in_each_call(rewriter, node) for field in op.attributes.values())
        return Faults(
            tuple(f"whose field {field.name} {why}" for field in fields if (why := field_problem(field)))
        )
    if is_call:
        return Faults()
    dtype = rewriter.fact(node.outputs[0]).dtype
    ops = _in_each_call(rewriter, node)
    computed = ["with an operand that is computed at run time"] if computed_operands(node) else []
    return Faults(
        tuple(filter(None, (misreading(op, dtype) for op in ops))),
        (*filter(None, (objection(op, dtype) for op in ops)), *computed),
    )


def _in_each_call(rewriter: FullRewriter, node: ir.Node) -> list[Operation]:
    """Return the node once for each call of its function, with that call's attribute values."""
    op = rewriter.operation(node)
    references = references_of(node)
    if not references:
        return [op]
    try:
        columns = [rewriter.settings(node, reference.name) for reference in references]
    except UnknownError:  # Nothing calls it.
        return []
    plain = {name: attribute for name, attribute in op.attributes.items() if not attribute.is_ref()}
    rows = (zip(references, row, strict=True) for row in zip(*columns, strict=True))
    given = (
        {a.name: ir.Attr(a.name, a.type, value) for a, value in row if value is not None} for row in rows
    )
    return [op._replace(attributes=plain | attributes) for attributes in given]
