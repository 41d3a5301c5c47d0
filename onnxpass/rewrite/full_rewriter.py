"""The rewriter of the built-in passes: an `Editor` that also reaches through the calls of a function.

A body is rewritten once for all its calls, so what is constant there is a list, with an entry for each call:

    Block(x, w0)   Block(h, w1)   with  Block(x, w) { MatMul(x, w) }         constants(w) == [w0, w1]

and `constant_per_call([a, b])` gives the body a new input, for which the first call passes `a`.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from onnxpass.errors import PassError
from onnxpass.graph.builder import as_attributes, as_tensor
from onnxpass.graph.calls import calls_by_function, references_of, setting
from onnxpass.graph.constants import attribute_tensor, constant_value, tensor_key
from onnxpass.graph.editing import generalize
from onnxpass.graph.fingerprints import attribute_key
from onnxpass.graph.inference import infer_operation
from onnxpass.graph.ir_private import append_inputs
from onnxpass.graph.names import Names
from onnxpass.graph.values import is_scalar_or_sizes
from onnxpass.graph.walking import describe, is_pinned, subgraphs
from onnxpass.modules.tree import Module
from onnxpass.ops.evaluation.evaluate import evaluate
from onnxpass.ops.evaluation.kernels.kernel import SkippedError
from onnxpass.ops.evaluation.limits import check_operation
from onnxpass.ops.shapes.dims import as_ints
from onnxpass.ops.shapes.facts import Fact, UnknownError, known, require
from onnxpass.rewrite.editor import Editor
from onnxpass.rewrite.elementwise_check import is_elementwise
from onnxpass.rewrite.replacing import new_uses, replace_together
from onnxpass.tensors import recipes
from onnxpass.tensors.recipes import Tensor
from onnxpass.tensors.tiles import SMALL_ELEMENTS

T = TypeVar("T")
R = TypeVar("R")
_LONGEST_CONSTANT_CHAIN = 32


class FullRewriter(Editor):
    """Reads and edits a model for the built-in rules. A user's rule gets the narrower `Rewriter`.

    The methods that both have are documented there.
    """

    def __init__(self, model: ir.Model, *, as_intended: bool = False) -> None:
        super().__init__(model, as_intended=as_intended)
        self._constants: dict[ir.Value, list[Tensor] | None] = {}
        # The results of `derive`, with their sources to keep those alive. A shared weight thus stays shared.
        self._derived: dict[Hashable, tuple[Sequence[Tensor], object]] = {}
        self._passed: dict[Hashable, tuple[ir.Value, object]] = {}
        self._counts: dict[ir.Graph, int] = {}

    def replace(self, old: ir.Node | Module, values: ir.Value | ir.Node | Sequence[ir.Value]) -> bool:
        new = [values] if isinstance(values, ir.Value) else values
        new = new.outputs if isinstance(new, ir.Node) else new
        if isinstance(old, ir.Node):
            if new_uses(self, old.outputs, new):
                raise PassError(
                    f"what replaces {describe(old)} reads that node's own result; compute it from the "
                    "node's inputs, or add nodes behind a module with @rule(modules=...)"
                )
            return self.replace_node(old, new)
        if len(outputs := old.outputs) != len(new):
            raise PassError(f"{old.path} has {len(outputs)} outputs, and the rule gave {len(new)} values")
        return replace_together(self, outputs, new)

    def constants(self, value: ir.Value) -> list[Tensor]:
        return self._constants_of(value, _LONGEST_CONSTANT_CHAIN)

    def numbers(self, value: ir.Value) -> np.ndarray:
        require(all(size == 1 for size in self.fact(value).shape or ()))
        tensors = self.constants(value)
        require(all(tensor.size == 1 and tensor.dtype != ir.DataType.STRING for tensor in tensors))
        return np.array([tensor.numpy().item() for tensor in tensors], np.float64)

    def settings(self, node: ir.Node, name: str, default: Any = None) -> list[Any]:
        return [
            default if found is None else found.value for found in self._resolved(node.attributes.get(name))
        ]

    def constant_per_call(self, tensors: Sequence[Any], name: str = "constant") -> ir.Value:
        given = list(map(as_tensor, tensors))
        first = given[0]
        is_literal = all(map(is_scalar_or_sizes, given))
        # A key computes a small lazy tensor, so keys are compared last.
        may_be_shared = is_literal or self.function is None
        if may_be_shared and (len(given) == 1 or len(set(map(tensor_key, given))) == 1):
            return self.constant(first, name=(not is_literal and first.name) or name)
        if not is_literal:
            return self.passed_in(given, name, lambda share: self.constant_per_call(share, name))
        value = self.op("Constant", value=self.attribute_per_call(given, name), outputs=[name])
        self._describe(value, list(map(Fact.of_tensor, given)))
        self._constants[value] = given
        return value

    def attribute_per_call(self, values: Sequence[Any], name: str = "value") -> ir.Attr:
        attributes = [as_attributes({name: v.item() if isinstance(v, np.generic) else v})[0] for v in values]
        keys = list(map(attribute_key, attributes))
        if len(set(keys)) == 1:
            return attributes[0]
        function = known(self.function)
        kind = attributes[0].type
        for key in function.attributes:
            existing = self._resolved(ir.RefAttr(key, key, kind))
            if [found and attribute_key(found) for found in existing] == keys:
                return ir.RefAttr(name, key, kind)
        key = Names(function.attributes).fresh(name)
        self._share_out(
            attributes, lambda call, share: call.attributes.add(self.attribute_per_call(share, key))
        )
        function.attributes[key] = ir.Attr(key, kind, None)
        return ir.RefAttr(name, key, kind)

    def lazy(
        self,
        function: Callable[..., Any],
        *values: ir.Value,
        dtype: ir.DataType | None = None,
        shape: Sequence[int] | None = None,
    ) -> ir.Value:

        def make(*sources: Tensor) -> list[Tensor]:
            kind = dtype or sources[0].dtype
            if shape is None and is_elementwise(function, len(sources)):
                return [recipes.elementwise(function, kind, *sources)]
            sizes = (
                np.broadcast_shapes(*(s.shape.numpy() for s in sources)) if shape is None else tuple(shape)
            )
            return [
                *recipes.computed(lambda: [_on_copies(function, sources, sizes)], [(kind, sizes)], sources)
            ]

        operands = zip(*map(self.constants, values), strict=True)
        tensors = [
            self.derive((function, dtype, shape and tuple(shape)), make, sources, "new")[0]
            for sources in operands
        ]
        return self.constant_per_call(tensors, f"{self.weight_name(values[0])}_new")

    def derive(
        self, key: Hashable, make: Callable[..., Sequence[Tensor]], sources: Sequence[Tensor], suffix: str
    ) -> Sequence[Tensor]:
        """Return `make(*sources)`, computed once for this key and these sources.

        The results are named after the largest source, with `suffix`.
        """
        if (full_key := (key, *map(tensor_key, sources))) not in self._derived:
            self._derived[full_key] = make(*sources), sources
            stem = max(sources, key=lambda source: source.size).name if sources else None
            for tensor in self._derived[full_key][0]:
                tensor.name = tensor.name or (stem and f"{stem}_{suffix}")
        return self._derived[full_key][0]

    def weight_name(self, value: ir.Value) -> str:
        """Return the name of the input or constant that a value is computed from, by first operands."""
        while (node := value.producer()) is not None and node.inputs and node.inputs[0] is not None:
            value = node.inputs[0]
        return value.name or "weight"

    def can_pass_in(self) -> bool:
        """Whether the current function, and those that call it, may be given more inputs."""
        if self.function is None:
            return True
        return (
            not is_pinned(self.function)
            and bool(self._calls())
            and all(self._at_each_call(lambda _: self.can_pass_in()))
        )

    def passed_in(self, items: Sequence[T], name: str, make: Callable[[Sequence[T]], ir.Value]) -> ir.Value:
        """Add an input to the current function, and return it.

        `items` has an entry for each call. Before each call node, `make` turns its entries into the argument.
        """
        function = known(self.function)
        key = (self.root, *map(id, items))
        if key not in self._passed:
            require(self.can_pass_in())
            arguments = self._share_out(items, lambda _, share: make(share))
            for call, argument in zip(self._calls(), arguments, strict=True):
                padding = [None] * (len(function.inputs) - len(call.inputs))
                append_inputs(call, [*padding, argument])
            formal = ir.Value(name=self.fresh_name(name))
            self._passed[key] = formal, items
            function.inputs.append(formal)
            self._describe(formal, list(map(self.fact, arguments)))
            generalize(formal, arguments)
        return self._passed[key][0]

    def at_each_argument(self, value: ir.Value, work: Callable[[ir.Value], T]) -> list[T]:
        """Call `work` before each call of the current function, with its argument for this input."""
        require(value.is_graph_input() and value.graph is self.root and self._calls())
        position = known(self.function).inputs.index(value)
        return self._at_each_call(lambda call: work(known(next(iter(call.inputs[position:]), None))))

    def may_be_omitted(self, value: ir.Value) -> bool:
        """Whether the value is an input of the function that some call leaves out."""
        if self.function is None or not value.is_graph_input() or value.graph is not self.root:
            return False
        position = self.function.inputs.index(value)

        def omits(call: ir.Node) -> bool:
            argument = next(iter(call.inputs[position:]), None)
            return argument is None or self.may_be_omitted(argument)

        return any(self._at_each_call(omits))

    def count_calls(self) -> int:
        """Count the calls of the current function, as if all other functions were inlined."""
        if self.root not in self._counts:
            self._counts[self.root] = sum(self._at_each_call(lambda _: self.count_calls())) or 1
        return self._counts[self.root]

    @functools.cached_property
    def _calls_by_function(self) -> dict[ir.Function, list[ir.Node]]:
        return calls_by_function(self.model)

    def _calls(self) -> list[ir.Node]:
        calls = [] if self.function is None else self._calls_by_function[self.function]
        return [call for call in calls if call.graph is not None and call not in self.pruner.removed]

    def _at_each_call(self, work: Callable[[ir.Node], T]) -> list[T]:
        results = []
        for call in self._calls():
            with self.at(call):
                results.append(work(call))
        return results

    def _share_out(self, items: Sequence[T], work: Callable[[ir.Node, Sequence[T]], R]) -> list[R]:
        """Call `work` at each node that calls the current function, with that node's share of `items`.

        A node gets several items if it lies in a function that has several calls itself.
        """
        if len(items) != self.count_calls():
            raise PassError(
                f"the function has {self.count_calls()} calls, and the rule gave {len(items)} values"
            )
        remaining = iter(items)
        return self._at_each_call(
            lambda call: work(call, list(itertools.islice(remaining, self.count_calls())))
        )

    def _describe(self, value: ir.Value, facts: Sequence[Fact]) -> None:
        """Set the value's fact to what its `facts` in all calls have in common."""
        self.inference.assume(value, self.inference.join(facts, {}))

    def _resolved(self, attribute: ir.Attr | None) -> list[ir.Attr | None]:
        """Return the attribute for each call, with references followed."""
        if attribute is None or attribute.ref_attr_name is None:
            return [attribute] * self.count_calls()
        function = known(self.function)
        name = attribute.ref_attr_name
        require(self._calls())
        default = function.attributes.get(name)
        default = default if default is not None and default.value is not None else None
        lists = self._at_each_call(lambda call: self._resolved(setting(call, function, name)))
        return [found or default for found in itertools.chain(*lists)]

    def _constants_of(self, value: ir.Value, steps: int) -> list[Tensor]:
        """Return the value's tensor for each call, looking back through at most `steps` ops and calls."""
        if value not in self._constants:
            try:
                self._constants[value] = self._find_constants(value, steps)
            except (UnknownError, SkippedError):
                self._constants[value] = None
        return known(self._constants[value])

    def _find_constants(self, value: ir.Value, steps: int) -> list[Tensor]:
        dtype, shape, items, _ = self.fact(value)
        node = value.producer()
        if (tensor := constant_value(value)) is not None:
            return [tensor] * self.count_calls()
        if (integers := as_ints(items)) is not None:
            return [as_tensor(np.reshape(integers, known(as_ints(shape))), dtype)] * self.count_calls()
        require(steps)
        if node is None:
            return [
                *itertools.chain(*self.at_each_argument(value, lambda v: self._constants_of(v, steps - 1)))
            ]
        require(self.understands(node) and not subgraphs(node))
        if node.op_type == "Constant":
            ((name, reference),) = node.attributes.items()
            return [known(attribute_tensor(name, known(found).value)) for found in self._resolved(reference)]
        return self._fold_per_call(node, value, steps)

    def _fold_per_call(self, node: ir.Node, value: ir.Value, steps: int) -> list[Tensor]:
        """Evaluate an output of a node with constant operands, for each call, unless it outgrows them."""
        op = self.operation(node)
        read = node.inputs[:1] if node.op_type == "CastLike" else node.inputs
        require(read and not references_of(node))
        columns = [self._constants_of(operand, steps - 1) for operand in read if operand is not None]

        def make(*sources: Tensor) -> list[Tensor]:
            facts = map(Fact.of_tensor, sources)
            operands = [None if operand is None else next(facts) for operand in read]
            given = op._replace(
                operands=[*operands, *(Fact(op.dtype(1), ()) for _ in node.inputs[len(read) :])]
            )
            results = infer_operation(given)
            check_operation(given, results)
            elements = sum(np.prod(known(as_ints(result.shape))) for result in results)
            require(elements <= sum(source.size for source in sources) + SMALL_ELEMENTS)
            return evaluate(given, results)

        key = (
            node.op_type,
            op.opset,
            self.fact(value).dtype,
            len(node.outputs),
            *((n, attribute_key(a)) for n, a in sorted(op.attributes.items())),
        )
        rows = zip(*columns, strict=True)
        return [
            self.derive(key, make, sources, node.op_type.lower())[known(value.index())] for sources in rows
        ]


def _on_copies(function: Callable[..., Any], sources: Sequence[Tensor], shape: tuple[int, ...]) -> np.ndarray:
    """Apply a lazy weight's function to copies of the arrays, and check the result's shape."""
    result = np.asarray(function(*(source.numpy().copy() for source in sources)))
    if result.shape != shape:
        raise PassError(
            f"the function of a lazy weight gives the shape {list(result.shape)}, not {list(shape)}; "
            "give it shape="
        )
    return result
