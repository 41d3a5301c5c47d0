"""The names that are taken, for a step that makes values and nodes."""

import functools
from collections import Counter

import onnx_ir as ir

from onnxpass.analysis.graphs import nested_nodes, nested_values
from onnxpass.rewrite.editing import Names


class NameTable:
    """The names under one root. Most rounds make no new ones, so they are collected on demand."""

    def __init__(self, root: ir.Graph) -> None:
        self._root = root

    @functools.cached_property
    def counts(self) -> Counter[str | None]:
        values = set(nested_values(self._root))
        return Counter(value.name for value in values)

    @functools.cached_property
    def of_values(self) -> Names:
        return Names(self.counts)

    @functools.cached_property
    def of_nodes(self) -> Names:
        return Names(node.name for node in nested_nodes(self._root))
