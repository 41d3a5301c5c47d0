"""The modules that selectors name, ready to be asked for their inputs and outputs."""

from collections import Counter
from collections.abc import Iterable

import onnx_ir as ir

from onnxpass.analysis.modules import Module, ModuleIndex
from onnxpass.analysis.selectors import find, outermost


def selected_modules(model: ir.Model, selectors: Iterable[str]) -> list[Module]:
    """The outermost matches, each with its edge in the graph that holds most of it.

    The first layer also owns what was hoisted out of its shared body, such as a mask or a constant.
    """
    index = ModuleIndex(model)
    modules = outermost(
        index.root, {module for selector in selectors for module in find(index.root, selector)}
    )
    for module in modules:
        counts = Counter(node.graph for node in module.nodes)
        index.sites[module] = dict.fromkeys(sorted(index.sites[module], key=lambda site: -counts[site[0]]))
    return modules
