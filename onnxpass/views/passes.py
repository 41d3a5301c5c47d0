"""The passes and their options, as `onnxpass passes` shows them."""

from collections.abc import Sequence

from rich.console import Console

from onnxpass.pipeline.summaries import PassSummary
from onnxpass.views.output import plain, show_line, table


def show_passes(console: Console, passes: Sequence[PassSummary]) -> None:
    listed = table("Pass", "Options", "What it does")
    for index, entry in enumerate(passes):
        options = ", ".join(option.name for option in entry.options)
        last_of_origin = index + 1 < len(passes) and passes[index + 1].origin != entry.origin
        listed.add_row(
            plain(entry.name, "bold"), plain(options), plain(entry.summary), end_section=last_of_origin
        )
    console.print(listed)


def show_pass(console: Console, entry: PassSummary) -> None:
    show_line(console, entry.name, "bold", entry.summary)
    if entry.flag:
        show_line(console, "flag", "bold", entry.flag)
    if entry.options:
        options = table("Option", "Takes", "Default", "Meaning")
        for option in entry.options:
            default = "required" if option.required else option.default or ""
            options.add_row(
                plain(option.name, "bold"), plain(option.takes), plain(default), plain(option.help)
            )
        console.print("", options, sep="")
