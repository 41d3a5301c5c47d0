"""Changes to functions that several consumers need. Each yields a line for what it changed."""

from collections.abc import Iterator

import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.calls import bodiless_ops, calls_in
from onnxpass.graph.names import Names
from onnxpass.graph.walking import all_nodes, callees_first, is_pinned, nested_values
from onnxpass.ops.traits import is_standard_op


def give_unique_names(model: ir.Model, *, avoid_standard_ops: bool) -> Iterator[str]:
    """Both runtimes confuse functions that differ only in overload; TensorRT also ignores the domain."""
    functions = list(model.functions.values())
    fixed = {op for _, op in bodiless_ops(model)} | {f.name for f in functions if is_pinned(f)}
    names, used, renamed = Names((*fixed, *(f.name for f in functions))), set(fixed), {}
    for function in functions:
        shadowed = avoid_standard_ops and is_standard_op("", function.name)
        if not is_pinned(function) and (shadowed or function.overload or function.name in used):
            old, alone = function.identifier(), not shadowed and function.name not in used
            wanted = f"{function.name}Function" if shadowed else function.name
            function.name, function.overload = wanted if alone else names.fresh(wanted), ""
            renamed[old] = function
            yield f"renamed {':'.join(filter(None, old[1:]))} to {function.name}"
        used.add(function.name)
    for node in all_nodes(model):
        if (callee := renamed.get(node.op_identifier())) is not None:
            node.domain, node.op_type, node.overload = callee.identifier()
    model.functions.clear()
    model.functions.update({function.identifier(): function for function in functions})


def separate_outputs(model: ir.Model) -> Iterator[str]:
    """onnxruntime fails on a body that returns one of its inputs, or one value twice."""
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
    """TensorRT can take a body's input for a value of the same name in a graph that calls it."""

    fresh, main = Names.of_values(model), _names_in(model.graph)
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
