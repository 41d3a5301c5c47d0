"""Replacing calls by their bodies, with each instance's own module paths."""

import collections
import fnmatch
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean
from onnxpass.graph.copying import Copier
from onnxpass.graph.editing import detach, replace_values, successor_of
from onnxpass.graph.names import Names, without_number
from onnxpass.graph.scopes import SCOPE_KEYS, Scope, absolute_scope, scope_of, set_scope
from onnxpass.graph.walking import all_nodes, graphs_in, nested_graphs, root_graphs
from onnxpass.rewrite.functions.defaults import Defaults
from onnxpass.rewrite.functions.value_info import ValueInfo, sure_declarations


def inline(model: ir.Model, chosen: Sequence[ir.Function]) -> dict[str, int]:
    """Inline and remove these functions of a sorted model with one opset, and count their calls."""
    inliner = _Inliner(model, chosen)
    for function in chosen:
        del model.functions[function.identifier()]
    for root in root_graphs(model):
        inliner.inline_into(root)
    inliner.defaults.finish()
    used = {node.domain for node in all_nodes(model)} | {f.domain for f in model.functions.values()}
    for domain in {function.domain for function in chosen} - used - {""}:
        for imports in (model.opset_imports, *(f.opset_imports for f in model.functions.values())):
            imports.pop(domain, None)
    return dict(inliner.counts)


def find_functions(model: ir.Model, patterns: Sequence[str]) -> list[ir.Function]:
    """Return the functions that the patterns name: exactly (`Name_1` counts too), by suffix or by glob."""
    functions = list(model.functions.values())
    found = set()
    for pattern in patterns:
        matches = _matching(functions, pattern)
        if not matches:
            known = ", ".join(function.name for function in functions[:8]) or "none"
            hint = did_you_mean(pattern, (function.name for function in functions))
            raise InputError(f"no function matches {pattern!r} (the model has {known}){hint}")
        found.update(matches)
    return [function for function in functions if function in found]


def _matching(functions: Sequence[ir.Function], pattern: str) -> list[ir.Function]:
    names = {f: (f.name, f"{f.domain}.{f.name}") for f in functions}
    exact = [f for f in functions if pattern in (*names[f], *map(without_number, names[f]))]
    globs = (f"*{pattern}", f"*{pattern}[._][0-9]")
    return exact or [f for f in functions if any(fnmatch.fnmatchcase(names[f][1], g) for g in globs)]


class _Inliner:
    def __init__(self, model: ir.Model, chosen: Sequence[ir.Function]) -> None:
        self.model = model
        self.functions = {function.identifier(): function for function in chosen}
        self.value_names = Names.of_values(model)
        self.node_names = Names(node.name for node in all_nodes(model))
        self.counts: collections.Counter[str] = collections.Counter()
        self.declarations = sure_declarations(model, chosen)
        self.defaults = Defaults(model)
        self._origins: dict[ir.Node, tuple[Scope, dict[str, str]]] = {}

    def origin_of(self, node: ir.Node) -> tuple[Scope, dict[str, str]]:
        """Return the scope of a body's node, and its other metadata. They are read once for all calls."""
        if node not in self._origins:
            others = {key: text for key, text in node.metadata_props.items() if key not in SCOPE_KEYS}
            self._origins[node] = scope_of(node), others
        return self._origins[node]

    def inline_into(self, root: ir.Graph) -> None:
        # Both loops also reach what is inserted, so calls inside a body are inlined in their turn.
        for graph in nested_graphs(root):
            replacements: dict[ir.Value, ir.Value] = {}
            calls = []
            for node in graph:
                if (function := self.functions.get(node.op_identifier())) is not None:
                    graph.insert_after(node, list(_Expansion(self, function, node, root).nodes(replacements)))
                    calls.append(node)
                    self.counts[function.name] += 1
                    for domain, version in function.opset_imports.items():
                        root.opset_imports.setdefault(domain, version)
                        self.model.opset_imports.setdefault(domain, version)
            detach(calls)
            for old in reversed(replacements):  # A result may be that of an inner call, replaced later.
                replacements[old] = replacements.get(replacements[old], replacements[old])
            replace_values(graph, replacements)
            graph.remove(calls)


class _Expansion(Copier):
    """One call's copy of a body."""

    def __init__(self, inliner: _Inliner, function: ir.Function, call: ir.Node, root: ir.Graph) -> None:
        super().__init__()
        self._inliner = inliner
        self._function = function
        self._call = call
        self._root = root
        self._scope = scope_of(call)
        self._scopes: dict[Scope, Scope] = {}
        self._prefix = call.name or function.name
        self.copies = dict.fromkeys(function.inputs) | dict(zip(function.inputs, call.inputs, strict=False))

    def nodes(self, replacements: dict[ir.Value, ir.Value]) -> Iterator[ir.Node]:
        """Yield the copied nodes, and add to `replacements` what stands for each output of the call."""
        made = [self.copy_node(node) for node in self._function]
        yield from made
        free = {value for node in made for value in node.outputs}
        for formal, actual in zip(self._function.outputs, self._call.outputs, strict=False):
            if not actual.name:
                continue
            result = self.copies[formal]
            if result in free and result is not None:
                free.remove(result)
                result.name, result.doc_string = actual.name, actual.doc_string
                result.metadata_props.update(actual.metadata_props)
                if actual.type is not None or actual.is_graph_output():
                    result.type, result.shape = actual.type, actual.shape
            else:  # The body returns an input, or one value twice.
                identity = ir.Node("", "Identity", [result], outputs=[successor_of(actual)])
                self.annotate(identity, identity)
                result = identity.outputs[0]
                yield identity
            replacements[actual] = result

    def name_for(self, value: ir.Value) -> str:
        return self._inliner.value_names.fresh(f"{self._prefix}.{value.name}")

    def declaration_for(self, value: ir.Value) -> ValueInfo:
        return self._inliner.declarations.get(value) or ValueInfo(value.type, value.shape)

    def annotate(self, copy: ir.Node, node: ir.Node) -> None:
        local, metadata = self._inliner.origin_of(node)
        if local not in self._scopes:
            self._scopes[local] = absolute_scope(local, self._scope)
        copy.name = self._inliner.node_names.fresh(f"{self._prefix}.{node.name or node.op_type}")
        copy.metadata_props.update(metadata)
        set_scope(copy, self._scopes[local])

    def copy_attribute(self, attribute: ir.Attr) -> ir.Attr | None:
        if attribute.ref_attr_name is None:
            return super().copy_attribute(attribute)
        given = self._call.attributes.get(attribute.ref_attr_name)
        default = self._function.attributes.get(attribute.ref_attr_name)
        if given is None:
            given = default
        if given is None or (given.value is None and not given.is_ref()):
            return None
        if graphs_in(given):
            raise InputError(
                f"function {self._function.name!r} takes a graph as an attribute, and cannot be inlined"
            )
        if given.ref_attr_name is not None and default is not None and default.value is not None:
            name = self._inliner.defaults.reference(self._root, given.ref_attr_name, default)
            return ir.RefAttr(attribute.name, name, given.type)
        return ir.Attr(attribute.name, given.type, given.value, given.ref_attr_name)
