"""Changes to functions that several consumers need. Each yields a line for what it changed."""

from collections.abc import Container, Iterator, Mapping

import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.calls import bodiless_ops, calls_in
from onnxpass.graph.names import Names
from onnxpass.graph.walking import all_nodes, callees_first, is_pinned, nested_values
from onnxpass.ops.traits import is_standard_op


def give_unique_names(model: ir.Model, *, avoid_standard_ops: bool) -> Iterator[str]:
    """Give each function that is not pinned a name that no other has, and no overload.

    onnxruntime and TensorRT confuse functions that differ only in overload. TensorRT also ignores the domain.
    """
    functions = list(model.functions.values())
    taken = {op for _, op in bodiless_ops(model)} | {f.name for f in functions if is_pinned(f)}
    names = Names((*taken, *(function.name for function in functions)))
    renamed = {}
    for function in functions:
        name = _unique_name(function, taken, names, avoid_standard_ops)
        if name != function.name or (function.overload and not is_pinned(function)):
            renamed[function.identifier()] = function
            yield f"renamed {':'.join(filter(None, (function.name, function.overload)))} to {name}"
            function.name, function.overload = name, ""
        taken.add(function.name)
    _redirect_calls(model, renamed)


def _unique_name(function: ir.Function, taken: Container[str], names: Names, avoid_standard_ops: bool) -> str:
    if is_pinned(function):
        return function.name
    if avoid_standard_ops and is_standard_op("", function.name):
        return names.fresh(f"{function.name}Function")
    return names.fresh(function.name) if function.name in taken else function.name


def _redirect_calls(model: ir.Model, renamed: Mapping[ir.OperatorIdentifier, ir.Function]) -> None:
    """Update the calls and the model's table for functions that were renamed, given by their old keys."""
    for node in all_nodes(model):
        if (callee := renamed.get(node.op_identifier())) is not None:
            node.domain, node.op_type, node.overload = callee.identifier()
    functions = list(model.functions.values())
    model.functions.clear()
    model.functions.update({function.identifier(): function for function in functions})


def separate_outputs(model: ir.Model) -> Iterator[str]:
    """Add an Identity where a body returns an input, or one value twice. onnxruntime fails on those."""
    for function in model.functions.values():
        build = Builder(Names(_names_in(function.graph))).into(function.append)
        seen = set(function.inputs)
        for index, value in enumerate(function.outputs):
            if value in seen:
                copy = build.identity(value, "output")
                function.opset_imports.setdefault("", model.opset_imports.get("", 1))
                function.outputs[index] = copy
                yield f"gave output {index} of {function.name} an Identity"
            seen.add(value)


def separate_input_names(model: ir.Model) -> Iterator[str]:
    """Rename the inputs of bodies that share a name with a caller's value, which TensorRT confuses."""
    fresh = Names.of_values(model)
    main = _names_in(model.graph)
    around: dict[ir.Function, set[str | None]] = {function: set() for function in model.functions.values()}
    for function in reversed(callees_first(model)):
        clashing = [
            value for value in function.inputs if value.name in main or value.name in around[function]
        ]
        for value in clashing:
            value.name = fresh.fresh(value.name or "input")
        if clashing:
            yield f"renamed inputs of {function.name}"
        visible = around[function] | _names_in(function.graph)
        for callee in {model.functions[call.op_identifier()] for call in calls_in(function, model)}:
            around[callee] |= visible


def _names_in(root: ir.Graph) -> set[str | None]:
    return {value.name for value in nested_values(root)}
