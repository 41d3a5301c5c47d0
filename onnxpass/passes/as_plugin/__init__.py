"""The `as-plugin` pass, which marks calls as TensorRT plugins.

TensorRT looks a plugin up by the node's op type and its `plugin_namespace` and `plugin_version` attributes,
and hands it the other attributes as fields. One plugin serves every call, so all must have one signature.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Annotated

import onnx_ir as ir

from onnxpass.errors import InputError, PassError
from onnxpass.framework.base import Pass, Report, Result
from onnxpass.framework.options import Selectors, read_selectors
from onnxpass.framework.traits import Goal
from onnxpass.graph.calls import referenced_names
from onnxpass.graph.plugins import NAMESPACE, VERSION
from onnxpass.graph.walking import PINNED, all_nodes, callees_first, is_pinned
from onnxpass.modules.selectors import Selector
from onnxpass.passes.as_plugin.contract import (
    can_tell_apart,
    follow_from_the_rest,
    misreadings,
    require_one_signature,
)
from onnxpass.passes.as_plugin.finding import calls_for


@dataclasses.dataclass(frozen=True)
class Plugin:
    """The signature of one plugin, which its author has to implement."""

    name: str
    calls: int
    inputs: tuple[str, ...]
    outputs: int
    attributes: tuple[str, ...]

    def __str__(self) -> str:
        attributes = f"<{', '.join(self.attributes)}>" if self.attributes else ""
        results = "1 output" if self.outputs == 1 else f"{self.outputs} outputs"
        return f"{self.name}{attributes}({', '.join(self.inputs)}) x{self.calls:,} with {results}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsPluginReport(Report):
    plugins: tuple[Plugin, ...]


class AsPlugin(Pass, built_in=True, before_optimizer=True):
    """Mark the calls of modules or functions as TensorRT plugins.

    Raises:
        InputError: A selector matches nothing.
        PassError: The calls disagree in their signatures, or TensorRT would misread them.

    Example:
        passes.AsPlugin("RMSNorm=MyNorm", namespace="demo")(model)
    """

    select: Annotated[Selectors, "functions, classes, paths or globs, each with an optional =PluginName"]
    _: dataclasses.KW_ONLY
    namespace: Annotated[str, "the plugin's namespace"] = ""
    version: Annotated[str, "the plugin's version"] = "1"
    keep_body: Annotated[bool, "keep the function, for runtimes that lack the plugin"] = True
    domain: Annotated[str | None, "the calls' domain, in place of their function's"] = None
    allow_misreading: Annotated[bool, "only warn where the plugin would not get what the file means"] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._selectors():
            raise InputError("as-plugin needs a selector, such as select=AttentionCore")
        if self.domain in ("", "ai.onnx", "ai.onnx.ml"):
            raise InputError(f"the domain {self.domain!r} belongs to ONNX; choose one such as trt.plugins")

    def declared_goal(self) -> Goal:
        return Goal(plugins=tuple((selector, self.keep_body) for selector in read_selectors(self.select)))

    def call(self, model: ir.Model) -> Result[AsPluginReport]:
        warnings: list[str] = []
        faults: list[str] = []
        before = _marks(model)
        plugins: dict[str, dict[ir.Node, None]] = {}
        for selector in self._selectors():
            for call, name in calls_for(model, selector, warnings, faults):
                plugins.setdefault(selector.new_name or name, {})[call] = None
        made = tuple(
            self._mark(model, name, list(calls), warnings, faults) for name, calls in plugins.items()
        )
        if faults and not self.allow_misreading:
            raise PassError(f"{faults[0]}, or set allow_misreading=true")
        report = AsPluginReport(plugins=made, warnings=tuple(dict.fromkeys((*faults, *warnings))))
        return Result(model, _marks(model) != before, report)

    def _selectors(self) -> list[Selector]:
        return [Selector.parse(text) for text in read_selectors(self.select)]

    def _mark(
        self, model: ir.Model, name: str, calls: list[ir.Node], warnings: list[str], faults: list[str]
    ) -> Plugin:
        """Turn these calls into calls of one plugin, and return its signature."""
        identifiers = dict.fromkeys(call.op_identifier() for call in calls)
        bodies = [model.functions[key] for key in identifiers if key in model.functions]
        self._settle_fields(name, calls, bodies)
        if len(bodies) > 1:
            self._check_bodies(name, calls, bodies, warnings, faults)
        faults += misreadings(model, name, calls)

        domain = self.domain or calls[0].domain
        inputs = tuple(value.name or "" for value in bodies[0].inputs) if bodies else ()
        self._redirect(model, calls, bodies, (domain, name, ""))
        _import_domain(model, domain)
        fields = tuple(key for key in calls[0].attributes if key not in (NAMESPACE, VERSION))
        return Plugin(name, len(calls), inputs, len(calls[0].outputs), fields)

    def _settle_fields(self, name: str, calls: Sequence[ir.Node], bodies: Sequence[ir.Function]) -> None:
        """Require one signature, and drop the attributes that only a dropped body would need."""
        # These stand for a body's constants. It never reads the attributes that the module declared.
        derived = {key for body in bodies for key in referenced_names(body)}
        require_one_signature(name, calls, derived)
        if not self.keep_body and follow_from_the_rest(calls, derived):
            for call, key in itertools.product(calls, derived):
                call.attributes.pop(key, None)

    def _check_bodies(
        self,
        name: str,
        calls: Sequence[ir.Node],
        bodies: Sequence[ir.Function],
        warnings: list[str],
        faults: list[str],
    ) -> None:
        """Refuse, or warn of, one plugin that would stand for several bodies."""
        differ = f"the calls of {name} have {len(bodies)} bodies ({', '.join(f.name for f in bodies)})"
        if self.keep_body:
            raise PassError(f"{differ}, and a name can have only one; select fewer, or set keep_body=false")
        if can_tell_apart(calls):
            warnings.append(f"{differ}; the plugin must tell them apart by their attributes and shapes")
        else:
            faults.append(f"{differ}, and equal attributes and shapes; give each its own name (PATH=NewName)")

    def _redirect(
        self,
        model: ir.Model,
        calls: Sequence[ir.Node],
        bodies: Sequence[ir.Function],
        plugin: ir.OperatorIdentifier,
    ) -> None:
        """Point the calls at the plugin, and keep or drop their bodies."""
        domain, name, _ = plugin
        if self.keep_body and bodies:
            _add_body(model, bodies[0], domain, name)
        elif plugin in model.functions and not set(calls) >= _calls_of(model, plugin):
            raise PassError(f"other calls of {name} keep its body; select them too, or use SELECTOR=NewName")
        for call in calls:
            call.domain, call.op_type, call.overload = plugin
            call.attributes[NAMESPACE] = ir.AttrString(NAMESPACE, self.namespace)
            call.attributes[VERSION] = ir.AttrString(VERSION, self.version)
        _drop_bodies(model, [body for body in bodies if not self.keep_body or body.identifier() != plugin])


def _add_body(model: ir.Model, body: ir.Function, domain: str, name: str) -> None:
    """Make the body the pinned function of the plugin's name. Other calls keep the old one."""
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


def _marks(model: ir.Model) -> object:
    """Return all that this pass can change, so that it can tell whether it did."""
    marked = (node for node in all_nodes(model) if NAMESPACE in node.attributes)
    marks = [
        (n.op_identifier(), n.attributes[NAMESPACE].value, n.attributes.get_string(VERSION)) for n in marked
    ]
    return marks, [(function.identifier(), is_pinned(function)) for function in model.functions.values()]
