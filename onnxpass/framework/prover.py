"""Value numbering: the proof that a pass only moved nodes.

Every value gets a number from its op, its attributes and its operands' numbers, through calls and into
subgraphs, so equal numbers mean equal computations. The only equalities are an Identity with its input, a
Constant with an equal initializer, a Cast that changes no number of a small constant with its result, and a
reference attribute with what it resolves to. Each random or unknown op gets a number of its own; two models
agree if those can be paired one to one.

A loop that `roll` made is numbered as its iterations, and row k of a stack as the k-th thing stacked.

This file imports nothing else of onnxpass, so that a fault in what the passes use cannot hide itself here.
Large tensors are equal only if they are the same object. It reads none but a short stack of small rows.
"""

import collections
import dataclasses
import functools
import struct
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

_ABSENT = -1
_MOST_ELEMENTS_READ = 1024
_MOST_ROWS_READ = 4096
_ROLLED, _MOST_NODES_UNROLLED = "onnxpass.rolled.", 2_000_000
_PLAIN = {1: "<f4", 6: "<i4", 7: "<i8", 10: "<f2", 11: "<f8"}  # By ONNX's numbers for the types.
_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_CONSTANT_TYPES = {
    "value_int": "int64",
    "value_ints": "int64",
    "value_float": "float32",
    "value_floats": "float32",
}


class UnsortedGraph(Exception):
    """A node consumes a value before its producer has run."""


class _Term(NamedTuple):
    """What a number stands for. `occurrence` sets apart the runs of a random or unknown op."""

    label: Hashable
    operands: tuple[int, ...] = ()
    occurrence: int = 0


@dataclasses.dataclass
class Meaning:
    """What a model computes, in the numbers of one `Numbering`."""

    interface: list[Hashable]
    outputs: list[int] = dataclasses.field(default_factory=list)
    impure_ops: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    nodes: int = 0
    name_clash: str | None = None


@dataclasses.dataclass
class _CallFrame:
    """One run of the main graph or of a function's body."""

    opsets: Mapping[str, int]
    attributes: Mapping[str, int]
    numbers: dict[ir.Value, int]


