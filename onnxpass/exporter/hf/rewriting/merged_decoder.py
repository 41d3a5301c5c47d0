"""Two models as the branches of one If, so that the weights which both have are stored once.

    first(ids, states; w)     later(ids, past; w)
    merged(ids, states, past, use_cache_branch; w)  =  If(use_cache_branch) { later } else { first }

The names, and the empty tensors for the results that the later steps lack, are those that Optimum expects.
"""

import hashlib
from collections.abc import Hashable, Mapping

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.exporter.hf.capture.parts import ExportPlan
from onnxpass.exporter.hf.capture.plans.encoder_decoder import SWITCH
from onnxpass.graph.builder import Builder
from onnxpass.graph.editing import successor_of
from onnxpass.graph.inference import opset_of
from onnxpass.graph.names import Names
from onnxpass.graph.state import StatePiece, record_state, recorded_state
from onnxpass.graph.walking import all_nodes, is_pinned, nested_values, root_graphs
from onnxpass.ops.shapes.facts import known
from onnxpass.opsets.conversion import convert
from onnxpass.storage.origin import origin_of, remember_origin


def files_of(plan: ExportPlan, models: Mapping[str, ir.Model]) -> dict[str, ir.Model]:
    """Return the model of each file, with decoders merged as planned. The parts' models stay as they are."""
    files = dict(models)
    for name, (first, later) in plan.merged.items():
        files[name] = merge_decoders(files.pop(first), files.pop(later))
    return files


def merge_decoders(first: ir.Model, later: ir.Model) -> ir.Model:
    """Return a new model with the inputs of both and the outputs of `first`. It shares their tensors."""
    first, later = _compatible_copies(first, later)
    state = _joint_state(first, later)
    graphs = first.graph, later.graph
    inputs = {value.name: successor_of(value) for graph in graphs for value in graph.inputs}
    inputs[SWITCH] = ir.val(SWITCH, ir.DataType.BOOL, [1])
    theirs = {value.name: value for value in later.graph.outputs}
    outputs = [_either(value, theirs.get(value.name)) for value in first.graph.outputs]
    names = Names([*inputs, *(value.name for value in outputs)])
    weights = dict[Hashable, ir.Value]()
    for graph in graphs:
        _set_outputs(graph, outputs)
        _read_from_outside(graph, inputs, weights, names)
    for value in (value for graph in graphs for value in nested_values(graph) if value.name):
        value.name = names.fresh(str(value.name))

    branches = {"then_branch": later.graph, "else_branch": first.graph}
    node = ir.node("If", [inputs[SWITCH]], branches, outputs=outputs, name="choose_step")
    imports = {**later.opset_imports, **first.opset_imports}
    later.graph.name, first.graph.name = "later_steps", "first_step"
    merged = ir.Model(
        ir.Graph(
            list(inputs.values()),
            outputs,
            nodes=[node],
            initializers=list(weights.values()),
            opset_imports=imports,
            name="main_graph",
        ),
        ir_version=max(first.ir_version, later.ir_version),
        producer_name=first.producer_name,
        producer_version=first.producer_version,
        functions=[*first.functions.values(), *later.functions.values()],
        metadata_props={**later.metadata_props, **first.metadata_props},
    )
    record_state(merged, state)
    if (origin := origin_of(first)) is not None:  # Else a save would take the checkpoint's layout.
        remember_origin(merged, origin)
    return merged


def _compatible_copies(first: ir.Model, later: ir.Model) -> tuple[ir.Model, ir.Model]:
    """Return copies in one opset, whose functions have different names."""
    if any(node.op_type == "DequantizeLinear" for model in (first, later) for node in all_nodes(model)):
        raise InputError(
            "onnxruntime fails to load a branch that dequantizes a weight from outside it; "
            "leave out --merge-decoders or --quantize"
        )
    first, later = first.clone(), later.clone()
    opset = max(opset_of(root) for model in (first, later) for root in root_graphs(model))
    for model in (first, later):
        convert(model, opset)
    _rename_clashing_functions(later, first)
    return first, later


def _joint_state(first: ir.Model, later: ir.Model) -> list[StatePiece]:
    """Return each piece of state with the input of the later steps and the output of the first."""
    inputs = {(piece.kind, piece.layer): piece for piece in recorded_state(later) or ()}
    outputs = {(piece.kind, piece.layer): piece.output for piece in recorded_state(first) or ()}
    return [piece._replace(output=outputs.get(key)) for key, piece in inputs.items()]


def _either(value: ir.Value, other: ir.Value | None) -> ir.Value:
    """Return an output for the merged model, which declares only the sizes that hold in both branches."""
    merged = ir.Value(name=value.name, type=value.type)
    if value.shape is not None:
        sizes = value.shape if other is None or other.shape is None else other.shape
        is_kept = [
            a == b and (other is not None or isinstance(a, int))
            for a, b in zip(value.shape, sizes, strict=True)
        ]
        merged.shape = ir.Shape([size if kept else None for size, kept in zip(sizes, is_kept, strict=True)])
    return merged


def _set_outputs(graph: ir.Graph, outputs: list[ir.Value]) -> None:
    """Give a branch these outputs, each from a node of its own. One that it lacks is an empty tensor."""
    own = {value.name: value for value in graph.outputs}
    results = []
    build = Builder(Names(value.name for value in nested_values(graph))).into(graph.append)
    for output in outputs:
        if (value := own.get(output.name)) is None:
            sizes = [d if isinstance(d, int) else min(axis, 1) for axis, d in enumerate(output.shape or ())]
            value = build.op(
                "Expand", build.constant(0, output.dtype), build.constant(sizes, ir.DataType.INT64)
            )
            value.type = output.type
            value.shape = ir.Shape(sizes)
        results.append(value if value.producer() else build.identity(value, "output"))
    graph.outputs.clear()
    graph.outputs.extend(results)


def _read_from_outside(
    graph: ir.Graph, inputs: dict[str | None, ir.Value], weights: dict[Hashable, ir.Value], names: Names
) -> None:
    """Make a branch use the merged model's inputs and weights in place of its own.

    Weights are paired by their bytes, since a folded one has another name in each model.
    """
    for value in graph.inputs:
        value.replace_all_uses_with(inputs[value.name])
    for value in graph.initializers.values():
        tensor = known(value.const_value)
        key = tensor.dtype, tensor.shape.dims, hashlib.sha256(tensor.tobytes()).digest()
        if key not in weights:
            weights[key] = successor_of(value)
            weights[key].name = names.fresh(str(value.name))
            weights[key].const_value = tensor
        value.replace_all_uses_with(weights[key])
    graph.inputs.clear()
    graph.initializers.clear()
    graph.metadata_props.clear()


def _rename_clashing_functions(model: ir.Model, other: ir.Model) -> None:
    names = Names(function.name for each in (model, other) for function in each.functions.values())
    renamed = {}
    for key in [key for key in model.functions if key in other.functions]:
        function = model.functions.pop(key)
        if is_pinned(function):
            raise InputError(
                f"both decoders have the pinned function {function.name}, whose name must stay; "
                "leave out --merge-decoders"
            )
        function.name = renamed[key] = names.fresh(function.name)
        model.functions[function.identifier()] = function
    for node in all_nodes(model):
        node.op_type = renamed.get(node.op_identifier(), node.op_type)
