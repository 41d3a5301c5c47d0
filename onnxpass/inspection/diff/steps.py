"""Expanding a model to a form in which names, order, storage and functions play no part.

Calls are replaced by their bodies, and subgraphs' results become operands of their node. An Identity is its
input, equal computations are one step, and what no output needs is left out.
"""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.constants import attribute_tensor, exact_cast, is_constant_node
from onnxpass.graph.fingerprints import attribute_key
from onnxpass.graph.purity import is_random
from onnxpass.graph.scopes import Frame, Scope, absolute_scope, scope_of, without_indices
from onnxpass.graph.walking import dependency_order, graphs_in, qualified_op, sorted_nodes
from onnxpass.inspection.diff.ports import port_labels
from onnxpass.inspection.diff.weights import Contents
from onnxpass.modules.tree import ModuleIndex
from onnxpass.tensors.recipes import Tensor
from onnxpass.tensors.tiles import SMALL_ELEMENTS

_ROOT = (Frame("", ""),)
_CONSTANT_OUTLINE = -1


class Constant(NamedTuple):
    """A tensor that a step consumes. Equal tensors have equal numbers.

    `dequantized` is set only while a quantized weight is compared, to what it stands for.
    """

    number: int
    tensor: Tensor
    name: str
    dequantized: Tensor | None = None


class StepOutput(NamedTuple):
    """One output of a step."""

    step: "Step"
    position: int


Operand = Constant | StepOutput | None


class Setting(NamedTuple):
    """An attribute, and a key that is equal for equal values."""

    key: Hashable
    attribute: ir.Attr


@dataclasses.dataclass(eq=False, slots=True)
class Step:
    """One op that the model runs, or one of its ports: an input, an output or a subgraph's input.

    Attributes:
        number: Equal, also between models, for steps that compute the same from the same inputs.
        outline: Equal for steps that would, but for their attributes and constants.
        path: The path of its module, if the file records that. `scope` may be inferred.
        is_size: Whether it is computed from shapes and constants alone.
        opsets: The domain and the opset version of each node that computes it.
    """

    op: str
    operands: tuple[Operand, ...]
    settings: Mapping[str, Setting]
    number: int
    outline: int
    name: str = ""
    scope: Scope = ()
    path: str | None = None
    is_port: bool = False
    is_size: bool = False
    opsets: tuple[tuple[str, int | None], ...] = ()

    @property
    def producers(self) -> list["Step"]:
        return [operand.step for operand in self.operands if isinstance(operand, StepOutput)]

    @property
    def constants(self) -> list[Constant]:
        return [operand for operand in self.operands if isinstance(operand, Constant)]

    @property
    def path_pattern(self) -> str | None:
        return None if self.path is None else _without_indices(self.path)


_without_indices = functools.lru_cache(maxsize=4096)(without_indices)