class Numbering:
    """Numbers several models from one table, so that their numbers can be compared."""

    def __init__(self) -> None:
        self._terms: list[_Term] = []
        self._numbers: dict[_Term, int] = {}
        self._large: dict[int, ir.TensorProtocol] = {}  # Kept alive, so that no id is used twice.
        self._contents: dict[int, bytes] = {}  # Of the large stacks whose rows are small.
        self._shorthands: dict[tuple[str, int], int | None] = {}
        self._settings: dict[int, int] = {}  # By an attribute's id, in one model: each call runs its body.
        self._functions: Mapping[ir.OperatorIdentifier, ir.Function] = {}
        self._meaning = Meaning([])
        self._false = self._tensor(ir.Tensor(np.array(False)))
        self._true = self._tensor(ir.Tensor(np.array(True)))
        self._zero = self._number(("item", 0))
        # The axes [0], as an input and as an attribute.
        self._first_axis = (
            [self._tensor(ir.Tensor(np.zeros(1, np.int64)))],
            [self._number(("list", ir.AttributeType.INTS), (self._zero,))],
        )

    def meaning(self, model: ir.Model) -> Meaning:
        """Number every value of a sorted model, and return what it computes."""
        graph = model.graph
        interface: list[Hashable] = [
            (v.name, str(v.type), str(v.shape)) for v in (*graph.inputs, *graph.outputs)
        ]
        self._functions = model.functions
        self._meaning = Meaning(interface)
        self._settings = {}
        frame = _CallFrame(graph.opset_imports, {}, {})
        for value in graph.inputs:
            default = () if value.const_value is None else (self._tensor(value.const_value),)
            frame.numbers[value] = self._number(("input", value.name), default)
        self._meaning.outputs = self._run(graph, frame, 0)
        roots = (graph, *(function.graph for function in model.functions.values()))
        self._meaning.name_clash = next((name for root in roots for name in _clashes(root, set())), None)
        return self._meaning

    def difference(self, before: Meaning, after: Meaning) -> str | None:
        """Return why the two models cannot be shown equal, or None if they are."""
        if before.interface != after.interface:
            return "the model's inputs or outputs changed"
        if after.name_clash is not None and before.name_clash is None:
            return f"two values are named {after.name_clash!r}"
        if changed := (before.impure_ops - after.impure_ops) + (after.impure_ops - before.impure_ops):
            return f"the number of {min(changed)} nodes, which are random or unknown, changed"
        return self._first_unpaired_output(before, after)

    def _first_unpaired_output(self, before: Meaning, after: Meaning) -> str | None:
        """Pair the terms of the two models one to one, and name an output for which that fails."""
        partners: dict[int, int] = {}
        taken: set[int] = set()
        for position, pair in enumerate(zip(before.outputs, after.outputs, strict=True)):
            pending = [pair]
            while pending:
                old, new = pending.pop()
                if old == new or partners.get(old) == new:
                    continue
                if old in partners or new in taken or not self._alike(old, new):
                    return f"output {position} is computed differently"
                partners[old] = new
                taken.add(new)
                pending.extend(zip(self._terms[old].operands, self._terms[new].operands, strict=True))
        return None

    def _alike(self, old: int, new: int) -> bool:
        if _ABSENT in (old, new):
            return False
        first, second = self._terms[old], self._terms[new]
        return first.label == second.label and len(first.operands) == len(second.operands)

    def _number(self, label: Hashable, operands: tuple[int, ...] = (), *, unique: bool = False) -> int:
        """Return the number of a term. With `unique`, it is a new one even if the term was seen before."""
        term = _Term(label, operands, len(self._terms) if unique else 0)
        number = self._numbers.setdefault(term, len(self._terms))
        if number == len(self._terms):
            self._terms.append(term)
        return number

    def _run(self, graph: ir.Graph, frame: _CallFrame, depth: int) -> list[int]:
        """Number the graph's values, and return the numbers of its outputs. `depth` counts subgraphs."""
        numbers = frame.numbers
        for value in graph.initializers.values():
            if value.const_value is not None and not value.is_graph_input():
                numbers[value] = self._tensor(value.const_value)
        for node in graph:
            operands = [numbers[v] if v in numbers else self._undefined(v) for v in node.inputs]
            numbers.update(zip(node.outputs, self._apply(node, operands, frame, depth), strict=False))
        return [numbers[v] if v in numbers else self._undefined(v) for v in graph.outputs]

    def _undefined(self, value: ir.Value | None) -> int:
        if value is None:
            return _ABSENT
        if value.producer() is not None:
            raise UnsortedGraph(f"{value.name!r} is read before it is computed")
        return self._number(("undefined", value.name))

    def _apply(self, node: ir.Node, operands: list[int], frame: _CallFrame, depth: int) -> Sequence[int]:
        """Return the numbers of the node's outputs."""
        is_loop = node.op_type in ("Loop", "Scan") and not node.domain
        if is_loop and (results := self._iterate(node, operands, frame, depth)):
            return results
        attributes = self._attributes(node.attributes.data, frame, depth) if node.attributes.data else {}
        if (function := self._functions.get(node.op_identifier())) is not None:
            defaults = {name: a for name, a in function.attributes.items() if a.value is not None}
            attributes = self._attributes(defaults, frame, depth) | attributes
            operands += [_ABSENT] * (len(function.inputs) - len(operands))
            arguments = dict(zip(function.inputs, operands, strict=False))
            return self._run(function.graph, _CallFrame(function.opset_imports, attributes, arguments), depth)
        self._meaning.nodes += 1
        if node.domain == "" and (known := self._equal_value(node.op_type, operands, attributes)) is not None:
            return (known,)
        return self._op(node, operands, attributes, frame.opsets.get(node.domain), depth)

    def _equal_value(self, op_type: str, operands: list[int], attributes: Mapping[str, int]) -> int | None:
        """Return the number of the operand or the constant that a standard op's result equals, if any."""
        if op_type == "Identity" and len(operands) == 1:
            return operands[0]
        if op_type == "Constant":
            return self._constant(attributes)
        return (
            self._cast(operands, attributes)
            if op_type == "Cast"
            else self._stacking(op_type, operands, attributes)
        )

    def _op(
        self, node: ir.Node, operands: list[int], attributes: Mapping[str, int], opset: int | None, depth: int
    ) -> Sequence[int]:
        """Number the outputs of an op about which nothing is assumed but its purity."""
        identifier = domain, op_type, _ = node.op_identifier()
        while operands and operands[-1] == _ABSENT:
            operands.pop()
        version = _schema_version(domain, op_type, opset)
        may_be_training = op_type == "Dropout" and operands[2:] not in ([], [self._false])
        impure = version is None or _is_random(op_type) or may_be_training
        names = sorted(attributes)
        present = tuple(bool(value.name) for value in node.outputs)
        label: Hashable = identifier, version, tuple(names), present
        if impure:
            self._meaning.impure_ops[op_type] += 1
            label = label, depth, opset if version is None else None
        first = self._number(label, (*operands, *(attributes[name] for name in names)), unique=impure)
        return first, *(self._number(("output", index), (first,)) for index in range(1, len(present)))

    def _iterate(self, node: ir.Node, operands: list[int], frame: _CallFrame, depth: int) -> list[int] | None:
        """Number a rolled loop by running its body. It is None unless the number of iterations is sure."""
        body = node.attributes["body"].value if "body" in node.attributes else None
        settings = node.attributes.keys() - {"body", "num_scan_inputs"}
        if not isinstance(body, ir.Graph) or not (body.name or "").startswith(_ROLLED) or settings:
            return None
        is_loop, rows = node.op_type == "Loop", []
        if is_loop:
            count = self._integer(operands[0]) if operands[1:2] == [self._true] else None
            state, stacks = operands[1:], []
        else:
            carried = len(operands) - node.attributes.get_int("num_scan_inputs", 0)
            state, stacks = operands[:carried], operands[carried:]
            count = next(filter(None, map(self._length, stacks)), None)
        if not count or count * len(body) > _MOST_NODES_UNROLLED:
            return None
        for index in range(count):
            counter = [self._tensor(ir.Tensor(np.array(index, np.int64)))] if is_loop else []
            arguments = [*counter, *state, *(self._row(stack, index) for stack in stacks)]
            frame.numbers.update(zip(body.inputs, arguments, strict=True))
            outputs = self._run(body, frame, depth)
            if is_loop and outputs[0] != self._true:
                return None
            state = outputs[: len(state)]
            rows.append(outputs[len(state) :])
        return [*state[is_loop:], *(self._number("stack", column) for column in zip(*rows, strict=True))]

    def _stacking(self, op_type: str, operands: list[int], attributes: Mapping[str, int]) -> int | None:
        """Number the ops that stack values along a new first axis, and that take a row out again."""
        if op_type == "Unsqueeze" and (operands[1:] or list(attributes.values())) in self._first_axis:
            return self._number("as a row", (operands[0],))
        if op_type not in ("Concat", "Gather") or attributes.get("axis", self._zero) != self._zero:
            return None
        if op_type == "Gather":
            index = self._integer(operands[1])
            return None if index is None or index < 0 else self._row(operands[0], index)
        terms = [self._terms[number] for number in operands]
        is_stack = all(term.label == "as a row" for term in terms)
        return self._number("stack", tuple(term.operands[0] for term in terms)) if is_stack else None

    def _row(self, stack: int, index: int) -> int:
        term, length = self._terms[stack], self._length(stack) or 0
        match term.label:
            case "stack" if index < length:
                return term.operands[index]
            case ("tensor", ir.DataType() as dtype, tuple(dims), bytes(content)) if (
                index < length and dtype.bitwidth >= 8
            ):
                return self._small_row(dtype, dims, content, index)
            case ("large", int(key)) if index < length and hasattr(self._large[key], "parts"):
                return self._tensor(self._large[key].parts[index])  # type: ignore[attr-defined]
            case ("large", int(key)) if index < length and _has_small_rows(self._large[key]):
                # Small tensors are equal by their content, whichever stack they were taken from.
                tensor = self._large[key]
                if key not in self._contents:
                    self._contents[key] = _content(tensor)
                return self._small_row(tensor.dtype, tensor.shape.numpy(), self._contents[key], index)
        return self._number(("row", index), (stack,))

    def _small_row(self, dtype: ir.DataType, dims: Sequence[int], content: bytes, index: int) -> int:
        size = len(content) // dims[0]
        return self._number(("tensor", dtype, tuple(dims[1:]), content[index * size : (index + 1) * size]))

    def _length(self, stack: int) -> int | None:
        match self._terms[stack].label:
            case "stack":
                return len(self._terms[stack].operands)
            case ("tensor", _, (int(length), *_), _):
                return length
            case ("large", int(key)):
                return self._large[key].shape.numpy()[0]
        return None

    def _integer(self, number: int) -> int | None:
        match None if number == _ABSENT else self._terms[number].label:
            case ("tensor", ir.DataType.INT64, (), bytes(content)):
                return int.from_bytes(content, "little", signed=True)
        return None

    def _attributes(self, given: Mapping[str, ir.Attr], frame: _CallFrame, depth: int) -> dict[str, int]:
        """Number the attributes, resolving references. One that the call does not set is left out."""
        numbers = {}
        for name, attribute in given.items():
            if id(attribute) in self._settings:
                numbers[name] = self._settings[id(attribute)]
            elif attribute.ref_attr_name is None:
                value = attribute.value
                is_list = isinstance(value, list | tuple)
                items = tuple(self._item(item, frame, depth) for item in (value if is_list else (value,)))
                numbers[name] = self._number(("list", attribute.type), items) if is_list else items[0]
                if attribute.type not in _GRAPH_TYPES:  # A subgraph's number depends on what it captures.
                    self._settings[id(attribute)] = numbers[name]
            elif attribute.ref_attr_name in frame.attributes:
                numbers[name] = frame.attributes[attribute.ref_attr_name]
        return numbers

    def _item(self, item: object, frame: _CallFrame, depth: int) -> int:
        if isinstance(item, int | str | bytes):
            return self._number(("item", item))
        if isinstance(item, float):  # By its bits, since 0.0 == -0.0 and NaN != NaN.
            return self._number(("float", struct.pack("d", item)))
        if isinstance(item, ir.Graph):
            for position, value in enumerate(item.inputs):
                frame.numbers[value] = self._number(("argument", depth, position))
            return self._number(("graph", len(item.inputs)), tuple(self._run(item, frame, depth + 1)))
        if hasattr(item, "tobytes") and hasattr(item, "name"):
            return self._tensor(item)  # type: ignore[arg-type]
        return self._number(("other", repr(item)))

    def _constant(self, attributes: Mapping[str, int]) -> int | None:
        """Return the number of a Constant's tensor, or None if it is not a plain one."""
        if len(attributes) != 1:
            return None
        ((name, number),) = attributes.items()
        if name not in _CONSTANT_TYPES:
            return number if name == "value" else None
        if (name, number) not in self._shorthands:
            self._shorthands[name, number] = self._shorthand(name, number)
        return self._shorthands[name, number]

    def _shorthand(self, name: str, number: int) -> int | None:
        """Return the number of the tensor that an attribute such as `value_ints` stands for."""
        is_list = name.endswith("s")
        labels = [self._terms[n].label for n in (self._terms[number].operands if is_list else (number,))]
        items = [struct.unpack("d", item)[0] if kind == "float" else item for kind, item in labels]  # type: ignore[misc,has-type]
        array = np.array(items if is_list else items[0], _CONSTANT_TYPES[name])
        return self._tensor(ir.Tensor(array)) if array.size <= _MOST_ELEMENTS_READ else None

    def _cast(self, operands: Sequence[int], attributes: Mapping[str, int]) -> int | None:
        """Return the number of a Cast's result, if its operand is a small constant that it keeps exactly."""
        if len(operands) != 1 or operands[0] == _ABSENT or "to" not in attributes:
            return None
        match self._terms[operands[0]].label, self._terms[attributes["to"]].label:
            case ("tensor", int(dtype), tuple(dims), bytes(content)), ("item", int(to)):
                if dtype not in _PLAIN or to not in _PLAIN:
                    return None
                array = np.frombuffer(content, _PLAIN[dtype]).reshape(dims)
                with np.errstate(all="ignore"):
                    cast = array.astype(_PLAIN[to])
                return self._tensor(ir.Tensor(cast)) if cast.tolist() == array.tolist() else None
        return None

    def _tensor(self, tensor: ir.TensorProtocol) -> int:
        if hasattr(tensor, "row_of"):
            return self._row(self._tensor(tensor.row_of[0]), tensor.row_of[1])
        if tensor.size > _MOST_ELEMENTS_READ:
            self._large[id(tensor)] = tensor
            return self._number(("large", id(tensor)))
        content = tuple(tensor.numpy().flat) if tensor.dtype == ir.DataType.STRING else _content(tensor)
        return self._number(("tensor", tensor.dtype, tensor.shape.dims, content))


