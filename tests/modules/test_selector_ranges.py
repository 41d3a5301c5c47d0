import pytest

import onnxpass
from onnxpass import InputError
from onnxpass.modules.selectors import find
from onnxpass.testing import parse_model

NODES = " ".join(f'["layers.{i}.mlp"] v{i + 1} = Sin(v{i})' for i in range(17))


def deep():
    return parse_model(f"g (float[2] v0) => (float[2] v17) {{ {NODES} }}", {"layers.*": "Block"})


@pytest.mark.parametrize(
    ("selector", "numbers", "ending"),
    [
        ("layers.8..15", range(8, 16), ""),
        ("layers.8..10.mlp", range(8, 11), ".mlp"),
        ("*.15..99", range(15, 17), ""),
        ("layers.3..3", [3], ""),
    ],
)
def test_a_range_counts_by_numbers_with_both_ends(selector, numbers, ending):
    found = {module.path for module in find(onnxpass.module_tree(deep()), selector)}
    assert found == {f"layers.{number}{ending}" for number in numbers}


@pytest.mark.parametrize("selector", ["layers.9..8", "layers.20..30"])
def test_an_empty_range_is_refused(selector):
    with pytest.raises(InputError, match="no module matches"):
        find(onnxpass.module_tree(deep()), selector)


@pytest.mark.parametrize(
    "arguments",
    [("run", "--to-functions"), ("run", "--add-outputs"), ("extract", "--module")],
    ids=lambda a: a[1],
)
def test_a_glob_that_looks_like_a_range_gets_a_warning(command, arguments):
    onnxpass.save(deep(), "m.onnx")
    name, flag = arguments
    assert "write 8..15" in command(name, "m.onnx", flag, "layers.[8-15]", "-o", "a.onnx").out
    outcome = command(name, "m.onnx", flag, "layers.[0-3]", "-o", "b.onnx")
    assert outcome.status == 0 and "warning" not in outcome.out
