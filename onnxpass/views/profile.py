"""The output of `onnxpass profile`."""

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from onnxpass.measure.profile.report import ModuleTime, Profile
from onnxpass.views.output import count, plain, show_line, sizes_text, table
from onnxpass.views.trees import Branch, folded

_MOST_OPS = 12
# A module with less of the time than this is shown without its children, unless --depth asks for them.
_LEAST_SHARE = 0.02


def show_profile(console: Console, names: Sequence[str], result: Profile, depth: int | None) -> None:
    for phase in phases(result):
        models = side_by_side(phase)
        for name, model in zip(names, models, strict=False):
            show_line(console, f"{name}, {model.phase}", "bold", timing_text(model))
        console.print()
        _show_modules(console, models, depth)
        _show_ops(console, models)
        for note in dict.fromkeys(note for model in models for note in model.notes):
            show_line(console, "note", "cyan", note)
        if phase.step:
            console.print()


def phases(result: Profile) -> list[Profile]:
    return [result, result.step] if result.step else [result]


def side_by_side(phase: Profile) -> list[Profile]:
    return [phase, phase.second] if phase.second else [phase]


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.1f} us"


def timing_text(model: Profile) -> str:
    spread = f"{format_seconds(model.fastest_seconds)} to {format_seconds(model.slowest_seconds)}"
    sizes = f" at {sizes_text(model.dims)}" if model.dims else ""
    runs = f"the median of {count(model.runs, 'run')}, {spread}"
    return f"{format_seconds(model.seconds)}{sizes} ({runs})"


def time_tree(models: Sequence[Profile]) -> Branch:
    """Return the modules of all these profiles, with a column of seconds for each."""
    root = _branch([model.modules for model in models])
    lost: list[float | None] = [model.unattributed_seconds or None for model in models]
    if any(lost):
        root.children.append(Branch("(no module)", "", lost))
        root.values = [model.kernel_seconds for model in models]
    return root


def _branch(modules: Sequence[ModuleTime | None]) -> Branch:
    """Join the modules of one path. None stands for a profile that lacks it."""
    children = [{(c.path, c.qualified_name): c for c in m.children} if m else {} for m in modules]
    keys = dict.fromkeys(key for each in children for key in each)
    first = next(filter(None, modules))
    kernels = (
        ", ".join(f"{o.op} {format_seconds(o.seconds)}" for o in m.ops) for m in modules if m and m.ops
    )
    return Branch(
        first.path,
        first.class_name,
        [module.seconds if module else None for module in modules],
        [_branch([each.get(key) for each in children]) for key in keys],
        [f"own kernels: {text}" for text in kernels],
    )


def op_rows(models: Sequence[Profile]) -> tuple[list[str], list[list[str]]]:
    """Return the headings and the rows of the table by op, the slowest first."""
    ops = [{op.op: op for op in model.ops} for model in models]
    slowest = sorted((op for model in models for op in model.ops), key=lambda op: -op.seconds)
    rows = []
    for name in dict.fromkeys(op.op for op in slowest):
        found = [each.get(name) for each in ops]
        calls = " / ".join(f"{op.calls:,}" if op else "-" for op in found)
        rows.append([name, calls, *_figures([op.seconds if op else None for op in found], models)])
    return ["Op", "Calls", *_headings(models)], rows


def _headings(models: Sequence[Profile]) -> list[str]:
    return ["First", "Second", "Second / first"] if models[1:] else ["Time", "Share"]


def _figures(seconds: Sequence[float | None], models: Sequence[Profile]) -> list[str]:
    """Format the times, and then the ratio of two, or the share of one in its whole."""
    times = list(map(format_seconds, seconds))
    if not models[1:]:
        return [*times, f"{(seconds[0] or 0) / (models[0].kernel_seconds or 1):.1%}"]
    first, second = seconds
    return [*times, f"{second / first:.2f}" if first and second else ""]


def _show_modules(console: Console, models: Sequence[Profile], depth: int | None) -> None:
    root = folded(time_tree(models), [sum] * len(models))
    headings = _headings(models)
    modules = table("Module", "Class", *headings, numbers=headings)
    least = _LEAST_SHARE * _cost(root) if depth is None else 0
    for label, branch in _rows(root, plain("(root)"), "", depth, least):
        repeats = plain(f" x{branch.count}" if branch.count > 1 else "", "bold")
        modules.add_row(
            label, plain(branch.class_name, "magenta") + repeats, *_figures(branch.values, models)
        )
    console.print(modules, "")


def _cost(branch: Branch) -> float:
    return max(value or 0 for value in branch.values)


def _rows(
    branch: Branch, label: Text, indent: str, depth: int | None, least: float
) -> Iterator[tuple[Text, Branch]]:
    yield label, branch
    if depth == 0 or _cost(branch) < least:
        return
    children = sorted(branch.children, key=_cost, reverse=True)
    for child in children:
        fork, stem = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
        label = plain(indent + fork, "dim") + plain(child.name_under(branch))
        yield from _rows(child, label, indent + stem, depth and depth - 1, least)


def _show_ops(console: Console, models: Sequence[Profile]) -> None:
    headings, rows = op_rows(models)
    ops = table(*headings, numbers=headings[1:])
    for row in rows[:_MOST_OPS]:
        ops.add_row(*row)
    if rows[_MOST_OPS:]:
        ops.add_row(plain(f"and {len(rows) - _MOST_OPS} faster ones", "dim"))
    console.print(ops)
