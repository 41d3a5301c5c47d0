"""The `verbose`, `report` and `profile` options."""

import contextlib
import cProfile
import io
import logging
import traceback
from collections.abc import Iterator
from pathlib import Path

_LOGGER = logging.getLogger("onnxpass.exporter")


@contextlib.contextmanager
def with_diagnostics(folder: Path, *, verbose: bool, report: bool, profile: bool) -> Iterator[None]:
    """Log, report on or profile the export inside the block. Files go to `folder`."""
    with contextlib.ExitStack() as stack:
        if report or profile:
            folder.mkdir(parents=True, exist_ok=True)
        if verbose:
            stack.enter_context(_logged_to(logging.StreamHandler()))
        if report:
            stack.enter_context(_reported(folder / "onnx_export_report.md"))
        if profile:
            profiler = cProfile.Profile()
            stack.callback(profiler.dump_stats, folder / "onnx_export.prof")
            stack.enter_context(profiler)
        yield


@contextlib.contextmanager
def _logged_to(handler: logging.Handler) -> Iterator[None]:
    level = _LOGGER.level
    _LOGGER.addHandler(handler)
    _LOGGER.setLevel(logging.INFO)
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)
        _LOGGER.setLevel(level)


@contextlib.contextmanager
def _reported(path: Path) -> Iterator[None]:
    """Write the block's log and its outcome to a Markdown file, also if it fails."""
    steps = io.StringIO()
    outcome = "The export succeeded.\n"
    try:
        with _logged_to(logging.StreamHandler(steps)):
            yield
    except BaseException:
        outcome = traceback.format_exc()
        raise
    finally:
        sections = f"## Steps\n\n```\n{steps.getvalue()}```\n\n## Outcome\n\n```\n{outcome}```\n"
        path.write_text(f"# Export report\n\n{sections}", encoding="utf-8")
