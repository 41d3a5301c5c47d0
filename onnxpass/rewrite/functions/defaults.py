"""Keeping a function's default for an attribute when it is inlined into another function.

    Inner <a = 0.5> { LeakyRelu<alpha = @a> }
    Outer <a>       { Inner<a = @a> }

A call of Outer that omits `a` gets 0.5, which would be lost with Inner. Other nodes of Outer may read `a`
with another default, so Outer gets a second attribute, which its calls set whenever they set `a`:

    Outer <a, a_1 = 0.5> { LeakyRelu<alpha = @a_1> }
"""

from collections.abc import Hashable

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.fingerprints import attribute_key
from onnxpass.graph.names import Names
from onnxpass.graph.walking import all_nodes, callees_first, is_pinned, nested_nodes


class Defaults:
    """Adds the attributes that keep inlined defaults. Create it before inlining, and `finish` it after."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._owners = {function.graph: function for function in model.functions.values()}
        self._omitted = _omitted_attributes(model)
        self._names: dict[Hashable, str] = {}
        # For each function, its new attributes and those that they follow.
        self._added: dict[ir.OperatorIdentifier, dict[str, str]] = {}

    def reference(self, root: ir.Graph, name: str, default: ir.Attr) -> str:
        """Return an attribute of the body `root` that is `name` where a call sets that, else `default`."""
        if (root, name) not in self._omitted:
            return name
        function = self._owners[root]
        key = (root, name, attribute_key(default))
        if is_pinned(function):
            raise InputError(
                f"a call of the pinned function {function.name!r} omits {name!r} and relies on the default "
                "of a function inside it; set the attribute on every call, or inline both"
            )
        if key not in self._names:
            self._names[key] = added = Names([name, *function.attributes]).fresh(name)
            function.attributes[added] = ir.Attr(added, default.type, default.value)
            self._added.setdefault(function.identifier(), {})[added] = name
        return self._names[key]

    def finish(self) -> None:
        """Make each call set the new attributes to the values of those that they follow."""
        for call in all_nodes(self._model) if self._added else ():
            for added, name in self._added.get(call.op_identifier(), {}).items():
                if (given := call.attributes.get(name)) is not None:
                    call.attributes[added] = ir.Attr(added, given.type, given.value, given.ref_attr_name)


def _omitted_attributes(model: ir.Model) -> set[tuple[ir.Graph, str]]:
    """Return the attributes without a default that some call leaves unset, directly or by reference."""
    bare = {
        identifier: [name for name, attribute in function.attributes.items() if attribute.value is None]
        for identifier, function in model.functions.items()
    }
    omitted: set[tuple[ir.Graph, str]] = set()
    if not any(bare.values()):
        return omitted
    for root in (model.graph, *(function.graph for function in reversed(callees_first(model)))):
        for call in nested_nodes(root):
            for name in bare.get(call.op_identifier(), ()):
                given = call.attributes.get(name)
                if given is None or (root, given.ref_attr_name) in omitted:
                    omitted.add((model.functions[call.op_identifier()].graph, name))
    return omitted
