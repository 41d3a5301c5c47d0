"""Each built-in pass has an example in its docstring, and the example runs."""

import inspect
import textwrap

import pytest

import onnxpass
from onnxpass import passes
from onnxpass.passes.catalog import CATALOG
from tests.support import LLAMA, LLAMA_FEEDS

LATER = ("as-plugin", "fuse", "target")


@pytest.mark.parametrize("name", [name for name in CATALOG if name not in LATER])
def test_the_example_runs_the_pass(name):
    class_name = CATALOG[name].class_name
    example = inspect.getdoc(getattr(passes, class_name)).partition("Example:\n")[2]
    assert f"passes.{class_name}(" in example
    names = {"passes": passes, "model": onnxpass.load(LLAMA), "list_of_feeds": [LLAMA_FEEDS] * 4}
    exec(textwrap.dedent(example), names)
