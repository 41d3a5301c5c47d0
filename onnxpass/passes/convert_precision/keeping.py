"""Reading and writing the entries of the option `keep`: op types, modules, `MODULE:Op` and node names."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.errors import InputError, did_you_mean
from onnxpass.graph.scopes import Scope, absolute_scope, scope_of, without_indices
from onnxpass.graph.walking import all_nodes
from onnxpass.measure.run.flattening import NAME_IN_FUNCTION
from onnxpass.modules.selectors import matching_paths
from onnxpass.modules.tree import module_tree
from onnxpass.ops.traits import MOVES, PRODUCTS, is_standard_op
from onnxpass.rewrite.functions.splitting import label_nodes


def kept_nodes(model: ir.Model, entries: Sequence[str]) -> set[ir.Node]:
    """Return the nodes that the entries name. A body is copied if only some of its calls are named."""
    if not entries:
        return set()
    selection = _KeepSelection(model)
    for entry in entries:
        selection.add(entry)
    return set(label_nodes(model, lambda node, scope: selection.includes(node, scope) or None))


class _KeepSelection:
    """The nodes that some entries name. Op types are compared in lower case."""

    def __init__(self, model: ir.Model) -> None:
        nodes = [node for node in all_nodes(model) if node.op_identifier() not in model.functions]
        self._root = module_tree(model)
        self._paths = {module.path for module in self._root.walk()}
        self._op_types = {node.op_type.lower(): node.op_type for node in nodes}
        self._names = {name for node in nodes for name in _names_of(node)}
        self._kept_op_types: set[str] = set()
        self._kept_names: set[str] = set()
        # For each module, the op types that are kept in it. The empty text stands for all.
        self._kept_by_path: dict[str, set[str]] = defaultdict(set)

    def add(self, entry: str) -> None:
        """Add what an entry names. A module's path wins over an op type, and that over a node's name."""
        pattern, colon, op_type = (part.strip() for part in entry.rpartition(":"))
        if entry.lower() in self._op_types and entry not in self._paths:
            self._kept_op_types.add(entry.lower())
        elif entry in self._names and entry not in self._paths:
            self._kept_names.add(entry)
        elif colon and op_type.lower() not in self._op_types and not is_standard_op("", op_type):
            raise InputError(f"in {entry!r}, {op_type!r} is no op type{self._op_type_hint(op_type)}")
        else:
            for path in self._matching_paths(pattern if colon else entry, entry):
                self._kept_by_path[path].add(op_type.lower() if colon else "")

    def includes(self, node: ir.Node, scope: Scope) -> bool:
        kept = self._kept_op_types.union(*(self._kept_by_path.get(frame.path, ()) for frame in scope))
        return "" in kept or node.op_type.lower() in kept or not self._kept_names.isdisjoint(_names_of(node))

    def _matching_paths(self, pattern: str, entry: str) -> Iterable[str]:
        try:
            return matching_paths(self._root, [pattern])
        except InputError:
            if is_standard_op("", entry):  # An op type that this model does not use.
                return ()
            if hint := self._op_type_hint(entry):
                raise InputError(f"{entry!r} is no module and no op type{hint}") from None
            raise

    def _op_type_hint(self, word: str) -> str:
        return did_you_mean(word, sorted(self._op_types.values()))


def _names_of(node: ir.Node) -> list[str]:
    """Return the node's name or, if it has none, those of its results."""
    return [node.name] if node.name else [value.name for value in node.outputs if value.name]


class KeepEntries:
    """Builds entries of `keep`: `path` for a module without children, else `path:Op`, or a node's name."""

    def __init__(self, model: ir.Model) -> None:
        modules = list(module_tree(model).walk())
        self._model = model
        self._leaves = {module.path for module in modules if not module.children}
        self._paths = {module.path for module in modules}
        self._names = {name for node in all_nodes(model) for name in _names_of(node)}

    def for_node(self, scope: Scope, node: ir.Node) -> str:
        """Return the entry for one node: by its module's path, else by its name, else by its op type."""
        path = scope[-1].path if len(scope) > 1 else ""
        if _is_plain(path):
            return path if path in self._leaves else f"{path}:{node.op_type}"
        name = node.metadata_props.get(NAME_IN_FUNCTION, next(iter(_names_of(node)), ""))
        is_usable = (
            name in self._names and name not in self._paths and "," not in name and name == name.strip()
        )
        return name if is_usable else node.op_type

    def for_nodes(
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
            own = list(dict.fromkeys(self.for_node(scope_of(node), node) for node in found))
            if any(node in shared for node in found):
                entries += (self.for_node((), node) for node in found)
            elif len(own) > 1 and (len(found) == len(members) or not _may_have_a_matrix(found[0])):
                entries.append(pattern)
            else:
                entries += own
        return list(dict.fromkeys(entries))

    def _pattern(self, node: ir.Node) -> str:
        """Return the node's entry, with `*` for the indices in its module's path."""
        scope = scope_of(node)
        entry = self.for_node(scope, node)
        path = scope[-1].path if len(scope) > 1 else ""
        return without_indices(path) + entry.removeprefix(path) if _is_plain(path) else entry

    def for_consumers_of(self, value: ir.Value) -> list[str]:
        """Return the entries for the ops that compute with a value of the main graph, also inside calls."""
        return list(dict.fromkeys(self._for_consumers_of([value], None, set())))

    def _for_consumers_of(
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
                    yield from self._for_consumers_of(function.inputs[index : index + 1], scope, seen)
                elif node.op_type in (*MOVES, "DequantizeLinear"):
                    pending += node.outputs
                else:
                    yield self.for_node(scope, node)


def _is_plain(path: str) -> bool:
    """Whether a selector of this text means just this path."""
    return re.fullmatch(r"[\w./-]+", path) is not None


def _may_have_a_matrix(node: ir.Node) -> bool:
    return node.op_type in PRODUCTS or node.op_type in ("Gather", "GatherBlockQuantized", "MatMulNBits")
