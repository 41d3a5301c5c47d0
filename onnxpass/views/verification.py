"""Printing a verification: its verdict, its errors and the place of the first difference."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxpass.graph.scopes import INDEX
from onnxpass.measure.compare import severity
from onnxpass.measure.report import Difference, ModuleError, OutputComparison, Verification
from onnxpass.views.output import count, plain, show_line, table

_STYLES = {"equal": "bold green", "different": "bold red", "could not verify": "bold yellow"}
_MOST_ROWS = 8
_MOST_MODULES = 16
# A table's columns: the heading, the field and its format.
_COSINE = ("cosine", "cosine_similarity", ".6f")
_NAN = ("NaN mismatches", "nan_mismatches", ",")
_ELEMENTWISE = (
    ("max abs error", "max_abs_error", ".2e"),
    ("max rel error", "max_rel_error", ".2e"),
    _COSINE,
    _NAN,
)
_LOSSY = (
    ("relative error", "relative_error", ".2e"),
    _COSINE,
    ("top-1 agreement", "top1_agreement", ".1%"),
    ("KL divergence", "kl_divergence", ".2e"),
    _NAN,
)


def show_verification(console: Console, verification: Verification) -> None:
    if verification.outputs and not verification.identical:
        is_lossy = any(output.relative_error is not None for output in verification.outputs)
        console.print(_errors(verification.outputs, _LOSSY if is_lossy else _ELEMENTWISE))
    for first, second in filter(None, (output.perplexities for output in verification.outputs)):
        show_line(
            console, "perplexity", "bold", f"{first:.4g} in the first model, {second:.4g} in the second"
        )
    if verification.modules:
        console.print("", _modules(verification.modules), "", sep="\n")
    for note in verification.notes:
        show_line(console, "note", "dim", note)
    verdict = verification.verdict
    show_line(console, verdict, _STYLES[verdict], verification.reason or agreement(verification))
    if verification.first_difference:
        _show_difference(console, verification.first_difference)


def agreement(verification: Verification) -> str:
    """Say how closely the outputs agreed, and on how many inputs."""
    limits = {"a relative error": verification.max_error, "a KL divergence": verification.max_kl}
    allowed = " and ".join(f"{what} of {limit:g}" for what, limit in limits.items() if limit is not None)
    how = "bit for bit" if verification.identical else f"within {allowed or 'tolerance'}"
    outputs = count(len(verification.outputs), "output")
    return f"{outputs}, {how}, on {count(len(verification.samples), 'set')} of inputs"


def _errors(outputs: tuple[OutputComparison, ...], columns: Sequence[tuple[str, str, str]]) -> Table:
    """Return a table of the outputs that differ most."""
    headings = [heading for heading, _, _ in columns]
    errors = table("output", *headings, "", numbers=headings)
    shown = sorted(
        outputs, key=lambda o: (not o.close, o.kl_divergence or 0, o.relative_error or 0, severity(o))
    )[-_MOST_ROWS:]
    for output in (output for output in outputs if output in shown):
        numbers = (_number(getattr(output, field), style) for _, field, style in columns)
        errors.add_row(plain(output.name), *numbers, _verdict(output))
    if len(outputs) > len(shown):
        errors.add_row(plain(f"and {len(outputs) - len(shown)} closer ones", "dim"))
    return errors


def _verdict(output: OutputComparison) -> Text:
    if not output.close:
        return plain(output.mismatch or "differs", "red")
    if output.relative_error is None and (output.max_rel_error or 0) > output.rtol:
        return plain(
            f"ok: what exceeds rtol {output.rtol:.0e} is near zero, within atol {output.atol:.0e}", "green"
        )
    if output.relative_error is None and (output.max_abs_error or 0) > output.atol:
        return plain(f"ok: within rtol {output.rtol:.0e}", "green")
    return plain("ok", "green")


def _modules(modules: Sequence[ModuleError]) -> Table:
    """Return a table of the modules that add the most error."""
    numbers = ("count", "error added", "mean")
    errors = table("module", "class", *numbers, "worst at", numbers=numbers)
    shown = [row for row in modules[:_MOST_MODULES] if row.error] or modules[:1]
    for row in shown:
        figures = (f"{row.count:,}", f"{row.error:.2e}", f"{row.mean_error:.2e}")
        errors.add_row(
            plain(row.module or "(root)"),
            plain(row.module_class or "", "magenta"),
            *figures,
            plain(", ".join(INDEX.findall(row.worst)) * (row.count > 1)),
        )
    if len(modules) > len(shown):
        errors.add_row(plain(f"and {len(modules) - len(shown)} that add less (--json lists all)", "dim"))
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
