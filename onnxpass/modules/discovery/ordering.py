"""A topological order that depends on the wiring alone, and in which each layer's nodes stand together.

It is the post-order of the post-dominator tree: a node comes right after all that only it needs. What several
layers read, such as a mask, is post-dominated by the last of them, and so comes before the first.

    in the file:  norm0  mask  attend0  norm1  add0  attend1  add1
    reordered:    mask | norm0  attend0  add0 | norm1  attend1  add1

Where two trunks cross in each layer, neither post-dominates the other. The pieces are then siblings in the
tree, and are sorted by their depth, with shared work first.

Nodes are numbers here, in a topological order, and `sources[node]` are the nodes that it reads.
"""

from collections.abc import Sequence

# Two consumers with one label are in different layers if their depths differ by this much...
_DEPTHS_APART = 8
# ...or their distances from the outputs differ by this share of the longest path.
_HEIGHTS_APART = 0.2
_SHARED, _FROM_SHARED, _TRUNK = range(3)


def layer_order(sources: Sequence[Sequence[int]], labels: Sequence[int], inputs: set[int]) -> list[int]:
    """Return the nodes in an order that keeps each layer together. `inputs` stand for the graph's inputs."""
    end = len(sources)
    consumers: list[list[int]] = [[] for _ in sources]
    for node, read in enumerate(sources):
        for source in dict.fromkeys(read):
            consumers[source].append(node)
    parents = _post_dominators(consumers)
    sizes = [1] * (end + 1)  # Of each node's subtree.
    private = [0] * (end + 1)  # The part of it under children that have one consumer.
    children: list[list[int]] = [[] for _ in sizes]
    for node, parent in enumerate(parents):
        sizes[parent] += sizes[node]
        private[parent] += sizes[node] * (len(consumers[node]) == 1)
        children[parent].append(node)
    depths = _depths(sources, _stages(sources, consumers, labels, inputs))

    def rank(node: int) -> tuple[int, ...]:
        if len(consumers[node]) != 1:
            return 0, *depths[node], sizes[node], labels[node]
        # No sibling needs it. One that outweighs all the others may hold the layers before.
        return 1, 3 * sizes[node] < 2 * private[parents[node]], sizes[node], labels[node]

    order = [0] * (end + 1)
    starts = [0] * (end + 1)
    for node in range(end, -1, -1):
        position = starts[node]
        for child in sorted(children[node], key=rank) if len(children[node]) > 1 else children[node]:
            starts[child] = position
            position += sizes[child]
        order[position] = node
    return order[:-1]


def _post_dominators(consumers: Sequence[Sequence[int]]) -> list[int]:
    """Return each node's immediate post-dominator, or the number of nodes if it has none.

    An output that is also read, such as a layer's cache, is not the end of a path.
    """
    end = len(consumers)
    parents = [end] * (end + 1)
    jumps = [end] * (end + 1)
    depths = [0] * (end + 1)
    for node in range(end - 1, -1, -1):
        parent = consumers[node][0] if consumers[node] else end
        for other in consumers[node][1:]:
            while parent != other:
                if parent > other:
                    parent, other = other, parent
                parent = jumps[parent] if jumps[parent] <= other else parents[parent]
        # Skew-binary jump pointers, which make a climb logarithmic.
        above = jumps[parent]
        is_even = depths[parent] - depths[above] == depths[above] - depths[jumps[above]]
        parents[node] = parent
        depths[node] = depths[parent] + 1
        jumps[node] = jumps[above] if is_even else parent
    return parents[:-1]


def _stages(
    sources: Sequence[Sequence[int]],
    consumers: Sequence[Sequence[int]],
    labels: Sequence[int],
    inputs: set[int],
) -> list[int]:
    """Classify each node: it leads to what several layers read, follows from that alone, or is the trunk."""
    stages = [_TRUNK] * len(sources)
    depths = [depth for _, depth in _depths(sources, stages)]
    heights = [0] * len(sources)
    for node in reversed(range(len(sources))):
        for source in sources[node]:
            if heights[source] <= heights[node]:
                heights[source] = heights[node] + 1
    far = max(_HEIGHTS_APART * max(heights, default=0), _DEPTHS_APART)

    def is_shared(node: int) -> bool:
        first: dict[int, int] = {}
        pairs = ((consumer, first.setdefault(labels[consumer], consumer)) for consumer in consumers[node])
        return any(
            abs(depths[a] - depths[b]) >= _DEPTHS_APART or abs(heights[a] - heights[b]) >= far
            for a, b in pairs
        )

    for node in reversed(range(len(sources))):
        if stages[node] == _SHARED or (len(consumers[node]) > 1 and is_shared(node)):
            for each in (node, *sources[node]):
                stages[each] = _SHARED
    for node, read in enumerate(sources):
        if stages[node] == _TRUNK and node not in inputs and _TRUNK not in map(stages.__getitem__, read):
            stages[node] = _FROM_SHARED
    return stages


def _depths(sources: Sequence[Sequence[int]], stages: Sequence[int]) -> list[tuple[int, int]]:
    """Return each node's stage, and the length of the longest path to it within that stage."""
    depths: list[tuple[int, int]] = []
    for stage, read in zip(stages, sources, strict=True):
        deepest = (stage, 0)
        for source in read:
            if depths[source] > deepest:
                deepest = depths[source]
        depths.append((stage, deepest[1] + 1))
    return depths
