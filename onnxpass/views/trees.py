"""Module trees with a row of numbers for each module, and folding their repeats."""

import dataclasses
import operator
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from onnxpass.graph.scopes import without_indices

# Joins one column's numbers of the modules that are folded into one, as `sum` or `max` does.
Combine = Callable[[Iterable[float]], float]
# A module stands out if it costs so many times as much as its usual sibling, and this share of the whole.
_OUTLIER_FACTOR = 2
_LEAST_OUTLIER_SHARE = 0.02


@dataclasses.dataclass
class Branch:
    """One module, or `count` that repeat.

    Attributes:
        values: A number for each column, or None where it is unknown.
        details: Lines of text about it.
    """

    path: str
    class_name: str
    values: list[float | None]
    children: list["Branch"] = dataclasses.field(default_factory=list)
    details: list[str] = dataclasses.field(default_factory=list)
    count: int = 1

    def name_under(self, parent: "Branch") -> str:
        return self.path.removeprefix(f"{parent.path}.")


def folded(root: Branch, columns: Sequence[Combine]) -> Branch:
    """Merge the siblings of one class whose names differ only in their indices, and so on below them.

    One that costs far more than the others keeps its own row.
    """
    return _Folder(root, columns).merged([root], root.path)


class _Folder:
    def __init__(self, root: Branch, columns: Sequence[Combine]) -> None:
        self._columns = columns
        self._least_outliers = [_LEAST_OUTLIER_SHARE * (value or 0) for value in root.values]

    def merged(self, repeats: Sequence[Branch], path: str) -> Branch:
        children = []
        for group in self._groups(repeats):
            members = [child for each in group.values() for child in each]
            name = span(list(group))
            is_inside = members[0].path not in group
            children.append(self.merged(members, f"{path}.{name}" if is_inside else name))
        first = repeats[0]
        details = [f"{first.path}: {line}" for line in first.details] if repeats[1:] else first.details
        return Branch(path, first.class_name, self._totals(repeats), children, details, len(repeats))

    def _totals(self, repeats: Sequence[Branch]) -> list[float | None]:
        columns = zip(self._columns, zip(*(each.values for each in repeats), strict=True), strict=True)
        return [combined(combine, numbers) for combine, numbers in columns]

    def _groups(self, parents: Sequence[Branch]) -> Iterator[dict[str, list[Branch]]]:
        """Yield the parents' children that share a row, by their names."""
        groups: dict[tuple[str, str], dict[str, list[Branch]]] = {}
        for parent in parents:
            for child in parent.children:
                name = child.name_under(parent)
                groups.setdefault((without_indices(name), child.class_name), {}).setdefault(name, []).append(
                    child
                )
        for group in groups.values():
            outliers = [{name: group.pop(name)} for name in self._outliers(group)]
            yield from filter(None, (group, *outliers))

    def _outliers(self, group: Mapping[str, Sequence[Branch]]) -> list[str]:
        costs = {name: [total or 0 for total in self._totals(each)] for name, each in group.items()}
        usual = map(statistics.median_low, zip(*costs.values(), strict=True))
        limits = [
            max(_OUTLIER_FACTOR * cost, least)
            for cost, least in zip(usual, self._least_outliers, strict=True)
        ]
        return [name for name, own in costs.items() if any(map(operator.gt, own, limits))]


def combined(combine: Combine, numbers: Iterable[float | None]) -> float | None:
    known = [number for number in numbers if number is not None]
    return combine(known) if known else None


def span(names: Sequence[str]) -> str:
    """Merge names that differ only in their indices: `layers.0-31` for `layers.0` to `layers.31`."""
    columns = zip(*(name.split(".") for name in names), strict=False)
    return ".".join(_indices(list(dict.fromkeys(column))) for column in columns)


def _indices(words: list[str]) -> str:
    if len(words) == 1 or not all(word.isdecimal() and len(word) < 19 for word in words):
        return ",".join(words)
    runs: list[list[int]] = []
    for number in sorted(map(int, words)):
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
