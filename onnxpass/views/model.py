"""The output of `onnxpass inspect`."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

from rich.console import Console
from rich.text import Text

from onnxpass.graph.scopes import without_indices
from onnxpass.inspection.summary import ModelSummary, ModuleSummary, ValueSummary
from onnxpass.units import format_size
from onnxpass.views.functions import show_functions
from onnxpass.views.output import count, plain, show_line, sizes_text, table
from onnxpass.views.trees import span

# A cache of many layers would push the module tree off the screen.
_MOST_PORTS = 12
_MOST_OPS = 12
_SORT_FIELDS = {
    "nodes": "nodes",
    "weights": "weight_bytes",
    "params": "parameters",
    "mult-adds": "multiply_adds",
}


@dataclasses.dataclass(frozen=True)
class _Layout:
    """How many levels of modules are shown, and the column by which siblings are sorted, if any."""

    depth: int | None
    sort: str | None


def show_model(
    console: Console, name: str, model: ModelSummary, depth: int | None = None, sort: str | None = None
) -> None:
    _show_totals(console, name, model)
    _show_interface(console, model)
    show_functions(console, model.functions)
    if model.modules.children or model.modules.class_name:
        _show_modules(console, model.modules, _Layout(depth, sort))
    for note in model_notes(model):
        show_line(console, "note", "cyan", note)
    for problem in model.missing_data:
        show_line(console, "warning", "yellow", problem)


def totals_text(model: ModelSummary) -> str:
    facts = f"{count(model.nodes, 'node')}, {format_size(model.weight_bytes)} of weights"
    facts += f", {_amount(model.parameters)} parameters"
    if model.multiply_adds is not None:
        facts += f", {_amount(model.multiply_adds)} multiply-adds"
    return f"{facts} at {sizes_text(model.dims)}" if model.dims else facts


def opsets_text(model: ModelSummary) -> str:
    opsets = ", ".join(f"{domain or 'ai.onnx'} {version}" for domain, version in model.opsets.items())
    origin = f"; made by {model.producer}" if model.producer else ""
    return f"{opsets}; IR version {model.ir_version}{origin}"


def weight_types_text(sizes: Mapping[str, int]) -> str:
    return ", ".join(f"{format_size(size)} {dtype}" for dtype, size in sizes.items())


def ops_text(ops: Mapping[str, int]) -> str:
    listed = [f"{number:,} {op}" for op, number in ops.items()]
    more = f", and {len(listed) - _MOST_OPS} rarer ones" if listed[_MOST_OPS:] else ""
    return ", ".join(listed[:_MOST_OPS]) + more


def _show_totals(console: Console, name: str, model: ModelSummary) -> None:
    show_line(console, name, "bold", totals_text(model))
    show_line(console, "opsets", "bold", opsets_text(model))
    if model.weight_types:
        show_line(console, "weights", "bold", weight_types_text(model.weight_types))
    if model.ops:
        show_line(console, "ops", "bold", ops_text(model.ops))
    console.print()


def _show_interface(console: Console, model: ModelSummary) -> None:
    ports = table("", "Name", "Type", "Shape")
    for side, values in (("input", model.inputs), ("output", model.outputs)):
        rows = list(fold_ports(values))
        for label, port in rows[:_MOST_PORTS]:
            ports.add_row(plain(side, "dim"), plain(label), plain(port.type), plain(port.shape_text))
        if rows[_MOST_PORTS:]:
            ports.add_row(plain(side, "dim"), plain("... (--json lists all)", "dim"))
    console.print(ports, "")


def model_notes(model: ModelSummary) -> Iterator[str]:
    if not model.modules.children and not model.modules.class_name:
        yield "no module scopes, and no blocks that repeat; torch.onnx.export(dynamo=True) records modules"
    if model.inferred:
        yield "no exporter recorded the blocks above: they were inferred from structure and names"
    if model.dims:
        yield "multiply-adds depend on the sizes of the dynamic axes; --dim NAME=N sets one"
    if model.multiply_adds is None:
        yield "some multiply-adds are not counted (?): their shapes are unknown"


def _show_modules(console: Console, root: ModuleSummary, layout: _Layout) -> None:
    """Print the module tree. A narrow terminal loses columns, since a tree that wraps cannot be read."""
    headers = ("Module", "Class", "Nodes", "Weights", "Params", "Mult-adds", "Types")
    rows = list(_module_rows([root], "", "", "", layout))
    widths = [max(len(header), *(len(row[at]) for row in rows)) + 3 for at, header in enumerate(headers)]
    shown = list(range(len(headers)))
    for dropped in ("Types", "Nodes", "Weights", "Mult-adds"):
        if sum(widths[at] for at in shown) - 3 > console.width:
            shown.remove(headers.index(dropped))
    modules = table(*(headers[at] for at in shown), numbers=headers[2:-1])
    for row in rows:
        modules.add_row(*(row[at] for at in shown))
    console.print(modules)


def _module_rows(
    run: Sequence[ModuleSummary], parent: str, branch: str, indent: str, layout: _Layout
) -> Iterator[list[Text]]:
    """Yield one row for a run of equal modules, with the numbers of one, and then its children's rows."""
    first = run[0]
    names = [module.path.removeprefix(f"{parent}.") or "(root)" for module in run]
    yield [
        plain(branch, "dim") + plain(span(names)),
        plain(first.class_name, "magenta") + plain(f" x{len(run)}" if len(run) > 1 else "", "bold"),
        plain(_between([module.nodes for module in run], "{:,}".format)),
        plain(_between([module.weight_bytes for module in run], format_size) if first.weight_bytes else ""),
        plain(_amounts([module.parameters for module in run])),
        plain(_amounts([module.multiply_adds for module in run])),
        plain(", ".join(dict.fromkeys(dtype for module in run for dtype in module.weight_types)), "dim"),
    ]
    if layout.depth == 0:
        return
    below = dataclasses.replace(layout, depth=layout.depth and layout.depth - 1)
    runs = [list(group) for _, group in itertools.groupby(first.children, _likeness)]
    if field := _SORT_FIELDS.get(layout.sort or ""):
        runs.sort(key=lambda each: -sum(getattr(module, field) or 0 for module in each))
    for children in runs:
        last = children is runs[-1]
        fork, stem = ("└─ ", "   ") if last else ("├─ ", "│  ")
        yield from _module_rows(children, first.path, indent + fork, indent + stem, below)


