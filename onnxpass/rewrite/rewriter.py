"""`Rewriter`, the public interface through which a user's rule reads and edits a model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpass.modules.tree import Module
from onnxpass.ops.shapes.facts import Fact
from onnxpass.rewrite.full_rewriter import FullRewriter


class Rewriter:
    """Reads and edits a model for a rule. New nodes go before the node or module that the rule was given.

    They get its module path and source line, and nodes that become dead are removed. A method that needs
    something known only at run time raises `UnknownError`, and the rule then does not apply.

    A function's body is rewritten once for all its calls, so constants and attributes come as lists with
    one entry per call. In the main graph, such a list has one entry.

    Example:
        @rule("Div")
        def multiply_instead(rewriter, node):
            inverse = rewriter.lazy(np.reciprocal, node.inputs[1])
            return rewriter.replace(node, rewriter.op("Mul", node.inputs[0], inverse))
    """

    __slots__ = ("_full",)

    def __init__(self, full: FullRewriter) -> None:
        self._full = full

    def fact(self, value: ir.Value) -> Fact:
        """Return the dtype, shape and integer items that the value has on every run and in every call."""
        return self._full.fact(value)

    def made_by(self, value: ir.Value | None, *op_types: str) -> ir.Node | None:
        """Return the value's producer if it is one of these standard ops in a known version, else None."""
        return self._full.made_by(value, *op_types)

    def constants(self, value: ir.Value) -> list[ir.TensorProtocol]:
        """Return the tensor that the value holds in each call, without reading any weight.

        It looks through a function's inputs and attributes, and through ops on constants such as Transpose.

        Raises:
            UnknownError: The value is not constant.
        """
        return self._full.constants(value)

    def numbers(self, value: ir.Value) -> np.ndarray:
        """Return the number that a one-element constant holds in each call, as a float64 array.

        Raises:
            UnknownError: The value is not a constant of one number.
        """
        return self._full.numbers(value)

    def settings(self, node: ir.Node, name: str, default: Any = None) -> list[Any]:
        """Return the value of the node's attribute in each call, or `default` where it is not set."""
        return self._full.settings(node, name, default)

    def op(self, op_type: str, /, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Add a node, and return its first output. The arguments are those of `node`."""
        return self._full.op(op_type, *inputs, **attributes)

    def node(
        self,
        op_type: str,
        /,
        *inputs: ir.Value | None,
        outputs: int | Sequence[str | ir.Value] = 1,
        **attributes: Any,
    ) -> ir.Node:
        """Add a node, and return it.

        Args:
            op_type: A standard op, or one with its domain: `com.microsoft.FastGelu`.
            inputs: None omits an optional one.
            outputs: How many there are, or a name for each.
            attributes: Python values, tensors, or results of `attribute_per_call`. None omits one.
        """
        return self._full.node(op_type, *inputs, outputs=outputs, **attributes)

    def constant(self, data: Any, dtype: ir.DataType | None = None, name: str | None = None) -> ir.Value:
        """Return a value that holds a number, a list, an array or a tensor.

        Without `dtype`, Python's floats become float32 and its integers int64.
        """
        return self._full.constant(data, dtype, name)

    def constant_per_call(self, tensors: Sequence[Any], name: str = "constant") -> ir.Value:
        """Return a value that holds `tensors[i]` in call i. A weight becomes a new input of the function.

        Raises:
            UnknownError: That would change the inputs of a pinned function.
        """
        return self._full.constant_per_call(tensors, name)

    def attribute_per_call(self, values: Sequence[Any], name: str = "value") -> ir.Attr:
        """Return an attribute for `op` that is `values[i]` in call i. If they differ, the calls set it."""
        return self._full.attribute_per_call(values, name)

    def lazy(
        self,
        function: Callable[..., Any],
        *values: ir.Value,
        dtype: ir.DataType | None = None,
        shape: Sequence[int] | None = None,
    ) -> ir.Value:
        """Return a weight that `function` computes from constants, for each call, when the model is saved.

        Args:
            function: Maps arrays to an array. If it applies only numpy's elementwise operations, it gets a
                tile at a time, and otherwise copies of the whole arrays.
            values: Its operands.
            dtype: The result's dtype. By default, the first operand's.
            shape: The result's shape. By default, that to which the operands broadcast. If the function
                returns another, computing the weight raises `PassError`.

        Raises:
            UnknownError: An operand is not constant.
        """
        return self._full.lazy(function, *values, dtype=dtype, shape=shape)

    def replace(self, old: ir.Node | Module, values: ir.Value | ir.Node | Sequence[ir.Value]) -> bool:
        """Redirect all uses of a node's or a module's outputs to `values`, and return True.

        A module's new values may be computed from its old ones, which puts the new nodes behind it.

        Raises:
            PassError: A module has another number of outputs, or a node's new values need its old ones.
        """
        return self._full.replace(old, values)
