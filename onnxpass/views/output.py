"""Printing to the terminal and as JSON. A model's names arrive as text, never as markup or control codes."""

import dataclasses
import enum
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_AXES = 6


def plain(text: object, style: str = "") -> Text:
    """Return text for rich in which markup has no effect and control characters are escaped."""
    return Text(_CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text)), style)


class _PlainConsole(Console):
    """A console that prints every string as `plain` text."""

    def render_str(self, text: str, *, style: Any = "", **_: Any) -> Text:
        return Text("\n", style).join(plain(line) for line in text.split("\n"))


def stdout() -> Console:
    return _console(stderr=False)


def stderr() -> Console:
    return _console(stderr=True)


def _console(*, stderr: bool) -> Console:
    console = _PlainConsole(stderr=stderr)
    if not console.is_terminal and "COLUMNS" not in os.environ:
        console.width = 200  # In a log, a wrapped line is harder to search.
    return console


def show_line(console: Console, label: str, style: str, message: object) -> None:
    """Print `label: message` on one line, however long. `style` is the label's."""
    console.print(Text.assemble((f"{label}: ", style), plain(message)), soft_wrap=True)


def table(*columns: str, numbers: Sequence[str] = ()) -> Table:
    """Create a table with these headings. The columns named in `numbers` are aligned to the right."""
    made = Table(
        box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, header_style="bold", border_style="dim"
    )
    for column in columns:
        made.add_column(column, justify="right" if column in numbers else "left", overflow="fold")
    return made


def count(number: int, noun: str) -> str:
    """Format a number with its noun: `1 node`, `2 nodes`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def sizes_text(dims: Mapping[str, int]) -> str:
    """List the sizes of dynamic axes: `batch=2, sequence=7`. A sum of those is left out."""
    listed = [f"{axis}={size}" for axis, size in dims.items() if not _is_sum(axis, dims)]
    return ", ".join(listed[:_MOST_AXES]) + (", ..." if listed[_MOST_AXES:] else "")


def _is_sum(axis: str, dims: Mapping[str, int]) -> bool:
    return "+" in axis and all(term.strip() in dims for term in axis.split("+"))


def graph_facts(nodes: int, functions: int) -> str:
    return count(nodes, "node") + (f", {count(functions, 'function')}" if functions else "")


def show_written(console: Console, files: Sequence[Path], *details: str) -> None:
    """Print the `wrote` line for a model. `files` are its graph and then its data."""
    data = f" and {count(len(files) - 1, 'data file')}" if len(files) > 1 else ""
    show_line(console, "wrote", "bold green", f"{files[0]}{data} ({', '.join(details)})")


def print_json(data: object) -> None:
    print(json.dumps(as_json(data), indent=2))


def as_json(data: object) -> Any:
    """Convert dataclasses, enums and containers to JSON's types. NaN, infinity and the rest become text."""
    if dataclasses.is_dataclass(data):
        return {field.name: as_json(getattr(data, field.name)) for field in dataclasses.fields(data)}
    if isinstance(data, Mapping):
        return {str(key): as_json(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [as_json(item) for item in data]
    if isinstance(data, enum.Enum):
        return as_json(data.value)
    if isinstance(data, float) and not math.isfinite(data):
        return str(data)
    return data if data is None or isinstance(data, str | int | float) else str(data)
