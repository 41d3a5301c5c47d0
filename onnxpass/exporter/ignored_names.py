"""The `ignore` options: an export refuses to lose or make up anything that the user has not named."""

import fnmatch
from collections.abc import Collection, Iterable, Sequence
from os.path import commonprefix
from typing import NamedTuple

from onnxpass.errors import InputError
from onnxpass.exporter.messages import warn
from onnxpass.framework.options import read_list

_FLAG = "--ignore '{}'"


class Ignored(NamedTuple):
    """The globs of the names that the user lets an export leave out.

    `option` is how errors spell the flag.
    """

    patterns: Sequence[str] = ()
    option: str = _FLAG

    @classmethod
    def read(cls, given: str | Iterable[str], option: str = _FLAG) -> "Ignored":
        """Parse one comma-separated text or a list of them."""
        texts = [given] if isinstance(given, str) else given
        if not isinstance(texts, Collection) or not all(isinstance(text, str) for text in texts):
            raise InputError(f"the names to ignore are text or a list of texts, not {given!r}")
        return cls([pattern for text in texts for pattern in read_list(text)], option)

    def covers(self, name: str) -> bool:
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for pattern in self.patterns)

    def refuse_others(self, names: Iterable[str], problem: str, way_out: str) -> None:
        """Raise `InputError` if any of the names is not ignored. If all are, only warn.

        Args:
            problem: What is wrong. The names are put after it.
            way_out: What to do about it, other than to ignore it.
        """
        names = sorted(names)
        if others := [name for name in names if not self.covers(name)]:
            option = self.option.format(_glob_of(others))
            raise InputError(f"{problem}: {listed(others)}; {way_out}, or pass {option}")
        if names:
            warn(f"{problem}: {listed(names)}")


def listed(names: Sequence[str], most: int = 3) -> str:
    """Join the first few names for a message, as in "a, b, c and 2 more"."""
    rest = f" and {len(names) - most:,} more" if names[most:] else ""
    return ", ".join(names[:most]) + rest


def _glob_of(names: Sequence[str]) -> str:
    """Return a short pattern that matches all the names."""
    if not names[3:]:
        return ",".join(names)
    start = commonprefix(names)  # noqa: RUF071  These are no paths.
    end = commonprefix([name.removeprefix(start)[::-1] for name in names])[::-1]  # noqa: RUF071
    return f"{start}*{end}"
