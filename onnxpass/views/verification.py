"""A verification's verdict, its errors and the place of the first difference."""

from rich.console import Console
from rich.table import Table

from onnxpass.verifier.compare import severity
from onnxpass.verifier.report import Difference, OutputComparison, Verification
from onnxpass.views.output import count, plain, show_line, table

_STYLES = {"equal": "bold green", "different": "bold red", "could not verify": "bold yellow"}
_MOST_ROWS = 8


def show_verification(console: Console, verification: Verification) -> None:
    if verification.outputs and not verification.identical:
        console.print(_errors(verification.outputs))
    for note in verification.notes:
        show_line(console, "note", "dim", note)
    verdict = verification.verdict
    show_line(console, verdict, _STYLES[verdict], verification.reason or _agreement(verification))
    if verification.first_difference:
        _show_difference(console, verification.first_difference)


def _agreement(verification: Verification) -> str:
    how = "bit for bit" if verification.identical else "within tolerance"
    outputs, samples = len(verification.outputs), len(verification.samples)
    return f"{count(outputs, 'output')}, {how}, on {count(samples, 'set')} of inputs"


def _errors(outputs: tuple[OutputComparison, ...]) -> Table:
    numbers = ("max abs error", "max rel error", "cosine", "NaN mismatches")
    errors = table("output", *numbers, "", numbers=numbers)
    shown = sorted(outputs, key=severity, reverse=True)[:_MOST_ROWS]
    for output in (output for output in outputs if output in shown):
        errors.add_row(
            plain(output.name),
            _number(output.max_abs_error, ".2e"),
            _number(output.max_rel_error, ".2e"),
            _number(output.cosine_similarity, ".6f"),
            f"{output.nan_mismatches:,}",
            plain("ok", "green") if output.close else plain(output.mismatch or "differs", "red"),
        )
    if len(outputs) > len(shown):
        errors.add_row(plain(f"and {len(outputs) - len(shown)} closer ones", "dim"))
    return errors


def _number(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)


def _show_difference(console: Console, where: Difference) -> None:
    function = f" in function {where.function}" if where.function else ""
    show_line(
        console,
        "first difference",
        "bold",
        f"{where.op_type} {where.node!r}{function}, in the {where.model} model",
    )
    if where.module is not None:
        kind = f" ({where.module_class})" if where.module_class else ""
        show_line(console, "  module", "dim", (where.module or "the root") + kind)
    if where.source:
        show_line(console, "  source", "dim", where.source)
    show_line(console, "  cause", "dim", where.cause)
