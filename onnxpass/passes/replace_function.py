"""The `replace-function` pass. One edit of a shared body changes every layer that calls it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import onnx
import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean
from onnxpass.framework.adapters import is_script_function
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.options import Reader
from onnxpass.framework.traits import goal_of
from onnxpass.graph.calls import referenced_names
from onnxpass.graph.dead_code import remove_uncalled
from onnxpass.graph.editing import detach, successor_of
from onnxpass.graph.fingerprints import graph_key
from onnxpass.graph.inference import opset_of
from onnxpass.graph.scopes import scope_of, set_scope
from onnxpass.graph.walking import called_functions, callees_first, nested_nodes, root_graphs
from onnxpass.opsets.conversion import convert, raise_to_fit
from onnxpass.rewrite.functions.inlining import find_functions, inline
from onnxpass.rewrite.functions.onnxscript_import import add_script_function, import_domains

_UNPROVED = "nothing proves that the new body computes the same; check it with --verify"


def _read_body(value: object) -> object:
    if not isinstance(value, str) and not is_script_function(value):
        raise TypeError(value)
    return value


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReplaceReport(Report):
    replaced: tuple[str, ...]


class ReplaceFunction(Pass, built_in=True):
    """Swap a function's body for an onnxscript function or a single op.

    Nothing proves that the new body computes the same, so verify the result.

    Raises:
        InputError: The function or the op is unknown, or their inputs, outputs or attributes do not fit.

    Example:
        passes.ToFunctions("LlamaRMSNorm")(model)
        passes.ReplaceFunction("RMSNorm", "RMSNormalization", attributes={"epsilon": "1e-6"})(model)
    """

    name: Annotated[str, "the function: a name, a suffix or a glob"]
    with_: Annotated[
        Any,
        Reader("op or function", _read_body, takes_objects=True),
        "an op, as Name or domain.Name, or an onnxscript function",
    ]
    _: dataclasses.KW_ONLY
    inputs: Annotated[
        Sequence[str], "the function's inputs to pass on, by name or position; all if empty"
    ] = ()
    attributes: Annotated[Mapping[str, str], "attributes to set; @name passes on one of the call's"] = (
        dataclasses.field(default_factory=dict)
    )

    def call(self, model: ir.Model) -> Result[ReplaceReport]:
        functions = find_functions(model, [self.name])
        read_before = {function: referenced_names(function) for function in functions}
        called_before = called_functions(model)
        bodies_before = [graph_key(function.graph) for function in functions]
        helpers: list[ir.Function] = []
        if isinstance(self.with_, str):
            identifier = _import_op(model, self.with_)
        else:
            identifier, helpers = _import_script_function(model, self.with_)
        for function in functions:
            self._replace_body(function, identifier, model)
        inline(model, helpers)
        remove_uncalled(model, called_before, pinned_too=True)
        callees_first(model)  # It raises if the new body made a function call itself.
        warnings = tuple(
            f"the calls of {function.name} set {name}, which the new body does not read; "
            f"pass it on with attributes=[NAME=@{name}]"
            for function, names in read_before.items()
            for name in sorted(names - referenced_names(function))
        )
        report = ReplaceReport(
            replaced=tuple(f.name for f in functions), notes=(_UNPROVED,), warnings=warnings
        )
        return Result(model, bodies_before != [graph_key(f.graph) for f in functions], report)

    def _replace_body(
        self, function: ir.Function, identifier: ir.OperatorIdentifier, model: ir.Model
    ) -> None:
        """Make the function's body a single node of this op or function."""
        inputs = [_find_input(function, word) for word in self.inputs] or list(function.inputs)
        expected = _OpSignature.of(identifier, model)
        expected.check(function, len(inputs))
        # An attribute that the calls set is forwarded if the new op has one of that name.
        settings = {name: f"@{name}" for name in function.attributes if name in (expected.attributes or ())}
        attributes = [
            _parse_attribute(n, text, function, expected)
            for n, text in {**settings, **self.attributes}.items()
        ]
        if missing := expected.required - {attribute.name for attribute in attributes}:
            raise InputError(
                f"{expected.name} needs the attribute {min(missing)}; add attributes=[{min(missing)}=...]"
            )

        domain, op_type, _ = identifier
        outputs = [successor_of(value) for value in function.outputs]
        node = ir.Node(domain, op_type, inputs, attributes, outputs=outputs, name=op_type)
        set_scope(node, next((scope_of(old)[:1] for old in function), ()))
        function.outputs[:] = outputs
        detach(function)
        function.remove(list(function))
        function.append(node)
        function.opset_imports.clear()
        function.opset_imports[domain] = model.opset_imports[domain]


