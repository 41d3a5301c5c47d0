"""Specializing a function: one body for each set of values of some attributes, and of omitted inputs.

F<s>(x) { Conv<strides = @s>(x) }            F(x)   { Conv<strides = [1, 1]>(x) }
F<s = [1, 1]>(a)                       →     F_1(x) { Conv<strides = [2, 2]>(x) }
F<s = [2, 2]>(b)                             F(a)  F_1(b)
"""

import itertools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxpass.graph.calls import calls_by_function, calls_in, referenced_names, references_of, setting
from onnxpass.graph.fingerprints import attribute_key
from onnxpass.graph.plugins import is_plugin
from onnxpass.graph.walking import callees_first, is_pinned, nested_nodes
from onnxpass.rewrite.functions.splitting import add_copy, function_names


def specialize(
    model: ir.Model, attributes_to_bind: Callable[[ir.Function], Collection[str]]
) -> Iterator[str]:
    """Write some attributes' values into the bodies, with a copy for each set of values. Yield each change.

    They are those of `attributes_to_bind`, and any that a call leaves unset. Afterwards no call omits an
    input. A plugin keeps its one name, and a pinned function its signature.
    """
    calls = calls_by_function(model)
    names = function_names(model)
    for function in reversed(callees_first(model)):  # What a caller binds is a plain value to its callees.
        bound = sorted({*attributes_to_bind(function), *_sometimes_unset(function, calls[function])})
        causes = [*bound, "omitted inputs"] if any(_omitted(c, function) for c in calls[function]) else bound
        groups = _grouped(function, calls[function], bound)
        if not groups or not causes or (is_plugin(function) and len(groups) > 1):
            continue
        copies = [add_copy(model, function, names) for _ in groups[1:]]
        for body, group in zip((function, *copies), groups, strict=True):
            _bind(body, group, bound)
        _add_inner_calls(calls, copies, model)
        if copies:
            yield f"split {function.name} into {len(groups)} bodies by {', '.join(causes)}"
        else:
            yield f"wrote {', '.join(causes)} into the body of {function.name}"


def _sometimes_unset(function: ir.Function, calls: Sequence[ir.Node]) -> list[str]:
    return [name for name in referenced_names(function) if any(name not in call.attributes for call in calls)]


def _grouped(function: ir.Function, calls: Sequence[ir.Node], bound: Sequence[str]) -> list[list[ir.Node]]:
    """Group the calls that agree in these attributes and in the inputs that they omit."""
    groups: dict[Hashable, list[ir.Node]] = {}
    for call in calls:
        values = (setting(call, function, name) for name in bound)
        key = tuple(value and attribute_key(value) for value in values), _omitted(call, function)
        groups.setdefault(key, []).append(call)
    return list(groups.values())


def _add_inner_calls(
    calls: Mapping[ir.Function, list[ir.Node]], copies: Sequence[ir.Function], model: ir.Model
) -> None:
    for copy in copies:
        for call in calls_in(copy, model):
            calls[model.functions[call.op_identifier()]].append(call)


def _omitted(call: ir.Node, function: ir.Function) -> tuple[int, ...]:
    """Return the positions of the inputs that the call leaves out, if the signature may change."""
    if is_pinned(function):
        return ()
    given = call.inputs
    return tuple(at for at in range(len(function.inputs)) if at >= len(given) or given[at] is None)


def _bind(body: ir.Function, calls: Sequence[ir.Node], bound: Sequence[str]) -> None:
    """Specialize the body for these calls, which agree, and point them at it."""
    _write_attributes(body, {name: setting(calls[0], body, name) for name in bound})
    _drop_inputs(body, calls, _omitted(calls[0], body))
    for call in calls:
        call.op_type = body.name
    if not is_pinned(body):
        for table, name in itertools.product((body.attributes, *(call.attributes for call in calls)), bound):
            table.pop(name, None)


def _write_attributes(body: ir.Function, values: Mapping[str, ir.Attr | None]) -> None:
    """Replace the references to these attributes by their values. None removes the reference."""
    for node in nested_nodes(body.graph):
        for reference in references_of(node):
            if (name := str(reference.ref_attr_name)) not in values:
                continue
            if (value := values[name]) is None:
                del node.attributes[reference.name]
            else:
                node.attributes[reference.name] = ir.Attr(reference.name, value.type, value.value)


def _drop_inputs(body: ir.Function, calls: Sequence[ir.Node], omitted: Sequence[int]) -> None:
    for position in reversed(omitted):
        for consumer, index in body.inputs.pop(position).uses():
            consumer.replace_input_with(index, None)
    for call in calls if omitted else ():
        given = [value for value in call.inputs if value is not None]
        call.resize_inputs(len(given))
        for index, operand in enumerate(given):
            call.replace_input_with(index, operand)
