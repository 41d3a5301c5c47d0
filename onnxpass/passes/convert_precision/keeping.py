"""The entries of `keep`: op types, modules, `MODULE:Op` and names of nodes."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxpass.analysis.graphs import all_nodes
from onnxpass.analysis.modules import module_tree
from onnxpass.analysis.ops import MOVES, is_standard_op
from onnxpass.analysis.scopes import Scope, absolute_scope, scope_of
from onnxpass.analysis.selectors import matching_paths
from onnxpass.errors import InputError, did_you_mean
from onnxpass.rewrite.instances import label_nodes


def kept_nodes(model: ir.Model, entries: Sequence[str]) -> set[ir.Node]:
    """The nodes that the entries name. A body gets a copy if only some of its calls are named."""
    if not entries:
        return set()
    root, nodes = (
        module_tree(model),
        [n for n in all_nodes(model) if n.op_identifier() not in model.functions],
    )
    op_types, names = {node.op_type.lower() for node in nodes}, {node.name for node in nodes}
    everywhere, by_path, named = set[str](), defaultdict[str, set[str]](set), set[str | None]()
    for entry in entries:
        pattern, colon, op_type = (part.strip() for part in entry.rpartition(":"))
        if entry.lower() in op_types and not any(module.path == entry for module in root.walk()):
            everywhere.add(entry.lower())
        elif entry in names and not any(module.path == entry for module in root.walk()):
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
        return "" in asked or node.op_type.lower() in asked or node.name in named or None

    return set(label_nodes(model, label))


class Entries:
    """Words nodes as entries: a module without others inside as a whole, and of another only the op."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._leaves = {module.path for module in module_tree(model).walk() if not module.children}

    def naming(self, scope: Scope, op_type: str, name: str | None) -> str:
        if len(scope) < 2:
            return name or op_type
        return scope[-1].path if scope[-1].path in self._leaves else f"{scope[-1].path}:{op_type}"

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
                    yield self.naming(scope, node.op_type, node.name)
