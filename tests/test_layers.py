"""The package's imports follow docs/internals/architecture.md."""

import ast
import re

import pytest

from onnxpass.passes.catalog import CATALOG
from tests.support import ROOT

TOP_DOWN = """testing cli views exporter pipeline passes measure outlining opsets rewrite
framework storage targets inspection modules graph ops tensors""".split()
ONLY_IN = {
    "torch": {"exporter"},
    "transformers": {"exporter"},
    "onnxruntime": {"measure"},
    "rich": {"views"},
    "argparse": {"cli"},
}
PACKAGE = ROOT / "onnxpass"
SOURCES = sorted(
    path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or not path.stem.startswith("__")
)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def rank(layer):
    return TOP_DOWN.index(layer) if layer in TOP_DOWN else len(TOP_DOWN)


def test_imports_point_down():
    ours = (
        (path, words[1])
        for path in SOURCES
        for words in imports(path)
        if words[0] == "onnxpass" and words[1:]
    )
    assert not [(path, layer) for path, layer in ours if rank(layer) < rank(layer_of(path))]


@pytest.mark.parametrize("library", ONLY_IN)
def test_a_library_stays_in_its_layer(library):
    assert {
        layer_of(path) for path in SOURCES if any(words[0] == library for words in imports(path))
    } == ONLY_IN[library]


def test_the_prover_shares_no_code():
    assert "onnxpass" not in {words[0] for words in imports(PACKAGE / "framework" / "prover.py")}


def test_only_one_file_leans_on_the_private_api_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\._schema\b")
    users = [path.name for path in SOURCES if private.search(path.read_text(encoding="utf-8"))]
    assert users == ["torch_private.py"]


def test_every_package_has_its_place_in_the_order_and_in_the_docs():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    text = (ROOT / "docs" / "internals" / "architecture.md").read_text(encoding="utf-8")
    documented = re.findall(r"^\| `(\w+)/` \|", text.partition("\n## ")[0], re.MULTILINE)
    assert documented == TOP_DOWN[1:] and set(documented) == packages


def test_a_pass_reads_no_file():
    rewriting = [path for path in SOURCES if rank("passes") <= rank(layer_of(path)) <= rank("framework")]
    rewriting = [path for path in rewriting if layer_of(path) != "measure"]
    assert not [path for path in rewriting if ["onnxpass", "storage"] in (w[:2] for w in imports(path))]


def test_nothing_knows_a_pass_by_its_name():
    """What a pass is, it declares: see `framework/traits.py`."""
    tests = (
        (path.name, node)
        for path in SOURCES
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Compare | ast.MatchValue)
    )
    texts = ((name, n.value) for name, test in tests for n in ast.walk(test) if isinstance(n, ast.Constant))
    assert not [(name, text) for name, text in texts if text in CATALOG]
