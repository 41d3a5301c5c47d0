"""The entries of `keep`: op types, modules, `MODULE:Op` and names of nodes."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean
from onnxpass.graph.scopes import Scope, absolute_scope, scope_of, without_indices
from onnxpass.graph.walking import all_nodes
from onnxpass.measure.run.subject import NAME_IN_FUNCTION
from onnxpass.modules.selectors import matching_paths
from onnxpass.modules.tree import module_tree
from onnxpass.ops.traits import MOVES, PRODUCTS, is_standard_op
from onnxpass.rewrite.functions.splitting import label_nodes


def kept_nodes(model: ir.Model, entries: Sequence[str]) -> set[ir.Node]:
    """The nodes that the entries name. A body gets a copy if only some of its calls are named."""
    if not entries:
        return set()
    root, nodes = (
        module_tree(model),
        [n for n in all_nodes(model) if n.op_identifier() not in model.functions],
    )
    op_types, names = (
        {node.op_type.lower() for node in nodes},
        {name for node in nodes for name in _names_of(node)},
    )
    module_paths = {module.path for module in root.walk()}
    everywhere, by_path, named = set[str](), defaultdict[str, set[str]](set), set[str]()
    for entry in entries:
        pattern, colon, op_type = (part.strip() for part in entry.rpartition(":"))
        if entry.lower() in op_types and entry not in module_paths:
            everywhere.add(entry.lower())
        elif entry in names and entry not in module_paths:
            named.add(entry)
        elif colon and op_type.lower() not in op_types and not is_standard_op("", op_type):
            hint = did_you_mean(op_type, sorted({node.op_type for node in nodes}))
            raise InputError(f"in {entry!r}, {op_type!r} is no op type{hint}")
        else:
            try:
                paths = matching_paths(root, [pattern if colon else entry])
            except InputError:
                if is_standard_op("", entry):  # This model has none.
                    continue
                if hint := did_you_mean(entry, sorted({node.op_type for node in nodes})):
                    raise InputError(f"{entry!r} is no module and no op type{hint}") from None
                raise
            for path in paths:
                by_path[path].add(op_type.lower() if colon else "")

    def label(node: ir.Node, scope: Scope) -> bool | None:
        asked = everywhere.union(*(by_path.get(frame.path, ()) for frame in scope))
        return "" in asked or node.op_type.lower() in asked or not named.isdisjoint(_names_of(node)) or None

    return set(label_nodes(model, label))


def _names_of(node: ir.Node) -> list[str]:
    """Return the node's name or, if it has none, those of its results."""
    return [node.name] if node.name else [value.name for value in node.outputs if value.name]


class Entries:
    """Builds entries of `keep`: `path` for a module without children, else `path:Op`, or a node's name."""

    def __init__(self, model: ir.Model) -> None:
        modules = list(module_tree(model).walk())
        self._model, self._leaves = model, {module.path for module in modules if not module.children}
        self._paths = {module.path for module in modules}
        self._names = {name for node in all_nodes(model) for name in _names_of(node)}

    def naming(self, scope: Scope, node: ir.Node) -> str:
        path = scope[-1].path if len(scope) > 1 else ""
        if _is_plain(path):
            return path if path in self._leaves else f"{path}:{node.op_type}"
        name = node.metadata_props.get(NAME_IN_FUNCTION, next(iter(_names_of(node)), ""))
        is_usable = (
            name in self._names and name not in self._paths and "," not in name and name == name.strip()
        )
        return name if is_usable else node.op_type

    def naming_all(
        self, nodes: Sequence[ir.Node], kept: Container[ir.Node], shared: Container[ir.Node]
    ) -> list[str]:
        """Return the entries for those nodes of a flattened model that are `kept`, with `*` for layers.

        A cheap op that is kept in several layers, such as a residual sum, is kept in all, which stay alike.
        So are the `shared` nodes, whose body cannot be split.
        """
        groups: dict[str, list[ir.Node]] = defaultdict(list)
        for node in nodes:
            groups[self._pattern(node)].append(node)
        entries: list[str] = []
        for pattern, members in groups.items():
            found = [node for node in members if node in kept]
            own = list(dict.fromkeys(self.naming(scope_of(node), node) for node in found))
            if any(node in shared for node in found):
                entries += (self.naming((), node) for node in found)
            elif len(own) > 1 and (len(found) == len(members) or not _may_have_a_matrix(found[0])):
                entries.append(pattern)
            else:
                entries += own
        return list(dict.fromkeys(entries))

    def _pattern(self, node: ir.Node) -> str:
        """Return the node's entry, with `*` for the indices in its module's path."""
        scope = scope_of(node)
        entry, path = self.naming(scope, node), scope[-1].path if len(scope) > 1 else ""
        return without_indices(path) + entry.removeprefix(path) if _is_plain(path) else entry

    def reading(self, value: ir.Value) -> list[str]:
        """For the ops that compute with a value of the main graph, in the calls that it is passed to."""
        return list(dict.fromkeys(self._reading([value], None, set())))

    def _reading(
        self, values: Iterable[ir.Value], call: Scope | None, seen: set[tuple[ir.Value, Scope | None]]
    ) -> Iterator[str]:
        pending = list(values)
        for value in pending:
            if (value, call) in seen:
                continue
            seen.add((value, call))
            for node, index in value.uses():
                scope = scope_of(node) if call is None else absolute_scope(scope_of(node), call)
                if (function := self._model.functions.get(node.op_identifier())) is not None:
                    yield from self._reading(function.inputs[index : index + 1], scope, seen)
                elif node.op_type in (*MOVES, "DequantizeLinear"):
                    pending += node.outputs
                else:
                    yield self.naming(scope, node)


def _is_plain(path: str) -> bool:
    """Whether a selector of this text means just this path."""
    return re.fullmatch(r"[\w./-]+", path) is not None


def _may_have_a_matrix(node: ir.Node) -> bool:
    return node.op_type in PRODUCTS or node.op_type in ("Gather", "GatherBlockQuantized", "MatMulNBits")
