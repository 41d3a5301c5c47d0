"""Write docs/reference/api.md from the code: the commands, the passes, the Python names and the JSON keys."""

import argparse
import dataclasses
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import onnxpass
from onnxpass import passes, rewrite, targets, testing
from onnxpass.cli import build_parser
from onnxpass.exporter.hf.exported import Exported
from onnxpass.inspection.diff.report import Diff
from onnxpass.inspection.summary import ModelSummary
from onnxpass.measure import Verification
from onnxpass.measure.profile.report import Profile
from onnxpass.passes.catalog import CATALOG
from onnxpass.pipeline.summaries import PassSummary, describe_pass
from onnxpass.views.run import RunSummary

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "api.md"
INTRO = """# Commands and API

Everything here is public, and keeps working in later releases. `tools/make_reference.py` writes this page.

Exit status: 0 done; 1 a pass or an export failed, or results differ; 2 bad usage or input, or not verifiable.
"""
JSON_INTRO = """`a.b` is a key of the object, or of each object in the list, under `a`.
`verification` is what `onnxpass verify` prints, a module's `children` are modules, and a profile's `step`
and `second` are profiles.
"""
JSON_FORMS = {
    "run": RunSummary,
    "inspect": ModelSummary,
    "profile": Profile,
    "diff": Diff,
    "verify": Verification,
    "export (and `warnings`)": Exported,
    "passes (the items of `passes`)": PassSummary,
}


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return (
        "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)
        + "\n"
    )


def code(*words):
    return ", ".join(f"`{word}`" for word in words)


def placeholder(action):
    return "{" + ",".join(action.choices) + "}" if action.choices else action.dest


def commands():
    yield "## Commands\n"
    for name, parser in build_parser()[1].items():
        rows = []
        for action in parser._actions:
            if not isinstance(action, argparse._HelpAction):
                value = "" if action.nargs == 0 else action.metavar or placeholder(action)
                rows.append([code(f"{', '.join(action.option_strings)} {value}".strip()), action.help or ""])
        yield f"### onnxpass {name}\n\n{parser.description}\n\n{table(['Argument', 'Meaning'], rows)}"


def built_in_passes():
    yield "## Passes\n"
    for name, entry in CATALOG.items():
        summary = describe_pass(name)
        yield f"### {name}\n\n`passes.{entry.class_name}`. {summary.summary}\n"
        rows = [
            [
                code(o.name),
                o.takes,
                "required" if o.required else code(o.default) if o.default else "",
                o.help,
            ]
            for o in summary.options
        ]
        if rows:
            yield table(["Option", "Takes", "Default", "Meaning"], rows)


def python_names():
    rows = []
    pass_classes = {entry.class_name for entry in CATALOG.values()}
    for module in (onnxpass, passes, rewrite, targets, testing):
        for name in module.__all__:
            item = getattr(module, name)
            if not inspect.ismodule(item) and name not in pass_classes:
                summary = " ".join(inspect.getdoc(item).split("\n\n")[0].split())
                rows.append([code(f"{module.__name__}.{name}{signature(item)}"), summary])
    yield f"## Python\n\n{table(['Name', 'What it is'], rows)}"


def signature(item):
    if inspect.isclass(item) and item is not onnxpass.Pipeline:
        return ""
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(item).parameters.values()]
    return str(inspect.Signature(parameters))


def json_keys():
    known = {
        name: item
        for info in pkgutil.walk_packages(onnxpass.__path__, "onnxpass.")
        if re.search(
            r"\.(passes|framework|outlining|rewrite|pipeline|views|summary|report|compare)\b", info.name
        )
        for name, item in vars(importlib.import_module(info.name)).items()
        if inspect.isclass(item) and dataclasses.is_dataclass(item)
    }

    def keys(form, prefix="", seen=()):
        for field in dataclasses.fields(form):
            yield prefix + field.name
            for inner in (known[word] for word in re.findall(r"\w+", str(field.type)) if word in known):
                if inner not in (*seen, form, Verification, passes.Report):
                    yield from keys(inner, f"{prefix}{field.name}.", (*seen, form))

    rows = [[f"onnxpass {name}", code(*keys(form))] for name, form in JSON_FORMS.items()]
    for name, entry in CATALOG.items():
        result = str(inspect.signature(getattr(passes, entry.class_name).call).return_annotation)
        rows.append([f"The `report` of {name}", code(*keys(known[re.findall(r"\w+", result)[-1]]))])
    yield f"## JSON\n\n{JSON_INTRO}\n{table(['Output', 'Keys'], rows)}"


def reference():
    return "\n".join([INTRO, *commands(), *built_in_passes(), *python_names(), *json_keys()])


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