def _content(tensor: ir.TensorProtocol) -> bytes:
    content = tensor.tobytes()
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()
    return content


def _has_small_rows(tensor: ir.TensorProtocol) -> bool:
    length = tensor.shape.numpy()[0]
    has_whole_bytes = tensor.dtype != ir.DataType.STRING and tensor.dtype.bitwidth >= 8
    return has_whole_bytes and length <= _MOST_ROWS_READ and tensor.size <= length * _MOST_ELEMENTS_READ


def _is_random(op_type: str) -> bool:
    return op_type.startswith("Random") or op_type in ("Bernoulli", "Multinomial")


@functools.cache
def _schema_version(domain: str, op_type: str, opset: int | None) -> int | None:
    """Return the version of the op that the opset selects, or None if ONNX knows none."""
    if opset is None or not onnx.defs.has(op_type, opset, domain):
        return None
    return int(onnx.defs.get_schema(op_type, opset, domain).since_version)


def _clashes(graph: ir.Graph, visible: set[str]) -> Iterator[str]:
    """Yield the names defined twice. A file links values by name, so it would not mean what was numbered."""
    defined = []

    def define(values: Sequence[ir.Value]) -> Iterator[str]:
        for value in values:
            if value.name in visible:
                yield value.name
            elif value.name:
                visible.add(value.name)
                defined.append(value.name)

    yield from define(list(dict.fromkeys((*graph.inputs, *graph.initializers.values()))))
    for node in graph:
        for attribute in node.attributes.data.values():
            if isinstance(attribute.value, ir.Graph):
                yield from _clashes(attribute.value, visible)
        yield from define(node.outputs)
    visible.difference_update(defined)
