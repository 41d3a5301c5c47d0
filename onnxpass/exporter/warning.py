"""Warnings that point at the user's call."""

import sys
import warnings
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


class ExportWarning(UserWarning):
    """One of our own warnings, as opposed to those of the libraries."""


def warn(text: str) -> None:
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and Path(frame.f_code.co_filename).is_relative_to(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(text, ExportWarning, stacklevel=level)
