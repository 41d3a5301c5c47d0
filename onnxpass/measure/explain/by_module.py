"""Measuring the error that each module adds, with the errors of the modules before it taken out.

1. Run both models with every value exposed, and pair each result of a module in the first model with the
   nearest value of that module, or of that name, in the second.
2. Cut the second model at the paired values, and feed what comes after each cut with the first model's
   numbers. A value's error is then that of the nodes since the last cuts.
"""

import collections
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.editing import write_scopes
from onnxpass.graph.names import Names
from onnxpass.graph.scopes import Frame, scope_of, without_indices
from onnxpass.measure.compare import Array, is_float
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
    """Return the error of each module, worst first and with repeats in one row. It changes both models."""
    if not any(map(scope_of, models[0].graph)) and any(map(is_block, module_tree(models[1]).walk())):
        # As was done to the second, whose blocks the user knows by their paths.
        write_scopes(models[0], ModuleIndex(models[0], find_blocks=True).inferred)
    old, new = (Trace(runtime, model, given) for model, given in zip(models, feeds, strict=True))
    partners = dict(_pairs(old, new))
    references = ((value, old.result(partners[value]).astype(new.result(value).dtype)) for value in partners)
    forced = _feed_references(models[1], feeds[1], references)
    errors: dict[str, dict[Frame, float]] = collections.defaultdict(dict)
    for nodes, arrays in observe(runtime, models[1], [forced]):
        for value in (value for node in nodes for value in node.outputs if value in partners):
            place = _place_of(old.node(partners[value]))
            error = relative_error(old.result(partners[value]), arrays[value])
            alike = errors[without_indices(place.path)]
            alike[place] = max(alike.get(place, 0.0), error)
    return tuple(sorted(itertools.starmap(_row, errors.items()), key=lambda row: -row.error))


def _feed_references(model: ir.Model, feeds: Feeds, references: Iterable[tuple[ir.Value, Array]]) -> Feeds:
    """Make each value an output, and feed its consumers from a new input. Return the feeds for that."""
    names = Names.of_values(model)
    forced = Spill(feeds)
    for value, array in references:
        stand_in = ir.val(names.fresh("reference"), ir.DataType.from_numpy(array.dtype), array.shape)
        for consumer, index in value.uses():
            consumer.replace_input_with(index, stand_in)
        model.graph.inputs.append(stand_in)
        forced[stand_in.name or ""] = array
        if not value.is_graph_output():
            model.graph.outputs.append(value)
    return forced


def _place_of(node: ir.Node) -> Frame:
    """Return the node's module or, in a file without modules, its name and op."""
    scope = scope_of(node)
    return scope[-1] if scope else Frame(node.name or node.outputs[0].name or "", node.op_type)


def _row(pattern: str, errors: dict[Frame, float]) -> ModuleError:
    """Return one row for the modules whose paths differ only in their indices."""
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
    """Yield values of the second model, each with a module's result in the first. The nearest come last."""
    candidates: dict[Hashable, list[ir.Value]] = collections.defaultdict(list)
    for value in _activations(new):
        for key in _keys(value, new):
            candidates[key].append(value)
    found = []
    for reference in _module_results(old):
        rivals = (value for key in _keys(reference, old) for value in candidates[key])
        errors = {value: relative_error(old.result(reference), new.result(value)) for value in rivals}
        # Among equals the last, which has been through all the rounding.
        best = min(reversed(errors), key=errors.__getitem__, default=None)
        if best is not None and errors[best] < _FARTHEST:
            found.append((errors[best], best, reference))
    return ((value, reference) for _, value, reference in sorted(found, key=lambda entry: -entry[0]))


def _module_results(trace: Trace) -> Iterator[ir.Value]:
    """Yield the activations that leave the module that produces them."""
    for value in _activations(trace):
        place = _place_of(trace.node(value))
        if value.is_graph_output() or any(_place_of(consumer) != place for consumer in value.consumers()):
            yield value


def _activations(trace: Trace) -> list[ir.Value]:
    return [
        v for v in trace.computed if trace.carries_data(v) and is_float(trace.result(v)) and trace.size(v) > 1
    ]


def _keys(value: ir.Value, trace: Trace) -> list[Hashable]:
    """Return the keys by which a value's candidates are found: its name and its module, with its shape."""
    shape = trace.result(value).shape
    innermost = scope_of(trace.node(value))[-1:]
    return [("name", value.name, shape), *[("module", frame.path, shape) for frame in innermost]]
