"""Function specialization: a body for each set of values of some attributes, and of omitted inputs.

F<s>(x) { Conv<strides = @s>(x) }            F(x)   { Conv<strides = [1, 1]>(x) }
F<s = [1, 1]>(a)                       →     F_1(x) { Conv<strides = [2, 2]>(x) }
F<s = [2, 2]>(b)                             F(a)  F_1(b)
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.graph.calls import calls_by_function, calls_in, referenced_names, references_of, setting
from onnxpass.graph.fingerprints import attribute_key
from onnxpass.graph.plugins import is_plugin
from onnxpass.graph.walking import callees_first, is_pinned, nested_nodes
from onnxpass.rewrite.functions.splitting import add_copy, function_names


def specialize(
    model: ir.Model, attributes_to_bind: Callable[[ir.Function], Collection[str]]
) -> Iterator[str]:
    """Bind those attributes, and any that a call leaves unset. Afterwards no call omits an input.

    A plugin keeps its one name, and a pinned function its inputs and attributes.
    """
    calls = calls_by_function(model)
    names = function_names(model)
    for function in reversed(callees_first(model)):  # What a caller binds is a plain value to its callees.
        unset = (n for n in referenced_names(function) if any(n not in c.attributes for c in calls[function]))
        bound = sorted({*attributes_to_bind(function), *unset})
        groups: dict[Hashable, list[ir.Node]] = {}
        for call in calls[function]:
            values = (setting(call, function, name) for name in bound)
            key = tuple(value and attribute_key(value) for value in values), _omitted(call, function)
            groups.setdefault(key, []).append(call)
        omits = any(_omitted(call, function) for call in calls[function])
        if not groups or not (bound or omits) or (is_plugin(function) and len(groups) > 1):
            continue
        bodies = [function, *(add_copy(model, function, names) for _ in range(len(groups) - 1))]
        for body, group in zip(bodies, groups.values(), strict=True):
            _bind(body, group, bound)
            for call in () if body is function else calls_in(body, model):
                calls[model.functions[call.op_identifier()]].append(call)
        causes = ", ".join([*bound, *["omitted inputs"] * omits])
        if len(bodies) > 1:
            yield f"split {function.name} into {len(bodies)} bodies by {causes}"
        else:
            yield f"wrote {causes} into the body of {function.name}"


def _omitted(call: ir.Node, function: ir.Function) -> tuple[int, ...]:
    if is_pinned(function):
        return ()
    given = call.inputs
    return tuple(at for at in range(len(function.inputs)) if at >= len(given) or given[at] is None)


def _bind(body: ir.Function, calls: Sequence[ir.Node], bound: Sequence[str]) -> None:
    values, omitted = {name: setting(calls[0], body, name) for name in bound}, _omitted(calls[0], body)
    for node in nested_nodes(body.graph):
        for reference in references_of(node):
            if (name := str(reference.ref_attr_name)) not in values:
                continue
            if (value := values[name]) is None:
                del node.attributes[reference.name]
            else:
                node.attributes[reference.name] = ir.Attr(reference.name, value.type, value.value)
    for position in reversed(omitted):
        for reader, index in body.inputs.pop(position).uses():
            reader.replace_input_with(index, None)
    for call in calls:
        given = [value for value in call.inputs if value is not None] if omitted else call.inputs
        call.op_type = body.name
        call.resize_inputs(len(given))
        for index, operand in enumerate(given):
            call.replace_input_with(index, operand)
    for table in () if is_pinned(body) else (body.attributes, *(call.attributes for call in calls)):
        for name in bound:
            table.pop(name, None)
