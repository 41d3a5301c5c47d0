"""Making a model's functions acceptable to one consumer, and saying what it would still reject."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Literal

import onnx_ir as ir

from onnxpass.analysis.effects import is_standard_op
from onnxpass.analysis.graphs import all_nodes, callees_first, is_pinned, nested_values
from onnxpass.analysis.targets import bodiless_ops, call_depths, calls_in, references_of, tensorrt_hazards
from onnxpass.passes.base import Pass, Result
from onnxpass.passes.editing import Names, successor_of
from onnxpass.passes.inline_functions import inline
from onnxpass.passes.proof import ProvedReport, proved

_TENSORRT_DEPTH = 24
_ONNXRUNTIME_DOMAINS = ("", "com.microsoft")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TargetReport(ProvedReport):
    """The warnings are what the consumer would still reject."""

    changes: tuple[str, ...]


class Target(Pass):
    """Adapt the functions to a consumer, and report what it would reject."""

    consumer: Annotated[Literal["onnxruntime", "tensorrt", "openvino"], "who will load the model"]

    def call(self, model: ir.Model) -> Result[TargetReport]:
        adapt, rejections = _CONSUMERS[self.consumer]
        with proved(model) as proof:
            changes = tuple(adapt(model))
        return Result(
            model,
            bool(changes),
            TargetReport(changes=changes, warnings=tuple(rejections(model)), proof=proof),
        )


def _adapt_to_onnxruntime(model: ir.Model) -> Iterator[str]:
    yield from _give_unique_names(model, avoid_standard_ops=False)
    yield from _separate_outputs(model)


def _adapt_to_tensorrt(model: ir.Model) -> Iterator[str]:
    while unresolvable := _too_deep_for_tensorrt(model):
        inline(model, unresolvable)
        yield from (f"inlined {function.name}" for function in unresolvable)
    yield from _give_unique_names(model, avoid_standard_ops=True)
    yield from _separate_outputs(model)
    yield from _separate_input_names(model)


def _adapt_to_openvino(model: ir.Model) -> Iterator[str]:
    functions = list(model.functions.values())
    inline(model, functions)
    yield from (f"inlined {function.name}" for function in functions)


def _rejected_by_onnxruntime(model: ir.Model) -> Iterator[str]:
    for domain, op in bodiless_ops(model):
        if domain not in _ONNXRUNTIME_DOMAINS:
            yield f"{domain}.{op} has no body, so onnxruntime needs a custom-op library for it"


def _rejected_by_tensorrt(model: ir.Model) -> Iterator[str]:
    names = Counter(function.name for function in model.functions.values())
    for function, depth in call_depths(model).items():
        yield from tensorrt_hazards(function, model)
        if depth > _TENSORRT_DEPTH:
            yield f"pinned function {function.name!r} is nested more than {_TENSORRT_DEPTH} deep"
        if names[function.name] > 1:
            yield f"pinned function {function.name!r} shares its name, and TensorRT ignores the domain"
    for domain, op in bodiless_ops(model):
        taken = ", but runs its own op of that name first" if is_standard_op("", op) else ""
        yield f"{domain}.{op} has no body, so TensorRT needs a plugin named {op}{taken}"


def _rejected_by_openvino(model: ir.Model) -> Iterator[str]:
    for domain, op in bodiless_ops(model):
        yield f"{domain}.{op} is not a standard op, so OpenVINO may need an extension for it"


def _too_deep_for_tensorrt(model: ir.Model) -> list[ir.Function]:
    """It resolves a reference attribute through one call only, and nests calls to a fixed depth."""
    calls = (call for function in model.functions.values() for call in calls_in(function, model))
    handed_down = {model.functions[call.op_identifier()] for call in calls if references_of(call)}
    depths = call_depths(model)
    return [
        f for f, depth in depths.items() if (f in handed_down or depth > _TENSORRT_DEPTH) and not is_pinned(f)
    ]


def _give_unique_names(model: ir.Model, *, avoid_standard_ops: bool) -> Iterator[str]:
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


def _separate_outputs(model: ir.Model) -> Iterator[str]:
    """onnxruntime fails on a body that returns one of its inputs, or one value twice."""
    for function in model.functions.values():
        names = Names(_names_in(function.graph))
        seen = set(function.inputs)
        for index, value in enumerate(function.outputs):
            if value in seen:
                copy = successor_of(value)
                copy.name = names.fresh("output")
                function.append(ir.Node("", "Identity", [value], outputs=[copy]))
                function.opset_imports.setdefault("", model.opset_imports.get("", 1))
                function.outputs[index] = copy
                yield f"gave output {index} of {function.name} an Identity"
            seen.add(value)


def _separate_input_names(model: ir.Model) -> Iterator[str]:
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


_Step = Callable[[ir.Model], Iterator[str]]
_CONSUMERS: Mapping[str, tuple[_Step, _Step]] = {
    "onnxruntime": (_adapt_to_onnxruntime, _rejected_by_onnxruntime),
    "tensorrt": (_adapt_to_tensorrt, _rejected_by_tensorrt),
    "openvino": (_adapt_to_openvino, _rejected_by_openvino),
}
