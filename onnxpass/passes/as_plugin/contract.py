"""What TensorRT asks of the calls of one plugin."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.analysis.fingerprints import attribute_key
from onnxpass.analysis.graphs import all_nodes, describe
from onnxpass.errors import PassError

NAMESPACE, VERSION = "plugin_namespace", "plugin_version"


def constants_of(bodies: Iterable[ir.Function]) -> set[str]:
    """The attributes that stand for a body's constants. It never reads those that the module declared."""
    attributes = (a for body in bodies for node in body.all_nodes() for a in node.attributes.values())
    return {attribute.ref_attr_name for attribute in attributes if attribute.ref_attr_name}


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


def require_one_signature(name: str, calls: Sequence[ir.Node], derived: Collection[str]) -> None:
    first = calls[0]
    for call in calls[1:]:
        for what, theirs, ours in (
            ("input", first.inputs, call.inputs),
            ("output", first.outputs, call.outputs),
        ):
            if len(theirs) != len(ours):
                raise _disagreement(name, first, f"{len(theirs)} {what}s", call, len(ours))
            for index, (a, b) in enumerate(zip(theirs, ours, strict=True)):
                for kinds in zip(_kind_of(a), _kind_of(b), strict=True):
                    if all(kinds) and kinds[0] != kinds[1]:
                        raise _disagreement(name, first, f"{what} {index} of {kinds[0]}", call, kinds[1])
        if (theirs_text := _fields(first, derived)) != (ours_text := _fields(call, derived)):
            raise _disagreement(name, first, f"the attributes ({theirs_text})", call, f"({ours_text})")


def _kind_of(value: ir.Value | None) -> tuple[str, str]:
    """The type and the rank, each empty if it is not known."""
    if value is None:
        return "nothing", "nothing"
    return (
        f"type {value.dtype}" if value.dtype else "",
        "" if value.shape is None else f"rank {len(value.shape)}",
    )


def _fields(call: ir.Node, derived: Collection[str]) -> str:
    fields = (a for key, a in sorted(call.attributes.items()) if key not in (NAMESPACE, VERSION, *derived))
    return ", ".join(f"{attribute.name}: {attribute.type.name.lower()}" for attribute in fields)


def _disagreement(name: str, first: ir.Node, has: str, other: ir.Node, other_has: object) -> PassError:
    return PassError(
        f"the calls of {name} disagree in their signatures: {describe(first)} has {has} and "
        f"{describe(other)} has {other_has}; select each kind by path, under its own name (PATH=NewName)"
    )


def deep_references(model: ir.Model, name: str, calls: Sequence[ir.Node]) -> Iterator[str]:
    referred = {(c.graph, a.ref_attr_name) for c in calls for a in c.attributes.values() if a.is_ref()}
    for node in all_nodes(model):
        function = model.functions.get(node.op_identifier())
        if function and any(
            a.is_ref() and (function.graph, key) in referred for key, a in node.attributes.items()
        ):
            yield (
                f"an attribute of {name} passes through two enclosing functions, and TensorRT resolves only "
                f"one; inline {function.name} with --inline-functions"
            )
            return
