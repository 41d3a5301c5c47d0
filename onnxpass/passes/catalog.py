"""The built-in passes. Nothing here imports onnx, so that `--help` can list them at once."""

from typing import NamedTuple


class Entry(NamedTuple):
    """A pass: its class in `onnxpass.passes`, the module there that defines it, and its flag.

    `flag` is the flag's help, or None if only pipeline text reaches the pass. The flag of a pass with an
    `argument` takes that pass's first option.
    """

    class_name: str
    module: str
    flag: str | None = None
    argument: str | None = None


CATALOG = {
    "to-functions": Entry(
        "ToFunctions", "to_functions", "turn modules into calls to shared functions", "SELECTORS"
    ),
    "inline-functions": Entry("InlineFunctions", "inline_functions", "replace calls by their bodies"),
    "merge-functions": Entry("MergeFunctions", "merge_functions", "merge functions whose bodies are equal"),
}
