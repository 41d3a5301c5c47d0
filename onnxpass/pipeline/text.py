"""Pipeline text: `fold-constants{max_growth=1MB}, repeat{max=4}(a, b)`. Syntax only; no pass is looked up."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from onnxpass.errors import InputError

T = TypeVar("T")

MAX_GROUP_DEPTH = 16
_BLANK = re.compile(r"(?:[\s\ufeff\u200b]|#[^\r\n]*)*")
_NAME = re.compile(r"\w[\w.\-]*")
_KEY = re.compile(r"([\w.\-]+)[^\S\r\n]*=")
# Ends at a comma, a bracket, a line's end, a comment or the next `key=`; holds a glob's `[0-3]`.
_BARE = re.compile(r"(?:[^\s,{}\[\]]|\[[^\[\]{}\s]*\]|[^\S\r\n]++(?![#]|[\w\-]+=))*")
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_NEEDS_NO_QUOTES = re.compile(r"[\w.*?/@:+\-][\w.*?/@:=+\-]*")


@dataclasses.dataclass(frozen=True)
class Argument:
    key: str | None
    value: str | list[str]
    position: int


@dataclasses.dataclass(frozen=True)
class Invocation:
    """`name{arguments}`, or `repeat{arguments}(group)`. `position` is its offset in the text."""

    name: str
    arguments: list[Argument]
    group: list["Invocation"] | None
    position: int


class PipelineText:
    """Parses pipeline text, and makes errors that give a line and a column in it."""

    def __init__(self, text: str, origin: str = "pipeline") -> None:
        self.text = text
        self.origin = origin
        self._at = 0

    def error(self, position: int, message: str) -> InputError:
        lines = re.split(r"\r\n?|\n", self.text[:position].lstrip("\ufeff"))
        return InputError(f"{self.origin}:{len(lines)}:{len(lines[-1]) + 1}: {message}")

    def parse(self) -> list[Invocation]:
        self._at = 0
        return self._items(lambda: self._invocation(0), "")

    def _items(self, read: Callable[[], T], closer: str) -> list[T]:
        """Read items up to `closer`, or the end. Commas between them are optional."""
        opened = self._at - 1
        items: list[T] = []
        while True:
            while self._take(",") or self._take(";"):
                pass
            if self._at == len(self.text):
                if closer:
                    raise self.error(opened, f"this {self.text[opened]!r} is never closed; add {closer!r}")
                return items
            if closer and self._take(closer):
                return items
            items.append(read())

    def _invocation(self, depth: int) -> Invocation:
        position = self._at
        if not (name := _NAME.match(self.text, position)):
            raise self._unexpected("the name of a pass, such as to-functions{select=auto}")
        self._at = name.end()
        arguments = self._items(self._argument, "}") if self._take("{") else []
        group = None
        if self._take("("):
            if name[0].lower() != "repeat":
                raise self.error(self._at - 1, f"options go in braces: {name[0]}{{key=value}}")
            if depth >= MAX_GROUP_DEPTH:
                raise self.error(position, f"groups nest more than {MAX_GROUP_DEPTH} deep; flatten them")
            group = self._items(lambda: self._invocation(depth + 1), ")")
        return Invocation(name[0], arguments, group, position)

    def _argument(self) -> Argument:
        position = self._at
        if key := _KEY.match(self.text, position):
            self._at = key.end()
        value = self._items(self._word, "]") if self._take("[") else self._word()
        return Argument(key[1] if key else None, value, position)

    def _word(self) -> str:
        """Read a value, bare or in quotes. Inside quotes, a doubled quote stands for one."""
        start = self._at
        if closer := _QUOTES.get(self.text[start : start + 1]):
            quoted = re.compile(f"((?:[^{closer}]|{closer}{closer})*+){closer}").match(self.text, start + 1)
            if not quoted:
                raise self.error(start, f"this quote is never closed; add {closer}")
            self._at = quoted.end()
            return quoted[1].replace(closer * 2, closer)
        bare = _BARE.match(self.text, start)
        if not bare or not bare[0].strip():
            raise self._unexpected("a value")
        self._at = bare.end()
        return bare[0].strip()

    def _take(self, mark: str) -> bool:
        """Skip blanks and comments, then consume `mark` if it comes next."""
        if blank := _BLANK.match(self.text, self._at):
            self._at = blank.end()
        found = self.text.startswith(mark, self._at)
        if found:
            self._at += len(mark)
        return found

    def _unexpected(self, wanted: str) -> InputError:
        found = repr(self.text[self._at]) if self._at < len(self.text) else "the end"
        return self.error(self._at, f"expected {wanted}, but found {found}")


def format_invocation(name: str, options: Mapping[str, object]) -> str:
    arguments = ",".join(f"{key}={format_value(value)}" for key, value in options.items())
    return f"{name}{{{arguments}}}" if options else name


def format_value(value: object) -> str:
    """Write an option's value as pipeline text, quoted if it has to be."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, Mapping):
        value = [
            f"{key}={str(entry).lower() if isinstance(entry, bool) else entry}"
            for key, entry in value.items()
        ]
    if isinstance(value, Sequence) and not isinstance(value, str) and not hasattr(value, "name"):
        items = [format_value(item) for item in value]
        return items[0] if len(items) == 1 and "," not in items[0] else f"[{','.join(items)}]"
    text = str(getattr(value, "name", value))
    return text if _NEEDS_NO_QUOTES.fullmatch(text) else '"' + text.replace('"', '""') + '"'
