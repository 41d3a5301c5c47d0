"""The output of `onnxpass diff`."""

from collections.abc import Hashable, Sequence

from rich.console import Console

from onnxpass.graph.scopes import without_indices
from onnxpass.inspection.diff.report import Change, Diff
from onnxpass.views.output import count, plain, show_line, table
from onnxpass.views.trees import span

HEADINGS = ("Module", "Change", "First", "Second", "Distance")
_INTERFACE = ("input", "output", "opset")


def show_diff(console: Console, diff: Diff) -> None:
    if diff:
        changes = table(*HEADINGS, numbers=HEADINGS[-1:])
        styles = ("", "", "red", "green", "")
        for row in folded_rows(diff):
            changes.add_row(*map(plain, row, styles))
        console.print(changes, "")
    show_line(console, *(("different", "bold red") if diff else ("same", "bold green")), diff_summary(diff))


def diff_summary(diff: Diff) -> str:
    if not diff:
        return "the models have the same inputs, outputs, ops and weights"
    modules = {change.module for change in diff.changes}
    return f"{count(len(diff.changes), 'change')} in {count(len(modules), 'module')}"


def folded_rows(diff: Diff) -> list[list[str]]:
    """Return the table's rows. Changes that differ only in their layers share one."""
    groups: dict[Hashable, list[Change]] = {}
    for change in diff.changes:
        key = without_indices(change.module), change.kind, without_indices(change.subject)
        groups.setdefault((*key, change.first, change.second), []).append(change)
    return list(map(change_row, groups.values()))


def change_row(changes: Sequence[Change]) -> list[str]:
    first = changes[0]
    modules = "" if first.kind in _INTERFACE else span([change.module for change in changes]) or "(root)"
    subject = span([change.subject for change in changes])
    what = subject if first.kind == subject else f"{first.kind} {subject}"
    if first.kind in ("weight", "constant", "wiring") and first.kind != subject:
        what = f"{first.kind} at {subject}"
    distances = [change.distance for change in changes if change.distance is not None]
    ends = dict.fromkeys(f"{end(distances):.1e}" for end in (min, max)) if distances else ()
    return [modules, what, first.first or "-", first.second or "-", " to ".join(ends)]
