"""Marking calls as TensorRT plugins.

TensorRT looks a plugin up by the node's op type and its `plugin_namespace` and `plugin_version` attributes,
and hands it the other attributes as fields. One plugin serves every call, so all must have one signature.
"""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Annotated

import onnx
import onnx_ir as ir

from onnxpass.analysis.graphs import PINNED, all_graphs, all_nodes, callees_first, describe, is_pinned
from onnxpass.analysis.modules import ModuleIndex
from onnxpass.analysis.scopes import FX_NODE, MODULE_CALL, scope_of
from onnxpass.errors import InputError, PassError
from onnxpass.passes.base import Pass, Report, Result
from onnxpass.passes.editing import values_of
from onnxpass.passes.options import Selectors, read_selectors
from onnxpass.passes.rollback import restored_on_error
from onnxpass.passes.to_functions import ToFunctions
from onnxpass.passes.to_functions.select import Selector, find, function_name, outermost

NAMESPACE, VERSION = "plugin_namespace", "plugin_version"

# `Core.1` is the second body of `Core`.
_FURTHER_BODY = re.compile(r"[._]\d+$")
_FX_NAME = re.compile(r"%(\w+)")
# The PyTorch ops that optimizers merge with their like.
_LAYOUT_OP = re.compile(r"(transpose|permute|t|view|_unsafe_view|reshape|squeeze|unsqueeze|_to_copy)(_\d+)?")


