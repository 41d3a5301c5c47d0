"""Checking that the calls of one plugin agree with each other, and that TensorRT reads them as meant."""

from collections.abc import Collection, Hashable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.errors import PassError
from onnxpass.graph.calls import calls_by_function, setting
from onnxpass.graph.fingerprints import attribute_key
from onnxpass.graph.plugins import NAMESPACE, VERSION
from onnxpass.graph.walking import describe, nested_graphs
from onnxpass.targets.registry import consumer_of
from onnxpass.targets.tensorrt.functions import field_problem, is_parser_op


def follow_from_the_rest(calls: Sequence[ir.Node], derived: Collection[str]) -> bool:
    """Whether calls that agree in their declared attributes agree in the `derived` ones too."""
    seen: dict[Hashable, Hashable] = {}
    for call in calls:
        if any(attribute.is_ref() for attribute in call.attributes.values()):
            return False
        keys = [(key, attribute_key(attribute)) for key, attribute in sorted(call.attributes.items())]
        declared = tuple(pair for pair in keys if pair[0] not in derived)
        if seen.setdefault(declared, tuple(keys)) != tuple(keys):
            return False
    return True


def can_tell_apart(calls: Sequence[ir.Node]) -> bool:
    """Whether calls of different bodies differ in an attribute or in a declared shape."""
    bodies: dict[Hashable, ir.OperatorIdentifier] = {}
    for call in calls:
        fields = tuple((key, attribute_key(attribute)) for key, attribute in sorted(call.attributes.items()))
        shapes = tuple(str(value and value.shape) for value in call.inputs)
        if bodies.setdefault((fields, shapes), call.op_identifier()) != call.op_identifier():
            return False
    return True


def require_one_signature(name: str, calls: Sequence[ir.Node], derived: Collection[str]) -> None:
    """Raise PassError unless the calls agree in their inputs, outputs and declared attributes."""
    first = calls[0]
    for call in calls[1:]:
        for what, theirs, ours in (
            ("input", first.inputs, call.inputs),
            ("output", first.outputs, call.outputs),
        ):
            if len(theirs) != len(ours):
                raise _disagreement(name, first, f"{len(theirs)} {what}s", call, len(ours))
            for index, (a, b) in enumerate(zip(theirs, ours, strict=True)):
                for kinds in zip(_dtype_and_rank(a), _dtype_and_rank(b), strict=True):
                    if all(kinds) and kinds[0] != kinds[1]:
                        raise _disagreement(name, first, f"{what} {index} of {kinds[0]}", call, kinds[1])
        theirs_text, ours_text = _fields(first, derived), _fields(call, derived)
        if theirs_text != ours_text:
            raise _disagreement(name, first, f"the attributes ({theirs_text})", call, f"({ours_text})")


def _dtype_and_rank(value: ir.Value | None) -> tuple[str, str]:
    """Return the value's dtype and rank in words, each empty if it is not known."""
    if value is None:
        return "nothing", "nothing"
    return (
        f"type {value.dtype}" if value.dtype else "",
        "" if value.shape is None else f"rank {len(value.shape)}",
    )


def _fields(call: ir.Node, derived: Collection[str]) -> str:
    """Return the names and types of the call's declared attributes, as text."""
    fields = (a for key, a in sorted(call.attributes.items()) if key not in (NAMESPACE, VERSION, *derived))
    return ", ".join(f"{attribute.name}: {attribute.type.name.lower()}" for attribute in fields)


def _disagreement(name: str, first: ir.Node, has: str, other: ir.Node, other_has: object) -> PassError:
    return PassError(
        f"the calls of {name} disagree in their signatures: {describe(first)} has {has} and "
        f"{describe(other)} has {other_has}; select each kind by path, under its own name (PATH=NewName)"
    )


def misreadings(model: ir.Model, name: str, calls: Sequence[ir.Node]) -> Iterator[str]:
    """Yield what TensorRT would not hand to the plugin as the file has it, each with the way out."""
    if is_parser_op(name):
        yield f"TensorRT would run its own {name} and not the plugin; rename it: select={name}=My{name}"
    for attribute, outer in _with_outer_values(model, calls):
        if any(each.is_ref() for each in outer) and not consumer_of(model).flattens_references:
            yield (
                f"an attribute of {name} passes through two enclosing functions, and TensorRT "
                "resolves only one; add --target tensorrt"
            )
        for problem in filter(None, map(field_problem, (attribute, *outer))):
            field = f"the field {attribute.name} of {name}"
            yield f"in TensorRT {field} {problem}; pass it as text or as an input"


def _with_outer_values(model: ir.Model, calls: Sequence[ir.Node]) -> Iterator[tuple[ir.Attr, list[ir.Attr]]]:
    """Yield each attribute of the calls. A reference comes with what the enclosing function's calls set."""
    owners: dict[ir.Graph | None, ir.Function] = {
        graph: function for function in model.functions.values() for graph in nested_graphs(function.graph)
    }
    outer_calls = calls_by_function(model)
    for call in calls:
        owner = owners.get(call.graph)
        for attribute in call.attributes.values():
            if attribute.ref_attr_name and owner is not None:
                given = (setting(outer, owner, attribute.ref_attr_name) for outer in outer_calls[owner])
                yield attribute, list(filter(None, given))
            else:
                yield attribute, []
