"""What a page holds, and writing it. The model's names travel as JSON, and the script shows them as text."""

import base64
import contextlib
import dataclasses
import hashlib
import json
import os
import string
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Literal

from onnxpass.errors import InputError
from onnxpass.views.output import as_json, show_line, stdout
from onnxpass.views.trees import Branch, Combine, folded


@dataclasses.dataclass(frozen=True)
class Column:
    """One number of each module. A ratio, such as an error, does not add up: a parent has the largest."""

    label: str
    unit: Literal["bytes", "count", "seconds", "ratio"]

    @property
    def combine(self) -> Combine:
        return max if self.unit == "ratio" else sum


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows of text. The last `numbers` columns are aligned to the right."""

    title: str
    headings: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Page:
    """What a command shows.

    Attributes:
        facts: Labelled lines under the title.
        tree: The modules, with a value for each of `columns`. The first column is drawn first.
        functions: Each function's name and the text of its body.
    """

    command: str
    title: str
    facts: Sequence[tuple[str, str]]
    columns: Sequence[Column]
    tree: Branch
    tables: Sequence[Table] = ()
    functions: Sequence[tuple[str, str]] = ()


def write_page(path: Path, page: Page, *, quietly: bool) -> None:
    text = render(page)
    draft = path.with_name(f".onnxpass-{os.getpid()}.tmp")  # A full disk must not cost the former page.
    try:
        draft.write_text(text, encoding="utf-8", newline="\n")
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise InputError(f"cannot write {path}: {error.strerror}; choose another --html") from error
    if not quietly:
        show_line(stdout(), "wrote", "bold green", path)


def render(page: Page) -> str:
    template, style, script = (_resource(f"page.{suffix}") for suffix in ("html", "css", "js"))
    data = as_json(page) | {"folded": as_json(folded(page.tree, [each.combine for each in page.columns]))}
    return string.Template(template).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        # Without a "<", no name can end the element that holds the data.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    """Return the hash by which the page's security policy allows its own script or style, and no other."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
