"""The repeated blocks of a model, from its structure alone."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxpass.graph.roles import Role, Roles
from onnxpass.graph.walking import nested_nodes, operands, subgraphs
from onnxpass.modules.discovery.joining import join_segments
from onnxpass.modules.discovery.line import Line
from onnxpass.modules.discovery.segments import LEAST_NODES, SHARE_IF_LIGHT, find_segments, holds_a_product

_LEAST_SAVED = 4
# A short run of ops can recur by chance, so it must save this share of the model.
_SHORT, _SHARE_IF_SHORT = 12, 0.01

Block = list[ir.Node]


def repeated_structure(
    model: ir.Model, roles: Roles, is_open: Callable[[ir.Node], bool]
) -> list[tuple[int, Block]]:
    """The blocks among the open nodes, in running order, each with the number of its kind."""
    line = Line(model, roles, is_open)
    kinds: dict[int, dict[int, Block]] = {}
    for start, stop, kind in join_segments(find_segments(line), line):
        kinds.setdefault(kind, {})[start] = [node for node in line.nodes[start:stop] if node is not None]

    readers: dict[ir.Node | None, list[ir.Node]] = {}
    for node in (node for graph in (line.graphs if kinds else ()) for node in graph):
        for value in operands(node):
            if value is not None:
                readers.setdefault(value.producer(), []).append(node)
    owners: dict[ir.Node, int] = {}
    found: dict[int, tuple[int, Block]] = {}
    for kind, blocks in sorted(kinds.items(), key=lambda item: -len(next(iter(item[1].values())))):
        blocks = {start: block for start, block in blocks.items() if owners.keys().isdisjoint(block)}
        if blocks and _is_worthwhile(list(blocks.values()), len(line.nodes)):
            owners.update((node, start) for start, block in blocks.items() for node in block)
            _add_side_work(blocks, line, owners, readers, roles, is_open)
            found.update((start, (kind, block)) for start, block in blocks.items())

    for node in (node for graph in (line.graphs if found else ()) for node in reversed(graph)):
        if roles.of_node(node) is Role.SIZE or node.op_type == "Constant":
            served = {owners.get(reader) for reader in readers.get(node, ())}
            if len(served) == 1 and (start_of_block := served.pop()) is not None:
                owners[node] = start_of_block
                found[start_of_block][1].append(node)
    return [found[start] for start in sorted(found)]


def _is_worthwhile(blocks: Sequence[Block], total: int) -> bool:
    inner = [each for node in blocks[0] for graph in subgraphs(node) for each in nested_nodes(graph)]
    size = len(blocks[0]) + len(inner)
    share = _SHARE_IF_SHORT if size < _SHORT else 0
    least = total * (share if any(map(holds_a_product, blocks[0])) else SHARE_IF_LIGHT)
    return size >= LEAST_NODES and (len(blocks) - 1) * size - len(blocks) >= max(least, _LEAST_SAVED)


def _add_side_work(
    blocks: dict[int, Block],
    line: Line,
    owners: dict[ir.Node, int],
    readers: dict[ir.Node | None, list[ir.Node]],
    roles: Roles,
    is_open: Callable[[ir.Node], bool],
) -> None:
    """Grow the blocks of one kind backwards in lockstep, by what each alone reads, apart from its trunk.

    That is the preparation of weights, and branches that were lined up early, such as a layer's modulation.
    """
    trunk = {line.nodes[start - 1] for start in blocks}

    def is_private(node: ir.Node | None, start: int) -> bool:
        if node is None or node in owners or node.op_type == "Constant" or not is_open(node):
            return False
        others = (reader for reader in readers[node] if owners.get(reader) != start)
        is_work = roles.of_node(node) is not Role.SIZE and node.graph is blocks[start][0].graph
        return is_work and all(roles.of_node(reader) is Role.SIZE for reader in others)

    rows = list(zip(*blocks.values(), strict=True))
    for row in rows:
        for index in range(len(row[0].inputs)):
            makers = []
            for start, reader in zip(blocks, row, strict=True):
                value = reader.inputs[index]
                if value is None or (maker := value.producer()) is None or not is_private(maker, start):
                    break
                makers.append(maker)
            is_branch = len(makers) == len(row) and 2 * len(trunk.intersection(makers)) <= len(row)
            if is_branch and len(set(map(line.letter, makers))) == 1:
                rows.append(tuple(makers))
                for start, maker in zip(blocks, makers, strict=True):
                    owners[maker] = start
                    blocks[start].append(maker)