def _likeness(module: ModuleSummary) -> Hashable:
    """Return a key that is equal for sibling modules that share a row: same class, same submodules."""
    inner = (module.path.rpartition(".")[0], without_indices(module.path), module.qualified_name)
    return inner, _structure(module)


def _structure(module: ModuleSummary) -> Hashable:
    return frozenset(
        (c.path.removeprefix(module.path), c.qualified_name, _structure(c)) for c in module.children
    )


def fold_ports(ports: Sequence[ValueSummary]) -> Iterator[tuple[str, ValueSummary]]:
    """Yield one label and one example for each set of values that differ only in the indices of names."""
    alike: dict[Hashable, list[ValueSummary]] = {}
    for port in ports:
        alike.setdefault((without_indices(port.name), port.type, port.shape), []).append(port)
    return ((span([port.name for port in group]), group[0]) for group in alike.values())


def _between(numbers: Sequence[int], show: Callable[[int], str]) -> str:
    """Format numbers as `low to high`, or as one number if both ends look the same."""
    return " to ".join(dict.fromkeys((show(min(numbers)), show(max(numbers)))))


def _amounts(numbers: Sequence[int | None]) -> str:
    if None in numbers:
        return "?"
    return _between([number or 0 for number in numbers], _amount) if any(numbers) else ""


def _amount(number: int) -> str:
    """Format a count briefly: `134.5M` for 134,515,008."""
    scaled = [
        f"{number / 1000**power:,.1f}{unit}" for power, unit in enumerate("KMGT", 1) if number >= 1000**power
    ]
    return scaled[-1] if scaled else str(number)