class Numbers:
    """The table from which the steps and constants of both models get their numbers."""

    def __init__(self) -> None:
        self.contents = Contents()
        self._numbers: dict[Hashable, int] = {}

    def of(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


@dataclasses.dataclass
class _Context:
    """One run of the main graph or of a function's body. `call` is the scope of that body's call."""

    opsets: Mapping[str, int]
    call: Scope | None = None
    attributes: Mapping[str, ir.Attr] = dataclasses.field(default_factory=dict)
    values: dict[ir.Value | None, Operand] = dataclasses.field(default_factory=dict)


class Expansion:
    """The steps of a model that has no rolled loop.

    Args:
        other: The model that it is compared with, whose inputs and outputs get the same labels.
        axis_classes: By an input's name, a key for each of its axes. Sizes with equal keys are one.

    Attributes:
        steps: In a topological order that follows from the wiring alone.
    """

    def __init__(
        self,
        model: ir.Model,
        other: ir.Model,
        numbers: Numbers,
        axis_classes: Mapping[str, Sequence[Hashable]],
    ) -> None:
        self._axis_classes = axis_classes
        self._functions = model.functions
        self._imports = model.opset_imports
        self._numbers = numbers
        self._index = ModuleIndex(model, find_blocks=True)
        self._by_number: dict[int, Step] = {}
        input_labels = port_labels(model.graph.inputs, other.graph.inputs)
        output_labels = port_labels(model.graph.outputs, other.graph.outputs)
        # A caller can replace such a weight, so it is no other weight, however equal their defaults.
        replaceable = {value.name for value in other.graph.inputs if value.is_initializer()}
        self._replaceable = {value: value.name for value in model.graph.inputs if value.name in replaceable}
        context = _Context(model.opset_imports)
        for value in model.graph.inputs:
            port = self._port(f"input {input_labels[value.name or '']}", (), value)
            context.values[value] = StepOutput(port, 0)
        results = self._run(model.graph, context, (), 0)
        outputs = [
            self._port(f"output {output_labels[value.name or '']}", (result,), value)
            for value, result in zip(model.graph.outputs, results, strict=True)
        ]
        self.steps = dependency_order(outputs, lambda step: step.producers, lambda _: InputError("a cycle"))
        _move_to_consumers(self.steps)

    def opsets(self) -> dict[str, set[int]]:
        """Return the versions of each domain whose ops the outputs need. Functions may import their own."""
        versions: dict[str, set[int]] = {}
        for step in self.steps:
            for domain, version in step.opsets:
                if version is not None:
                    versions.setdefault(domain, set()).add(version)
        return versions

    def _port(self, op: str, operands: tuple[Operand, ...], value: ir.Value) -> Step:
        step = self._step(op, operands, {})
        step.is_port = True
        step.name = value.name or ""
        return step

    def _step(
        self, op: str, operands: tuple[Operand, ...], settings: Mapping[str, Setting], salt: Hashable = None
    ) -> Step:
        """Return the step that computes this, which is new unless an earlier one computes the same."""
        keys = tuple(sorted((name, setting.key) for name, setting in settings.items()))
        number = self._numbers.of((op, keys, tuple(map(_number_of, operands)), salt))
        if number not in self._by_number:
            outline = self._numbers.of((op, tuple(map(_outline_of, operands))))
            is_size = op == "Shape" or _are_sizes(operands)
            self._by_number[number] = Step(op, operands, settings, number, outline, is_size=is_size)
        return self._by_number[number]

    def _constant(self, tensor: Tensor, value: ir.Value) -> Constant:
        key = self._numbers.contents.key(tensor), self._replaceable.get(value)
        return Constant(self._numbers.of(key), tensor, value.name or "")

    def _run(self, graph: ir.Graph, context: _Context, outer: Scope, depth: int) -> list[Operand]:
        """Expand the nodes, and return the graph's outputs. A node without a scope takes `outer`."""
        values = context.values
        for value in graph.initializers.values():
            if value.const_value is not None and (value.uses() or value.is_graph_output()):
                values[value] = self._constant(value.const_value, value)
        for node in sorted_nodes(graph):
            values.update(zip(node.outputs, self._expand(node, context, outer, depth), strict=False))
        return [values.get(value) for value in graph.outputs]

    def _expand(self, node: ir.Node, context: _Context, outer: Scope, depth: int) -> Sequence[Operand]:
        local = self._index.scope_of(node) or outer
        scope = local if context.call is None else absolute_scope(local, context.call)
        operands = [context.values.get(value) for value in node.inputs]
        attributes = _resolved(node, context.attributes)
        if (function := self._functions.get(node.op_identifier())) is not None:
            defaults = {name: a for name, a in function.attributes.items() if a.value is not None}
            inner = _Context(function.opset_imports, scope or _ROOT, defaults | attributes)
            inner.values.update(zip(function.inputs, operands, strict=False))
            return self._run(function.graph, inner, (), depth)
        if (same := self._equal_operand(node, operands, attributes)) is not None:
            return [same]
        while operands and operands[-1] is None:
            operands.pop()
        for name in sorted(attributes):
            for graph in graphs_in(attributes[name]):
                attributes.pop(name, None)
                operands += self._run_subgraph(graph, context, local, depth + 1)
        versions = context.opsets.get(node.domain), self._imports.get(node.domain)
        opset = _effective_opset(node.domain, node.op_type, *versions)
        step = self._op(node, tuple(operands), attributes, opset)
        if (node.domain, opset) not in step.opsets:
            step.opsets += ((node.domain, opset),)
        if not (step.name or step.scope):  # The first node that computes it gives it its place.
            step.name = node.name or ""
            step.scope = scope
            step.path = scope[-1].path if scope and scope_of(node) else None
        return [StepOutput(step, position) for position in range(len(node.outputs))]

    def _op(
        self, node: ir.Node, operands: tuple[Operand, ...], given: Mapping[str, ir.Attr], opset: int | None
    ) -> Step:
        settings = dict(_default_settings(node.domain, node.op_type, opset))
        settings |= {name: self._setting(attribute) for name, attribute in given.items()}
        if node.op_type == "Split":  # Its results depend on how many there are.
            settings.setdefault("num_outputs", self._setting(ir.AttrInt64("num_outputs", len(node.outputs))))
        op = qualified_op(node)
        if op == "Shape" and operands and (axes := self._axes_read(operands[0], given)):
            return self._step(op, (), {"axes": axes})
        if op in ("Add", "Mul") and _are_sizes(operands):  # Exporters write a size's terms in any order.
            operands = tuple(sorted(operands, key=_term_order))
        return self._step(op, operands, settings, object() if is_random(node) else None)

    def _axes_read(self, operand: Operand, given: Mapping[str, ir.Attr]) -> Setting | None:
        """Return the axes that a Shape reads, keyed by their classes, if those are an input's."""
        if not (isinstance(operand, StepOutput) and operand.step.op.startswith("input ")):
            return None
        start, end = (given[name].value if name in given else None for name in ("start", "end"))
        classes = self._axis_classes.get(operand.step.name, ())
        text = f"{operand.step.name}{list(range(len(classes))[start:end])}"
        key = tuple(classes[start:end])
        return Setting(key, ir.AttrString("axes", text)) if key else None

    def _run_subgraph(self, graph: ir.Graph, context: _Context, outer: Scope, depth: int) -> list[Operand]:
        for position, value in enumerate(graph.inputs):
            context.values[value] = StepOutput(self._port(f"argument {depth}.{position}", (), value), 0)
        return self._run(graph, context, outer, depth)

    def _setting(self, attribute: ir.Attr) -> Setting:
        if attribute.type == ir.AttributeType.TENSOR:
            return Setting(self._numbers.contents.key(attribute.value), attribute)
        if attribute.type == ir.AttributeType.TENSORS:
            return Setting(tuple(map(self._numbers.contents.key, attribute.value)), attribute)
        if attribute.type in (ir.AttributeType.FLOAT, ir.AttributeType.FLOATS):
            # In memory it may be a double, of which a file keeps the float32.
            attribute = ir.Attr(attribute.name, attribute.type, np.float32(attribute.value).tolist())
        return Setting(attribute_key(attribute), attribute)

    def _equal_operand(
        self, node: ir.Node, operands: Sequence[Operand], attributes: Mapping[str, ir.Attr]
    ) -> Operand:
        """Return what an Identity, a Constant or an exact Cast of a small constant stands for."""
        source = operands[0] if operands and not node.domain else None
        if node.op_type == "Identity":
            return source
        tensor = None
        if is_constant_node(node) and len(attributes) == 1:
            ((name, attribute),) = attributes.items()
            tensor = attribute_tensor(name, attribute.value)
        elif node.op_type == "Cast" and isinstance(source, Constant) and source.tensor.size <= SMALL_ELEMENTS:
            tensor = exact_cast(source.tensor, attributes["to"].value) if "to" in attributes else None
        return None if tensor is None else self._constant(tensor, node.outputs[0])


def _are_sizes(operands: Sequence[Operand]) -> bool:
    steps = [operand.step for operand in operands if isinstance(operand, StepOutput)]
    return bool(steps) and all(step.is_size for step in steps)


def _term_order(operand: Operand) -> tuple[int, ...]:
    """Sort constants last, and the others by their outlines, which a changed constant leaves as they are."""
    return (0, operand.step.outline, operand.step.number) if isinstance(operand, StepOutput) else (1,)


def _move_to_consumers(steps: Sequence[Step]) -> None:
    """Give a step that prepares a weight the module of its only consumer, if that lies inside its own."""
    consumers = collections.Counter(producer for step in steps for producer in step.producers)
    for step in steps:
        for producer in step.producers:
            is_private = consumers[producer] == 1 and producer.constants and not producer.producers
            if is_private and step.scope[: len(producer.scope)] == producer.scope:
                producer.scope = step.scope


def _resolved(node: ir.Node, given: Mapping[str, ir.Attr]) -> dict[str, ir.Attr]:
    """Return the node's attributes, with what the call gives for each reference."""
    found = {
        name: attribute if attribute.ref_attr_name is None else given.get(attribute.ref_attr_name)
        for name, attribute in node.attributes.items()
    }
    return {name: attribute for name, attribute in found.items() if attribute is not None}


@functools.cache
def _effective_opset(domain: str, op_type: str, own: int | None, of_model: int | None) -> int | None:
    """Return the model's opset if the op means there what it does in its function's own, and else that."""
    if own is None or of_model is None or not onnx.defs.has(op_type, min(own, of_model), domain):
        return own
    first, second = (onnx.defs.get_schema(op_type, each, domain).since_version for each in (own, of_model))
    return of_model if first == second else own


@functools.cache
def _default_settings(domain: str, op_type: str, opset: int | None) -> Mapping[str, Setting]:
    """Return the defaults of an op's attributes, so that writing one out is no change."""
    if opset is None or not onnx.defs.has(op_type, opset, domain):
        return {}
    declared = onnx.defs.get_schema(op_type, opset, domain).attributes
    protos = {name: each.default_value for name, each in declared.items() if each.default_value.type}
    defaults = {name: ir.serde.deserialize_attribute(proto) for name, proto in protos.items()}
    return {name: Setting(attribute_key(attribute), attribute) for name, attribute in defaults.items()}


def _number_of(operand: Operand) -> Hashable:
    if isinstance(operand, StepOutput):
        return operand.step.number, operand.position
    return None if operand is None else operand.number


def _outline_of(operand: Operand) -> Hashable:
    if isinstance(operand, StepOutput):
        return operand.step.outline, operand.position
    return None if operand is None else _CONSTANT_OUTLINE