@dataclasses.dataclass(frozen=True)
class _OpSignature:
    """The inputs, outputs and attributes that the new op or function takes. A custom op takes anything."""

    name: str
    inputs: range = range(1 << 31)
    outputs: range = range(1 << 31)
    attributes: Mapping[str, ir.AttributeType] | None = None
    required: frozenset[str] = frozenset()

    @classmethod
    def of(cls, identifier: ir.OperatorIdentifier, model: ir.Model) -> "_OpSignature":
        domain, name, _ = identifier
        if (f := model.functions.get(identifier)) is not None:
            inputs, outputs = (range(len(values), len(values) + 1) for values in (f.inputs, f.outputs))
            required = frozenset(key for key, a in f.attributes.items() if a.value is None)
            return cls(name, inputs, outputs, _attribute_types(f), required)
        if not onnx.defs.has(name, domain):
            return cls(name)
        schema = onnx.defs.get_schema(name, model.opset_imports[domain], domain)
        return cls(
            name,
            range(schema.min_input, schema.max_input + 1),
            range(schema.min_output, schema.max_output + 1),
            {key: ir.AttributeType[str(a.type).rpartition(".")[2]] for key, a in schema.attributes.items()},
            frozenset(key for key, a in schema.attributes.items() if a.required),
        )

    def check(self, function: ir.Function, inputs: int) -> None:
        """Refuse a function whose number of outputs, or of inputs that are passed on, does not fit."""
        if inputs not in self.inputs:
            names = ", ".join(value.name or "" for value in function.inputs)
            raise InputError(
                f"{self.name} does not take {inputs} inputs; choose from those of {function.name} "
                f"({names}) with inputs=[...]"
            )
        if len(function.outputs) not in self.outputs:
            raise InputError(
                f"{function.name} has {len(function.outputs)} outputs, which {self.name} cannot give; "
                "write an onnxscript function that returns them all"
            )


def _import_op(model: ir.Model, text: str) -> ir.OperatorIdentifier:
    """Parse `Name` or `domain.Name`, and give the model an opset that has the op."""
    domain, _, name = text.replace("::", ".").rpartition(".")
    if domain in ("", "ai.onnx"):
        domain = ""
        needed = _first_opset_with(name, text)
        limit = goal_of(model).opset
        if limit and limit < needed:
            raise InputError(f"{name} needs opset {needed}, and opset {limit} was asked for; raise it")
        convert(model, max(needed, *map(opset_of, root_graphs(model))))
    model.opset_imports.setdefault(domain, 1)
    return domain, name, ""


def _first_opset_with(op_type: str, as_typed: str) -> int:
    schemas = [schema for schema in onnx.defs.get_all_schemas_with_history() if schema.domain == ""]
    versions = [schema.since_version for schema in schemas if schema.name == op_type]
    if not versions:
        hint = did_you_mean(op_type, (s.name for s in schemas)) or "; write domain.Name, or --load its file"
        raise InputError(f"{as_typed!r} is neither a standard op nor a loaded onnxscript function{hint}")
    return min(versions)


def _import_script_function(model: ir.Model, script: Any) -> tuple[ir.OperatorIdentifier, list[ir.Function]]:
    """Add an onnxscript function and its callees to the model. Return its identifier, and all that is new."""
    added = add_script_function(model, script)
    identifier = (script.opset.domain, script.name, "")
    if identifier not in [function.identifier() for function in added]:
        raise InputError(f"the model already has a function {script.name!r}; rename the onnxscript one")
    for function in added:
        import_domains(model, function)
    raise_to_fit(model, goal_of(model).opset)
    return identifier, added


def _attribute_types(function: ir.Function) -> dict[str, ir.AttributeType]:
    """Return the type of each attribute of the function.

    A file gives no type to an attribute without a default, so it is taken from the nodes that refer to it.
    """
    used = (a for node in nested_nodes(function.graph) for a in node.attributes.values())
    declared = {name: attribute.type for name, attribute in function.attributes.items()}
    return declared | {a.ref_attr_name: a.type for a in used if a.ref_attr_name is not None}


def _find_input(function: ir.Function, word: str) -> ir.Value:
    """Return the function's input of this name or position."""
    by_word = {str(i): v for i, v in enumerate(function.inputs)} | {v.name or "": v for v in function.inputs}
    if word not in by_word:
        names = ", ".join(value.name or "" for value in function.inputs)
        raise InputError(f"{function.name} has no input {word!r}; its inputs are {names}")
    return by_word[word]


def _parse_attribute(name: str, text: str, function: ir.Function, expected: _OpSignature) -> ir.Attr:
    """Return the new node's attribute for a text: a value, or `@name` for one that the calls set."""
    if expected.attributes is not None and name not in expected.attributes:
        raise InputError(
            f"{expected.name} has no attribute {name!r}{did_you_mean(name, expected.attributes)}"
        )
    kind = (expected.attributes or {}).get(name)
    if text.startswith("@"):
        return _reference_attribute(name, kind, function, text[1:])
    for candidate in (kind,) if kind else _ATTRIBUTE_PARSERS:
        try:
            return ir.Attr(name, candidate, _ATTRIBUTE_PARSERS[candidate](text))
        except (ValueError, KeyError):
            continue
    raise InputError(f"attribute {name} takes {kind.name.lower() if kind else 'a value'}, not {text!r}")


def _reference_attribute(
    name: str, kind: ir.AttributeType | None, function: ir.Function, source: str
) -> ir.Attr:
    offered = _attribute_types(function)
    if source not in offered or kind not in (None, offered[source]):
        listed = ", ".join(f"{key}: {value.name.lower()}" for key, value in offered.items()) or "none"
        raise InputError(f"{function.name} has no attribute {source!r} that fits {name}; it has {listed}")
    return ir.RefAttr(name, source, offered[source])


# In the order in which they are tried where no schema gives the type. A list is written with spaces.
_ATTRIBUTE_PARSERS: Mapping[ir.AttributeType, Any] = {
    ir.AttributeType.INT: int,
    ir.AttributeType.FLOAT: float,
    ir.AttributeType.INTS: lambda text: [int(word) for word in text.split()],
    ir.AttributeType.FLOATS: lambda text: [float(word) for word in text.split()],
    ir.AttributeType.STRING: str,
}
