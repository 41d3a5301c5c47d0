"""Shape inference over a whole model: a `Fact` for every value, through calls and subgraphs."""

from collections import Counter
from collections.abc import Sequence

import onnx_ir as ir

from onnxpass.errors import PassError, one_line
from onnxpass.graph.axes import axis_names, names_tie_axes
from onnxpass.graph.call_inference import CallAttributes, PerCallFacts, hides_shapes
from onnxpass.graph.constants import constant_value
from onnxpass.graph.walking import callees_first, describe, nested_values, subgraphs
from onnxpass.ops.declarations import declaration_of
from onnxpass.ops.shapes import arithmetic, indexing, movement, products, windows
from onnxpass.ops.shapes.dims import Dim, Dims, Symbols, as_ints, at_least, symbols_in
from onnxpass.ops.shapes.facts import INDEX_TYPES, UNKNOWN, Fact, Operation, UnknownError, is_short
from onnxpass.ops.shapes.onnx_inference import infer_by_schema
from onnxpass.ops.well_formed import conforms, is_understood

RULES = arithmetic.RULES | indexing.RULES | products.RULES | movement.RULES | windows.RULES


def opset_of(root: ir.Graph) -> int:
    """Return the standard opset that a main graph or a function's body imports, or 0."""
    return root.opset_imports.get("") or root.opset_imports.get("ai.onnx", 0)


def infer_operation(op: Operation) -> list[Fact]:
    """Return a fact for each output of one op. They are unknown if the op does not match its schema."""
    is_known = conforms(op.op_type, op.opset, op.attributes, op.operands, op.output_count)
    facts = _infer(op) if is_known else []
    return [*facts, *[UNKNOWN] * op.output_count][: op.output_count]


def _infer(op: Operation) -> list[Fact]:
    if rule := RULES.get(op.op_type):
        try:
            found = rule(op)
        except UnknownError:
            pass
        else:
            return found if isinstance(found, list) else [found]
    return infer_by_schema(op)


def infer_model(model: ir.Model, inference: "Inference | None" = None) -> "Inference":
    """Infer the facts of every value of a sorted model. Those of a body hold in all of its calls."""
    inference = inference or Inference(model)
    inference.walk(model.graph, opset_of(model.graph))
    for function in reversed(callees_first(model)):
        inference.enter(function)
        inference.walk(function.graph, opset_of(function.graph))
    return inference


