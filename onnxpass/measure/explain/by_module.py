"""The error that each module adds, with the errors of the modules before it taken out.

1. Run both models with every value exposed, and pair each result of a module in the first model with the
   nearest value of that module, or of that name, in the second.
2. Cut the second model at the paired values, and feed what comes after each cut with the first model's
   numbers. A value's error is then that of the nodes since the last cuts.
"""

import collections
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.editing import write_scopes
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import Frame, scope_of, without_indices
from onnxpass.measure.compare import is_float
from onnxpass.measure.explain.traces import Trace
from onnxpass.measure.judging import relative_error
from onnxpass.measure.report import ModuleError
from onnxpass.measure.run.pieces import observe
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.run.spilling import Spill
from onnxpass.measure.settings import Feeds
from onnxpass.modules.tree import ModuleIndex, is_block, module_tree

# Two values further apart than this are not one value with an error.
_FARTHEST = 0.9


def errors_by_module(
    runtime: Runtime, models: Sequence[ir.Model], feeds: Sequence[Feeds]
) -> tuple[ModuleError, ...]:
    """Worst first, with repeats folded. It takes the models over."""
    if not any(map(scope_of, models[0].graph)) and any(map(is_block, module_tree(models[1]).walk())):
        # As was done to the second, whose blocks the user knows by their paths.
        write_scopes(models[0], ModuleIndex(models[0], find_blocks=True).inferred)
    old, new = (Trace(runtime, model, given) for model, given in zip(models, feeds, strict=True))
    partners = dict(_pairs(old, new))
    errors: dict[str, dict[Frame, float]] = collections.defaultdict(dict)
    graph, names, forced = models[1].graph, Names.of_values(models[1]), Spill(feeds[1])
    for value, reference in partners.items():
        array = old.result(reference).astype(new.result(value).dtype)
        stand_in = ir.val(names.fresh("reference"), ir.DataType.from_numpy(array.dtype), array.shape)
        for reader, index in value.uses():
            reader.replace_input_with(index, stand_in)
        graph.inputs.append(stand_in)
        forced[stand_in.name or ""] = array
    graph.outputs.extend(value for value in partners if not value.is_graph_output())
    for nodes, arrays in observe(runtime, models[1], [forced]):
        for value in (value for node in nodes for value in node.outputs if value in partners):
            expected, place = old.result(partners[value]), _place_of(old.node(partners[value]))
            alike = errors[without_indices(place.path)]
            alike[place] = max(alike.get(place, 0.0), relative_error(expected, arrays[value]))
    return tuple(sorted((_folded(*entry) for entry in errors.items()), key=lambda row: -row.error))


def _place_of(node: ir.Node) -> Frame:
    """The node's module or, in a file without modules, its op and name."""
    scope = scope_of(node)
    return scope[-1] if scope else Frame(node.name or node.outputs[0].name or "", node.op_type)


def _folded(pattern: str, errors: dict[Frame, float]) -> ModuleError:
    worst = max(errors, key=errors.__getitem__)
    return ModuleError(
        module=pattern if len(errors) > 1 else worst.path,
        module_class=worst.class_name.rpartition(".")[2] or None,
        count=len(errors),
        error=errors[worst],
        mean_error=float(np.mean(list(errors.values()))),
        worst=worst.path,
    )


def _pairs(old: Trace, new: Trace) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Values of the second model, each with the first model's. The nearest pairs come last."""
    candidates: dict[Hashable, list[ir.Value]] = collections.defaultdict(list)
    for value in _activations(new):
        for key in _keys(value, new):
            candidates[key].append(value)
    found = []
    for reference in _activations(old):
        place = _place_of(old.node(reference))
        if reference.is_graph_output() or any(_place_of(reader) != place for reader in reference.consumers()):
            rivals = (value for key in _keys(reference, old) for value in candidates[key])
            errors = {value: relative_error(old.result(reference), new.result(value)) for value in rivals}
            # Among equals the last, which has been through all the rounding.
            if errors and errors[best := min(reversed(errors), key=errors.__getitem__)] < _FARTHEST:
                found.append((errors[best], best, reference))
    return ((value, reference) for _, value, reference in sorted(found, key=lambda entry: -entry[0]))


def _activations(trace: Trace) -> list[ir.Value]:
    return [
        v for v in trace.computed if trace.carries_data(v) and is_float(trace.result(v)) and trace.size(v) > 1
    ]


def _keys(value: ir.Value, trace: Trace) -> list[Hashable]:
    shape, scope = trace.result(value).shape, scope_of(trace.node(value))
    return [("name", value.name, shape), *[("module", frame.path, shape) for frame in scope[-1:]]]