@dataclasses.dataclass(frozen=True)
class Plugin:
    """What the plugin's author has to implement."""

    name: str
    calls: int
    inputs: tuple[str, ...]
    outputs: int
    attributes: tuple[str, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsPluginReport(Report):
    plugins: tuple[Plugin, ...]


class AsPlugin(Pass):
    """Mark the calls of modules or functions as TensorRT plugins."""

    select: Annotated[Selectors, "functions, classes, paths or globs, each with an optional =PluginName"]
    _: dataclasses.KW_ONLY
    namespace: Annotated[str, "the plugin's namespace"] = ""
    version: Annotated[str, "the plugin's version"] = "1"
    keep_body: Annotated[bool, "keep the function, for runtimes that lack the plugin"] = True
    domain: Annotated[str | None, "the calls' domain, in place of their function's"] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._selectors():
            raise InputError("as-plugin needs a selector, such as select=AttentionCore")
        if self.domain in ("", "ai.onnx", "ai.onnx.ml"):
            raise InputError(f"the domain {self.domain!r} belongs to ONNX; choose one such as trt.plugins")

    def call(self, model: ir.Model) -> Result[AsPluginReport]:
        warnings: list[str] = []
        before = _state(model)
        with restored_on_error(model):
            plugins: dict[str, dict[ir.Node, None]] = {}
            for selector in self._selectors():
                for call, name in _calls_for(model, selector, warnings):
                    plugins.setdefault(selector.new_name or name, {})[call] = None
            made = tuple(self._mark(model, name, list(calls), warnings) for name, calls in plugins.items())
        report = AsPluginReport(plugins=made, warnings=tuple(dict.fromkeys(warnings)))
        return Result(model, _state(model) != before, report)

    def _selectors(self) -> list[Selector]:
        return [Selector.parse(text) for text in read_selectors(self.select)]

    def _mark(self, model: ir.Model, name: str, calls: list[ir.Node], warnings: list[str]) -> Plugin:
        _require_one_signature(name, calls)
        bodies = list(
            dict.fromkeys(f for call in calls if (f := model.functions.get(call.op_identifier())) is not None)
        )
        if len(bodies) > 1:
            differ = f"the calls of {name} have {len(bodies)} bodies ({', '.join(f.name for f in bodies)})"
            if self.keep_body:
                raise PassError(
                    f"{differ}, and a name can have only one; select fewer, or set keep_body=false"
                )
            warnings.append(f"{differ}; the plugin must tell them apart by their attributes and shapes")
        if onnx.defs.has(name):
            warnings.append(
                f"TensorRT may run its own {name} and not the plugin; rename it: select={name}=My{name}"
            )
        warnings += _deep_references(model, name, calls)

        domain = self.domain or calls[0].domain
        inputs = [value.name or "" for value in bodies[0].inputs] if bodies else []
        if self.keep_body and bodies:
            _add_body(model, bodies[0], domain, name)
        elif (domain, name, "") in model.functions and not set(calls) >= _calls_of(model, (domain, name, "")):
            raise PassError(
                f"other calls of {name} keep its body; select them too, or rename: SELECTOR=NewName"
            )
        for call in calls:
            call.domain, call.op_type, call.overload = domain, name, ""
            call.attributes[NAMESPACE] = ir.AttrString(NAMESPACE, self.namespace)
            call.attributes[VERSION] = ir.AttrString(VERSION, self.version)
        _drop_bodies(
            model, [body for body in bodies if not self.keep_body or body.identifier() != (domain, name, "")]
        )
        _import_domain(model, domain)
        fields = tuple(key for key in calls[0].attributes if key not in (NAMESPACE, VERSION))
        return Plugin(name, len(calls), tuple(inputs), len(calls[0].outputs), fields)


def _calls_for(model: ir.Model, selector: Selector, warnings: list[str]) -> list[tuple[ir.Node, str]]:
    """The calls that a selector means, each with its plugin's name. Modules become functions first."""
    calls = [n for n in all_nodes(model) if n.op_identifier() in model.functions or NAMESPACE in n.attributes]
    names = {call.op_type for call in calls}
    stems = {name: stem if (stem := _FURTHER_BODY.sub("", name)) in names else name for name in names}
    found = [
        (call, stems[call.op_type])
        for call in calls
        if selector.pattern in (stems[call.op_type], f"{call.domain}.{stems[call.op_type]}")
        or (selector.new_name == call.op_type and NAMESPACE in call.attributes and not scope_of(call))
    ]
    if not found:
        found = _calls_of_modules(model, selector.pattern, stems, warnings)
    for call, name in found:
        if (function := model.functions.get(call.op_identifier())) is not None and not is_pinned(function):
            warnings.append(
                f"the signature of {name} was inferred from the graph, so it may not be forward's; "
                "onnxpass.export(export_modules_as_functions=...) records the exact one"
            )
    return found


def _calls_of_modules(
    model: ir.Model, pattern: str, stems: dict[str, str], warnings: list[str]
) -> list[tuple[ir.Node, str]]:
    root = ModuleIndex(model).root
    modules = outermost(root, find(root, pattern))
    if flat := [
        module for module in modules if not any(MODULE_CALL in n.metadata_props for n in module.own_nodes)
    ]:
        warnings += _moved_boundaries(
            model, {module.path or module.class_name: module.nodes for module in flat}
        )
        ToFunctions(pattern)(model)
        root = ModuleIndex(model).root
        modules = outermost(root, find(root, pattern))
    found = [
        (node, stems.get(node.op_type) or function_name(module))
        for module in modules
        for node in module.own_nodes
        if MODULE_CALL in node.metadata_props
    ]
    if not found:
        raise InputError(f"the modules that {pattern!r} selects have no nodes; select others")
    return found


def _moved_boundaries(model: ir.Model, modules: dict[str, list[ir.Node]]) -> Iterator[str]:
    """A node's record names the PyTorch values that it read. One that is gone was fused away."""
    present = {value.name for graph in all_graphs(model) for value in values_of(graph)}
    present.update(name for node in all_nodes(model) for name in _fx_names(node)[:1])
    for path, nodes in modules.items():
        inside = set(nodes)
        edges = [
            (v, node) for node in nodes for v in node.inputs if v is not None and v.producer() not in inside
        ]
        edges += [
            (v, use.node)
            for node in nodes
            for v in node.outputs
            for use in v.uses()
            if use.node not in inside
        ]
        for value, reader in edges:
            maker, read = value.producer(), _fx_names(reader)[1:]
            is_as_recorded = (
                value.name in read or value.const_value is not None or (maker and not maker.inputs)
            )
            lost = [name for name in read if name not in present and _LAYOUT_OP.fullmatch(name)]
            made_by_a_rewrite = any(
                n and n.inputs and not scope_of(n) and n.op_type == "Transpose" for n in (maker, reader)
            )
            if made_by_a_rewrite or (lost and not is_as_recorded):
                yield (
                    f"a fusion may have moved the boundary of {path}: {describe(reader)} reads {value.name!r} "
                    f"in place of PyTorch's {lost[0] if lost else 'tensor'}, so the plugin may get another layout; "
                    "export with optimize=False, or with onnxpass.export"
                )
                break


def _fx_names(node: ir.Node) -> list[str]:
    """The PyTorch value that the node made, then those that it read."""
    return _FX_NAME.findall(node.metadata_props.get(FX_NODE, ""))


def _require_one_signature(name: str, calls: Sequence[ir.Node]) -> None:
    first = calls[0]
    for call in calls[1:]:
        for what, theirs, ours in (
            ("input", first.inputs, call.inputs),
            ("output", first.outputs, call.outputs),
        ):
            if len(theirs) != len(ours):
                raise _disagreement(name, first, f"{len(theirs)} {what}s", call, len(ours))
            for index, (a, b) in enumerate(zip(theirs, ours, strict=True)):
                for kinds in zip(_kind_of(a), _kind_of(b), strict=True):
                    if all(kinds) and kinds[0] != kinds[1]:
                        raise _disagreement(name, first, f"{what} {index} of {kinds[0]}", call, kinds[1])
        if (theirs_text := _fields(first)) != (ours_text := _fields(call)):
            raise _disagreement(name, first, f"the attributes ({theirs_text})", call, f"({ours_text})")


def _kind_of(value: ir.Value | None) -> tuple[str, str]:
    """The type and the rank, each empty if it is not known."""
    if value is None:
        return "nothing", "nothing"
    return (
        f"type {value.dtype}" if value.dtype else "",
        "" if value.shape is None else f"rank {len(value.shape)}",
    )


def _fields(call: ir.Node) -> str:
    fields = (a for key, a in sorted(call.attributes.items()) if key not in (NAMESPACE, VERSION))
    return ", ".join(f"{attribute.name}: {attribute.type.name.lower()}" for attribute in fields)


def _disagreement(name: str, first: ir.Node, has: str, other: ir.Node, other_has: object) -> PassError:
    return PassError(
        f"the calls of {name} disagree in their signatures: {describe(first)} has {has} and {describe(other)} "
        f"has {other_has}; select them by path, each kind under its own name (PATH=NewName)"
    )


def _deep_references(model: ir.Model, name: str, calls: Sequence[ir.Node]) -> Iterator[str]:
    referred = {(c.graph, a.ref_attr_name) for c in calls for a in c.attributes.values() if a.is_ref()}
    for node in all_nodes(model):
        function = model.functions.get(node.op_identifier())
        if function and any(
            a.is_ref() and (function.graph, key) in referred for key, a in node.attributes.items()
        ):
            yield (
                f"an attribute of {name} passes through two enclosing functions, and TensorRT resolves only "
                f"one; inline {function.name} with --inline-functions"
            )
            return


def _add_body(model: ir.Model, body: ir.Function, domain: str, name: str) -> None:
    """Make the body the pinned function of the plugin's name. Calls that were not selected keep the old one."""
    if body.identifier() != (domain, name, ""):
        if (domain, name, "") in model.functions:
            raise PassError(f"another function is named {name}; name the plugin with SELECTOR=NewName")
        body = body.clone()
        body.domain, body.name, body.overload = domain, name, ""
        model.functions[body.identifier()] = body
    body.metadata_props[PINNED] = "true"
    for key in (NAMESPACE, VERSION):
        body.attributes[key] = ir.Attr(key, ir.AttributeType.STRING, None)


def _calls_of(model: ir.Model, identifier: ir.OperatorIdentifier) -> set[ir.Node]:
    return {node for node in all_nodes(model) if node.op_identifier() == identifier}


def _drop_bodies(model: ir.Model, bodies: Sequence[ir.Function]) -> None:
    """Remove the bodies that no plain call uses, and then the functions that only they called."""
    suspects = set(bodies)
    needed = {node.op_identifier() for node in model.graph.all_nodes() if NAMESPACE not in node.attributes}
    for function in reversed(callees_first(model)):
        inner = list(function.all_nodes())
        if function in suspects and function.identifier() not in needed:
            del model.functions[function.identifier()]
            suspects.update(
                f for node in inner if (f := model.functions.get(node.op_identifier())) is not None
            )
        else:
            needed.update(node.op_identifier() for node in inner if NAMESPACE not in node.attributes)


def _import_domain(model: ir.Model, domain: str) -> None:
    """Import the plugin's domain wherever it is used, and no custom domain that has fallen out of use."""
    model.opset_imports.setdefault(domain, 1)
    for function in model.functions.values():
        if any(node.domain == domain for node in function.all_nodes()):
            function.opset_imports.setdefault(domain, model.opset_imports[domain])
    used = {"", *(node.domain for node in all_nodes(model)), *(f.domain for f in model.functions.values())}
    for imports in (model.opset_imports, *(function.opset_imports for function in model.functions.values())):
        for unused in imports.keys() - used:
            del imports[unused]


def _state(model: ir.Model) -> object:
    """What this pass can change, to tell whether it did."""
    marked = (node for node in all_nodes(model) if NAMESPACE in node.attributes)
    marks = [
        (n.op_identifier(), n.attributes[NAMESPACE].value, n.attributes.get_string(VERSION)) for n in marked
    ]
    return marks, [(function.identifier(), is_pinned(function)) for function in model.functions.values()]