class Inference:
    """Holds the facts of the values visited so far. Nodes must be visited in topological order.

    With `as_intended`, it assumes that input axes of one name are equal, and that nothing empty is reshaped.
    """

    def __init__(self, model: ir.Model, *, as_intended: bool = False) -> None:
        self.symbols = Symbols(as_intended=as_intended)
        # The nodes that are written for another opset than their graph's, while a pass is at work.
        self.written_for: dict[ir.Node, int] = {}
        self._assumed: set[ir.Value] = set()
        self._imports = model.opset_imports
        self._functions = model.functions
        self._facts: dict[ir.Value, Fact] = {}
        self._arguments: dict[ir.Function, dict[tuple[Fact, ...], list[Fact] | None]] = {}
        # In a function's body, the facts of the attributes that its Constants refer to.
        self._attributes: dict[str, Fact] | None = None
        self._call_attributes = CallAttributes()
        # While a body is walked for all its calls at once, what each of them gives on its own.
        self._per_call: PerCallFacts | None = None
        self._understood: dict[ir.Node, bool] = {}
        self._enter_main(model.graph, is_tied=as_intended or names_tie_axes(model))

    def fact(self, value: ir.Value) -> Fact:
        """Return what is known of the value. Before its producer's visit, that is only its declared dtype."""
        if (fact := self._facts.get(value)) is None:
            tensor = constant_value(value)
            fact = Fact(_declared_type(value)) if tensor is None else Fact.of_tensor(tensor)
            self._facts[value] = fact
        return fact

    def assume(self, value: ir.Value, fact: Fact) -> None:
        """Fix the value's fact, so that no visit changes it."""
        self._facts[value] = fact
        self._assumed.add(value)

    def opset_of(self, node: ir.Node, opset: int) -> int:
        """Return the opset that the node is written for: `opset`, unless a pass has noted another."""
        return self.written_for.get(node, opset)

    def forget(self, value: ir.Value) -> None:
        self._facts.pop(value, None)

    def understands(self, node: ir.Node, opset: int) -> bool:
        """Whether the node is a well-formed standard op of a reviewed version.

        The answer is kept from its last visit, since each consumer of a wide node may ask.
        """
        if node not in self._understood:
            is_call = node.op_identifier() in self._functions
            self._understood[node] = not is_call and is_understood(node, self.opset_of(node, opset))
        return self._understood[node]

    def operation(self, node: ir.Node, opset: int) -> Operation:
        """Return the node with its operands' facts, as shape rules and kernels take it."""
        operands = [None if value is None else self.fact(value) for value in node.inputs]
        opset = self.opset_of(node, opset)
        return Operation(node.op_type, opset, node.attributes.data, operands, len(node.outputs), self.symbols)

    def enter(self, function: ir.Function) -> None:
        """Give a body's inputs the facts that hold in every call visited so far."""
        shared: dict[Dims, Dim] = {}
        calls = self._arguments.get(function) or [[Fact(_declared_type(value)) for value in function.inputs]]
        columns = list(zip(*calls, strict=True))
        joined = [self.join(facts, shared) for facts in columns]
        self._per_call = None
        if hides_shapes(columns, joined):
            self._per_call = PerCallFacts(
                [self._walk_call(function, call) for call in list(calls)], self.join
            )
        self._bind(function, joined)

    def _walk_call(self, function: ir.Function, arguments: Sequence[Fact]) -> dict[ir.Value, Fact]:
        self._bind(function, arguments)
        self.walk(function.graph, opset_of(function.graph))
        return {value: self.fact(value) for value in nested_values(function.graph)}

    def _bind(self, function: ir.Function, arguments: Sequence[Fact]) -> None:
        """Set the facts of a body's inputs, and then of its attributes, from one sequence."""
        self._facts.update(zip(function.inputs, arguments, strict=False))
        self._attributes = dict(zip(function.attributes, arguments[len(function.inputs) :], strict=False))

    def visit(self, node: ir.Node, opset: int) -> None:
        """Find the facts of the node's outputs. Its subgraphs must have been visited."""
        older = self.symbols.count
        found = self._outputs(node, opset)
        per_call = self._per_call if self._per_call and self._depends_on_call(node) else None
        if per_call:
            for value in filter(None, node.inputs):
                per_call.tie(value, self.fact(value))
        for index, value in enumerate(node.outputs):
            if value in self._assumed:
                continue
            fact = found[index] if index < len(found) else UNKNOWN
            if per_call:
                fact = per_call.filled_in(value, fact, older)
            self._facts[value] = self._complete(fact, value)

    def _outputs(self, node: ir.Node, opset: int) -> list[Fact]:
        function = self._functions.get(node.op_identifier())
        is_known = function is None and is_understood(node, self.opset_of(node, opset))
        self._understood[node] = is_known
        if function is not None:
            through_body = self._call(function, node)
            return self._as_declared(node) or through_body
        if not is_known:
            return self._as_declared(node) or [self._declared_rank(value) for value in node.outputs]
        if node.op_type == "Constant":
            return self._constant(node)
        if node.op_type == "SequenceAt":
            return self._part_of_split(node, opset)
        if node.op_type in ("If", "Loop", "Scan") or subgraphs(node):
            return self._control_flow(node)
        op = self.operation(node, opset)
        if self._attributes and op.attributes:
            op = op._replace(attributes=self._call_attributes.resolved(op.attributes, self._attributes))
        return _infer(op)

    def _control_flow(self, node: ir.Node) -> list[Fact]:
        if node.op_type == "If":
            branches = ([self.fact(value) for value in graph.outputs] for graph in subgraphs(node))
            return [self.join(facts, {}) for facts in zip(*branches, strict=False)]
        if node.op_type in ("Loop", "Scan"):
            first = 1 if node.op_type == "Loop" else 0  # A Loop's body gives its condition first.
            return [Fact(self.fact(value).dtype) for value in subgraphs(node)[0].outputs[first:]]
        return []

    def _constant(self, node: ir.Node) -> list[Fact]:
        if (tensor := constant_value(node.outputs[0])) is not None:
            return [Fact.of_tensor(tensor)]
        facts = map(self._attribute, node.attributes.values())
        return [fact if fact.tensor is None else Fact.of_tensor(fact.tensor) for fact in facts]

    def _depends_on_call(self, node: ir.Node) -> bool:
        """Whether the node has a reference attribute, or an operand whose rank or integers are unknown."""
        facts = (self.fact(value) for value in node.inputs if value is not None)
        return any(attribute.is_ref() for attribute in node.attributes.data.values()) or any(
            fact.shape is None or any(s.signed for item in fact.items or () for s in symbols_in(item))
            for fact in facts
        )

    def _part_of_split(self, node: ir.Node, opset: int) -> list[Fact]:
        """Infer a SequenceAt of a SplitToSequence, which is how a chunked tensor is exported."""
        split = node.inputs[0].producer() if node.inputs[0] else None
        if split is None or split.op_type != "SplitToSequence" or not self.understands(split, opset):
            return []
        try:
            return [movement.part_of_split(self.operation(split, opset), self.operation(node, opset))]
        except UnknownError:
            return []

    def _as_declared(self, node: ir.Node) -> list[Fact]:
        """Infer a custom op by the shape rule that `declare_op` was given, if there is one."""
        if (declared := declaration_of(node, self._imports)) is None or declared.shape is None:
            return []
        operands = [None if value is None else self.fact(value) for value in node.inputs]
        if any(fact and None in (fact.dtype, fact.shape) for fact in operands):
            return []
        found = declared.shape(operands, {name: a.value for name, a in node.attributes.items()})
        return [
            Fact(fact.dtype, fact.shape) for fact in (found if isinstance(found, list) else [found]) if fact
        ]

    def walk(self, graph: ir.Graph, opset: int) -> None:
        """Visit all nodes of the graph and of its subgraphs."""
        for node in graph:
            for inner in subgraphs(node):
                self.walk(inner, opset)
            try:
                self.visit(node, opset)
            except PassError:
                raise
            except Exception as error:  # A bug in a rule, perhaps a user's. The message says where.
                raise PassError(f"shape inference failed at {describe(node)}: {one_line(error)}") from error

    def _enter_main(self, graph: ir.Graph, *, is_tied: bool) -> None:
        """Give the model's inputs their facts. With `is_tied`, axes of one name get one symbol."""
        counts = Counter(axis_names(graph.inputs))
        named: dict[str, Dim] = {}

        def size(dim: int | ir.SymbolicDim) -> Dim:
            if isinstance(dim, int):  # Some converters write -1 for a size that is not fixed.
                return dim if dim >= 0 else self.symbols.fresh()
            name = dim.value
            if name and (is_tied or counts[name] == 1):
                return named.setdefault(name, self.symbols.fresh(name))
            return self.symbols.fresh()

        for value in graph.inputs:
            fact = self._declared_rank(value)
            if fact.shape is not None:
                fact = fact._replace(shape=tuple(map(size, value.shape or ())))
            self._facts[value] = self._complete(fact, value)

    def _declared_rank(self, value: ir.Value) -> Fact:
        """Return the declared dtype and rank. Declared sizes go stale when someone edits the inputs."""
        dtype = _declared_type(value)
        if dtype is None or value.shape is None:
            return Fact(dtype)
        return Fact(dtype, tuple(self.symbols.fresh() for _ in value.shape))

    def _attribute(self, attribute: ir.Attr) -> Fact:
        if attribute.ref_attr_name is None:
            return self._call_attributes.fact(attribute)
        return (self._attributes or {}).get(attribute.ref_attr_name, UNKNOWN)

    def _complete(self, fact: Fact, value: ir.Value) -> Fact:
        """Fill in an unknown dtype, and give a short integer vector without items a symbol for each."""
        if fact.dtype is None:  # What a body declares may be true of only one of its calls.
            return Fact(_declared_type(value) if self._attributes is None else None, fact.shape)
        if fact.tensor is not None or (fact.items is None and fact.dtype not in INDEX_TYPES):
            return fact
        if not is_short(fact.shape):
            return Fact(fact.dtype, fact.shape)
        if fact.items is not None and (fact.dtype != ir.DataType.INT32 or all(map(_fits_int32, fact.items))):
            return fact
        (length,) = as_ints(fact.shape) or (1,)
        return fact._replace(items=tuple(self.symbols.fresh(signed=True) for _ in range(length)))

    def _call(self, function: ir.Function, node: ir.Node) -> list[Fact]:
        passed = [*node.inputs, *[None] * len(function.inputs)][: len(function.inputs)]
        arguments = (
            *(UNKNOWN if value is None else self.fact(value)._replace(tensor=None) for value in passed),
            *(self._attribute(node.attributes.get(name, a)) for name, a in function.attributes.items()),
        )
        return self._results(function, arguments)

    def _results(self, function: ir.Function, arguments: tuple[Fact, ...]) -> list[Fact]:
        """Return the facts of a function's outputs for these arguments, walking its body if they are new."""
        seen = self._arguments.setdefault(function, {})
        if (results := seen.get(arguments)) is not None:
            return results
        older = self.symbols.count
        callers = self._attributes, self._per_call
        self._per_call = None
        self._bind(function, arguments)
        self.walk(function.graph, opset_of(function.graph))
        self._attributes, self._per_call = callers
        results = [self.fact(value)._replace(tensor=None) for value in function.outputs]
        # A symbol that is new may depend on the data, which differs in the next call.
        dims = (dim for fact in results for dim in (*(fact.shape or ()), *(fact.items or ())))
        is_general = all(symbol.serial <= older for dim in dims for symbol in symbols_in(dim))
        seen[arguments] = results if is_general else None
        return results

    def join(self, facts: Sequence[Fact], shared: dict[Dims, Dim]) -> Fact:
        """Return what is common to all the facts.

        Sizes that differ get a new symbol. `shared` remembers it, so that sizes which vary together get the
        same.
        """

        def common(rows: list[Dims | None]) -> Dims | None:
            if any(row is None for row in rows) or len({len(row or ()) for row in rows}) > 1:
                return None
            return tuple(map(one, zip(*(row or () for row in rows), strict=True)))

        def one(cases: Dims) -> Dim:
            if cases not in shared:
                is_signed = not all(at_least(case, 0) for case in cases)
                shared[cases] = cases[0] if len(set(cases)) == 1 else self.symbols.fresh(signed=is_signed)
            return shared[cases]

        dtype = facts[0].dtype if len({fact.dtype for fact in facts}) == 1 else None
        shape = common([fact.shape for fact in facts])
        is_listed = dtype is not None and shape is not None
        return Fact(dtype, shape, common([fact.items for fact in facts]) if is_listed else None)


def _declared_type(value: ir.Value) -> ir.DataType | None:
    return (value.type.dtype or None) if isinstance(value.type, ir.TensorType) else None


def _fits_int32(dim: Dim) -> bool:
    return not isinstance(dim, int) or -(2**31) <= dim < 2**31
