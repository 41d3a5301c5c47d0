"""The page of each command."""

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath

import onnx_ir as ir

from onnxpass.graph.calls import calls_by_function
from onnxpass.inspection.diff.report import Change, Diff
from onnxpass.inspection.summary import ModelSummary, ModuleSummary
from onnxpass.measure.profile.report import Profile
from onnxpass.measure.report import ModuleError, Verification
from onnxpass.views import model as model_view
from onnxpass.views.diff import HEADINGS, change_row, diff_summary, folded_rows
from onnxpass.views.functions import function_lines
from onnxpass.views.page.writing import Column, Page, Table
from onnxpass.views.profile import op_rows, phases, side_by_side, time_tree, timing_text
from onnxpass.views.trees import Branch, combined
from onnxpass.views.verification import agreement

# Where a parent's path ends: at a dot that no index follows, since `layers.0` is one module.
_PARENT_END = re.compile(r"\.(?!(?:\d+|\*)(?:\.|$))")
_MOST_LEVELS = 200


def model_page(name: str, summary: ModelSummary, model: ir.Model) -> Page:
    calls = calls_by_function(model)
    ports = [
        (side, label, port.type, port.shape_text)
        for side, values in (("input", summary.inputs), ("output", summary.outputs))
        for label, port in model_view.fold_ports(values)
    ]
    return Page(
        command="inspect",
        title=name,
        facts=[
            ("totals", model_view.totals_text(summary)),
            ("opsets", model_view.opsets_text(summary)),
            ("weights", model_view.weight_types_text(summary.weight_types) or "none"),
            *(("note", note) for note in model_view.model_notes(summary)),
            *(("warning", problem) for problem in summary.missing_data),
        ],
        columns=[
            Column("Weights", "bytes"),
            Column("Params", "count"),
            Column("Mult-adds", "count"),
            Column("Nodes", "count"),
        ],
        tree=_summary_branch(summary.modules),
        tables=[
            Table("Inputs and outputs", ("", "Name", "Type", "Shape"), ports),
            Table("Ops", ("Op", "Nodes"), [(op, f"{n:,}") for op, n in summary.ops.items()], numbers=1),
        ],
        functions=[(f.name, "\n".join(function_lines(f, calls[f]))) for f in model.functions.values()],
    )


def _title(*paths: str) -> str:
    """Name the files without their folders, since pages are passed on. Equal names keep the last one."""
    parts = 1 if len({PurePath(path).name for path in paths}) == len(paths) else 2
    return " and ".join(PurePath(*PurePath(path).parts[-parts:]).as_posix() for path in paths)


def _summary_branch(module: ModuleSummary) -> Branch:
    texts = {
        "weights": model_view.weight_types_text(module.weight_types),
        "ops": model_view.ops_text(module.ops),
    }
    return Branch(
        module.path,
        module.class_name,
        [module.weight_bytes, module.parameters, module.multiply_adds, module.nodes],
        list(map(_summary_branch, module.children)),
        [f"{label}: {text}" for label, text in texts.items() if text],
    )


def profile_page(names: Sequence[str], result: Profile) -> Page:
    facts = []
    columns = []
    tables = []
    for phase in phases(result):
        models = side_by_side(phase)
        for which, model in zip(("first", "second"), models, strict=False):
            label = f"{model.phase}, {which}" if names[1:] else model.phase
            facts += [(label, timing_text(model)), *(("note", note) for note in model.notes)]
            columns.append(Column(label.capitalize(), "seconds"))
        headings, rows = op_rows(models)
        tables.append(Table(f"Time by op: {phase.phase}", headings, rows, numbers=len(headings) - 1))
    tree = time_tree([model for phase in phases(result) for model in side_by_side(phase)])
    return Page(
        command="profile", title=_title(*names), facts=facts, columns=columns, tree=tree, tables=tables
    )


def diff_page(first: str, second: str, diff: Diff) -> Page:
    columns = [Column("Changes", "count"), Column("Distance", "ratio")]
    return Page(
        command="diff",
        title=_title(first, second),
        facts=[("different" if diff else "same", diff_summary(diff))],
        columns=columns,
        tree=_tree_of_paths(map(_change_branch, diff.changes), columns),
        tables=[Table("Changes", HEADINGS, folded_rows(diff), numbers=1)] if diff else [],
    )


def _change_branch(change: Change) -> Branch:
    _, what, first, second, distance = change_row([change])
    text = f"{what}: {first} → {second}" + (f", distance {distance}" if distance else "")
    return Branch(change.module, change.module_class or "", [1, change.distance], details=[text])


def verification_page(first: str, second: str, result: Verification) -> Page:
    columns = [Column("Error added", "ratio"), Column("Mean", "ratio")]
    facts: list[tuple[str, str]] = [(result.verdict, result.reason or agreement(result))]
    if (where := result.first_difference) is not None:
        module = "" if where.module is None else f" in {where.module or 'the root'}"
        facts.append(("first difference", f"{where.op_type} {where.node!r}{module}: {where.cause}"))
    headings = ("Output", "Verdict", "Max abs error", "Relative error", "Cosine", "KL divergence")
    outputs = [
        [
            output.name,
            "ok" if output.close else output.mismatch or "differs",
            *map(_figure, (output.max_abs_error, output.relative_error)),
            _figure(output.cosine_similarity, ".6f"),
            _figure(output.kl_divergence),
        ]
        for output in result.outputs
    ]
    return Page(
        command="verify",
        title=_title(first, second),
        facts=[*facts, *(("note", note) for note in result.notes)],
        columns=columns,
        tree=_tree_of_paths(map(_error_branch, result.modules), columns),
        tables=[Table("Outputs", headings, outputs, numbers=4)] if outputs else [],
    )


def _figure(number: float | None, style: str = ".2e") -> str:
    return "-" if number is None else format(number, style)


def _error_branch(row: ModuleError) -> Branch:
    details = [f"the worst of {row.count:,} is {row.worst}"] if row.count > 1 else []
    return Branch(row.module, row.module_class or "", [row.error, row.mean_error], details=details)


def _tree_of_paths(entries: Iterable[Branch], columns: Sequence[Column]) -> Branch:
    """Nest the entries by their paths, adding the modules above them. Each counts for all of those too."""
    root = Branch("", "", [None] * len(columns))
    branches = {"": root}
    for entry in entries:
        parents = [entry.path[: dot.start()] for dot in _PARENT_END.finditer(entry.path)][:_MOST_LEVELS]
        branch = root
        for path in dict.fromkeys(("", *parents, entry.path)):
            if path not in branches:
                branches[path] = Branch(path, "", [None] * len(columns))
                branch.children.append(branches[path])
            branch = branches[path]
            pairs = zip(branch.values, entry.values, strict=True)
            branch.values = [combined(each.combine, pair) for each, pair in zip(columns, pairs, strict=True)]
        branch.class_name = branch.class_name or entry.class_name
        branch.details += entry.details
    return root
