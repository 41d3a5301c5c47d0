"""What was released stays. `released.txt` is frozen: a release may add lines to it, and nothing may cut one.

Unlike the reference, no script writes it.
"""

import contextlib
import importlib
import inspect
import io
import json

from onnxpass.cli import build_parser, main
from tests.support import LLAMA, ROOT

# Their keys come from the model.
FREE_KEYS = {"children", "inlined", "opsets", "rewrites", "samples", "skipped", "splits"}


def python_names():
    for package in ("onnxpass", "onnxpass.passes", "onnxpass.testing"):
        module = importlib.import_module(package)
        for name in module.__all__:
            yield f"{package}.{name}"
            item = getattr(module, name)
            if inspect.isfunction(item) or (inspect.isclass(item) and not issubclass(item, Exception)):
                yield from parameters(f"{package}.{name}", item)


def parameters(name, function):
    """With its position if a caller can rely on that, and with its default."""
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f"{position}: " if parameter.kind == parameter.POSITIONAL_OR_KEYWORD else ""
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{name}({place}{parameter.name}{default})"


def flags():
    for name, parser in build_parser()[1].items():
        yield from (f"onnxpass {name} {flag}" for action in parser._actions for flag in action.option_strings)


def printed(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(out.getvalue())


def keys(path, data):
    for item in data if isinstance(data, list) else ():
        yield from keys(path, item)
    for key, value in data.items() if isinstance(data, dict) else ():
        yield f"{path}.{key}"
        yield from () if key in FREE_KEYS else keys(f"{path}.{key}", value)


def surface(folder):
    out, listed = folder / "out.onnx", printed("passes")
    passes = "to-functions{MLP},optimize,merge-functions,restore-names,set-dims{batch=1},rename{logits=y}"
    return {
        *python_names(),
        *flags(),
        *(f"pass {found['name']}" for found in listed["passes"] if found["origin"] == "onnxpass"),
        *keys("passes", listed),
        *keys("run", printed("run", LLAMA, "-p", passes, "--verify", "-o", out)),
        *keys("inspect", printed("inspect", out)),
        *keys("verify", printed("verify", out, out)),
    }


def test_nothing_that_was_released_is_gone_or_changed(tmp_path):
    released = (ROOT / "tests" / "released.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(set(released) - surface(tmp_path)) == []
