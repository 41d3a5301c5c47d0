"""Sizes in bytes, as people write and read them."""

import re
from fractions import Fraction

from onnxpass.errors import InputError

_SIZE = re.compile(r"(\d{1,20}(?:\.\d{1,20})?) *(?:([kmgt])(i?))?b?", re.IGNORECASE | re.ASCII)


def parse_size(size: int | str) -> int:
    """Read `4096`, `600KB` or `1.5 GiB`. KB, MB and GB are powers of 1000; KiB, MiB and GiB of 1024."""
    match = _SIZE.fullmatch(str(size).strip().replace("_", ""))
    if not match:
        raise InputError(f"{size!r} is not a size; write it like 4096, 600KB or 1.5GiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(Fraction(number) * (1024 if binary else 1000) ** power)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(size) < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"
