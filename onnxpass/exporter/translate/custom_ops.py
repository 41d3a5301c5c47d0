"""Declaring what a `torch.library` op becomes in ONNX."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir
import onnxscript
import torch

from onnxpass.errors import InputError
from onnxpass.exporter import torch_private
from onnxpass.exporter.capture.shape_probing import probe
from onnxpass.exporter.functions.selection import as_attribute

Function: TypeAlias = "onnxscript.OnnxFunction[Any, Any]"
NodeOrFunction: TypeAlias = "str | Function"

# For each op, its target and the version of the target's domain.
_declared: dict[Any, tuple[NodeOrFunction, int]] = {}
_SUFFIXES = {bool: "i", int: "i", float: "f", str: "s"}


def custom_op(op: Any, target: NodeOrFunction, *, version: int = 1) -> None:
    """Export a `torch.library` op as an ONNX node or as a call to an onnxscript function, from now on.

    Args:
        op: The op, or its name such as "mylib::rms_norm". It needs no fake kernel.
        target: "domain::OpType", or an onnxscript function. The op's tensors become the inputs in order, and
            its other arguments become attributes under their own names.
        version: The opset version of the node's domain.

    Raises:
        InputError: There is no such op, it edits an argument, it returns something other than tensors, or
            `target` is neither form.

    Example:
        onnxpass.custom_op("mylib::rms_norm", "com.example::RMSNorm", version=2)
    """
    overload = _find(op)
    schema = torch_private.schema_of(overload)
    if not schema.returns or any(str(result.type) != "Tensor" for result in schema.returns):
        raise InputError(f"custom_op needs an op that returns a tensor or a tuple of tensors, not {schema}")
    if schema.is_mutable:
        raise InputError(
            f"{schema.name} edits an argument, which no ONNX node can; return the new value, or call the op "
            "from a module and export that with as-plugin{keep_body=false}"
        )
    if not isinstance(target, onnxscript.OnnxFunction) and not _is_op_name(target):
        raise InputError(f"custom_op takes 'domain::OpType' or an onnxscript function, not {target!r}")
    _declared[overload] = target, version
    if not torch_private.has_fake_kernel(overload):
        torch.library.register_fake(
            overload, lambda *args, **kwargs: probe(str(overload), overload, args, kwargs)
        )


def declared_translations() -> dict[Any, Callable[..., Any]]:
    """Return a translation for each op that `custom_op` has declared."""
    return {
        op: _as_node(torch_private.schema_of(op), target, version)
        if isinstance(target, str)
        else _as_call(torch_private.schema_of(op), target)
        for op, (target, version) in _declared.items()
    }


def declared_symbolics() -> dict[str, Callable[..., Any]]:
    """Return a TorchScript symbolic function for each op that `custom_op` has declared."""
    schemas = {torch_private.schema_of(op): target for op, (target, _) in _declared.items()}
    return {schema.name: _as_symbolic(schema, target) for schema, target in schemas.items()}


def declared_functions() -> list[Function]:
    return [target for target, _ in _declared.values() if not isinstance(target, str)]


def _is_op_name(target: object) -> bool:
    """Whether the target is "domain::OpType", or the name of a standard ONNX op."""
    domain, _, op_type = target.rpartition("::") if isinstance(target, str) else ("", "", "")
    return bool(op_type) and bool(domain or onnx.defs.has(op_type))


def _find(op: Any) -> Any:
    """Return the overload that the `op` argument of `custom_op` names."""
    found = op
    if isinstance(op, str):
        namespace, _, name = op.partition("::")
        try:
            found = functools.reduce(getattr, [namespace, *name.split(".")], torch.ops)
        except AttributeError:
            raise InputError(f"no op is named {op!r}; import the module that defines it first") from None
    overload = torch_private.overload_of(found)
    if torch_private.schema_of(overload) is None:
        raise InputError(
            f"custom_op takes a torch.library op or its name, such as 'mylib::rms_norm', not {op!r}"
        )
    return overload


def _as_node(schema: Any, target: str, version: int) -> Callable[..., Any]:
    """Return a translation that emits one node."""
    domain, _, op_type = target.rpartition("::")

    def translation(*args: Any, **kwargs: Any) -> Any:
        inputs, settings = _split(schema, args, kwargs)
        while inputs and inputs[-1] is None:
            inputs.pop()
        attributes = [a for name, value in settings.items() if (a := as_attribute(name, value)) is not None]
        count = len(schema.returns)
        node = ir.Node(
            domain, op_type, inputs, attributes, num_outputs=count, version=version if domain else None
        )
        outputs = torch_private.emit(node)
        return outputs[0] if count == 1 else outputs

    return translation


def _as_call(schema: Any, function: Function) -> Callable[..., Any]:
    """Return a translation that calls an onnxscript function."""
    torch_private.count_outputs(function)

    def translation(*args: Any, **kwargs: Any) -> Any:
        inputs, settings = _split(schema, args, kwargs)
        return function(*inputs, **settings)

    return translation


def _as_symbolic(schema: Any, target: NodeOrFunction) -> Callable[..., Any]:
    def symbolic(g: Any, *args: Any) -> Any:
        inputs: list[Any] = []
        attributes = {"outputs": len(schema.returns)}
        for argument, value in zip(schema.arguments, args, strict=True):
            known = torch_private.script_constant(value)
            if "Tensor" in str(argument.type) and known is not None:
                inputs += known if str(argument.type).startswith("List") else [value]
            elif known is not None:
                kind = type(known[0] if isinstance(known, list) and known else known)
                attributes[f"{argument.name}_{_SUFFIXES.get(kind, 'i')}"] = known
        build = g.op if isinstance(target, str) else g.onnxscript_op
        return build(target, *inputs, **attributes)

    return symbolic


def _split(schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """Split a call's arguments into inputs and attributes. A size that is dynamic is an input too."""
    inputs = []
    settings = {}
    for index, argument in enumerate(schema.arguments):
        value = args[index] if index < len(args) else kwargs.get(argument.name, argument.default_value)
        items = list(value) if isinstance(value, list | tuple) else [value]
        if "Tensor" in str(argument.type):
            inputs += items
        elif any(isinstance(item, ir.Value) for item in items):
            inputs += [item if isinstance(item, ir.Value) else _constant(item) for item in items]
        elif value is not None:
            settings[argument.name] = value
    return inputs, settings


def _constant(number: Any) -> ir.Value:
    return torch_private.emit(ir.Node("", "Constant", [], [ir.AttrTensor("value", ir.tensor(number))]))[0]
