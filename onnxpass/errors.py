"""The errors that onnxpass raises. Each message is one line that names the cause and the way out."""

import difflib
import re
import traceback
from collections.abc import Iterable


class OnnxPassError(Exception):
    """The base of every error that onnxpass raises on purpose."""


class InputError(OnnxPassError, ValueError):
    """A file, an option or the environment cannot be used as given. The command exits with 2."""


class PassError(OnnxPassError, RuntimeError):
    """A pass failed or could not prove its result. The command exits with 1."""


class ExportError(OnnxPassError, RuntimeError):
    """PyTorch could not capture or convert the model. The command exits with 1."""

    def __init__(self, problem: str = "", *, way_out: str = "") -> None:
        super().__init__(f"{problem}; {way_out}" if way_out else problem)
        self.problem, self.way_out = problem, way_out


class VerificationError(OnnxPassError, RuntimeError):
    """The results differ from the reference. The command exits with 1."""


def nearest(word: str, known: Iterable[str], most: int = 1) -> list[str]:
    """Return the known names that look most like `word`, ignoring case."""
    by_lower = {name.lower(): name for name in known}
    return [by_lower[name] for name in difflib.get_close_matches(word.lower(), by_lower, most, 0.5)]


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return "; did you mean 'x'?" for the end of a message, or nothing if no name is near."""
    return "".join(f"; did you mean {name!r}?" for name in nearest(word, known))


def one_line(error: BaseException, most: int = 400) -> str:
    """Return another library's error as one line of at most `most` characters."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= most else text[: most - 3] + "..."


def explain(error: BaseException) -> str:
    """Describe an unexpected error: its class, its text, and the innermost line outside any library."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames[1:] if not re.search("site-packages|^<", frame.filename)] or frames
    return f"{type(error).__name__}: {one_line(error)} ({own[-1].filename}:{own[-1].lineno})"
