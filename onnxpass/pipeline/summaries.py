"""Summaries of passes and their options, for `onnxpass passes` and the reference."""

import dataclasses

from onnxpass.errors import InputError
from onnxpass.framework.options import Option, options_of
from onnxpass.framework.traits import canonical
from onnxpass.passes.catalog import CATALOG
from onnxpass.pipeline import registry
from onnxpass.pipeline.text import format_value


@dataclasses.dataclass(frozen=True)
class OptionSummary:
    name: str
    takes: str
    required: bool
    default: str | None
    help: str


@dataclasses.dataclass(frozen=True)
class PassSummary:
    name: str
    origin: str
    summary: str
    flag: str | None = None
    options: tuple[OptionSummary, ...] = ()


def describe_pass(name: str) -> PassSummary:
    pass_class = registry.find(name)
    name = registry.name_of(pass_class) or canonical(name)
    summary = (pass_class.__doc__ or "").strip().split("\n\n")[0]
    entry = CATALOG.get(name)
    return PassSummary(
        name,
        registry.origin(name),
        # A dataclass without a docstring is given its signature as one.
        "" if summary.startswith(pass_class.__name__ + "(") else " ".join(summary.split()),
        f"{entry.flag_for(name)} {entry.argument or ''}".strip() if entry and entry.flag else None,
        tuple(map(_describe_option, options_of(pass_class).values())),
    )


def describe_all() -> list[PassSummary]:
    """Summarize every pass. One that does not load gets its error as its summary, and hides no other."""
    passes = []
    for name in registry.names():
        try:
            passes.append(describe_pass(name))
        except InputError as error:
            passes.append(PassSummary(name, registry.origin(name), str(error)))
    return passes


def _describe_option(option: Option) -> OptionSummary:
    unset = option.required or option.default in (None, (), {})
    default = None if unset else format_value(option.default)
    return OptionSummary(option.key, option.reader.label, option.required, default, option.help)
