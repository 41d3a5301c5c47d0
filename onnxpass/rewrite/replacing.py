"""Replacing values by others that are computed from them.

    y = Mlp(x); z = Add(x, y)     with Clip(y) for y, becomes     y = Mlp(x); c = Clip(y); z = Add(x, c)

Every consumer of `y` moves to `c`, except the new nodes that compute `c`.
"""

from collections.abc import Sequence

import onnx_ir as ir

from onnxpass.rewrite.editor import Editor


def new_uses(
    editor: Editor, old: Sequence[ir.Value], new: Sequence[ir.Value]
) -> list[tuple[ir.Node, int, ir.Value]]:
    """Return where the nodes just created for the new values consume an old one: node, index and value."""
    replaced = set(old)
    needed = set(new)
    uses = []
    for node in reversed(editor.added):
        if not needed.isdisjoint(node.outputs):
            needed.update(filter(None, node.inputs))
            uses += [(node, index, v) for index, v in enumerate(node.inputs) if v and v in replaced]
    return uses


def replace_together(editor: Editor, old: Sequence[ir.Value], new: Sequence[ir.Value]) -> bool:
    """Replace all the values at once, so that they may also change places."""
    pairs = {
        before: editor.op("Identity", after) if after in old else after
        for before, after in zip(old, new, strict=True)
        if before is not after
    }
    kept = new_uses(editor, old, list(pairs.values()))
    outputs = [value for value in pairs if value.is_graph_output()]
    for before, after in pairs.items():
        editor.replace_value(before, after)
    for value in outputs:  # Its name has gone to the new output.
        value.name = editor.fresh_name(value.name or "")
    for node, index, value in kept:
        editor.rewiring.set_input(node, index, value)
    editor.pruner.release(old)
    return True
