"""The package's imports follow docs/internals/architecture.md."""

import ast
import contextlib
import functools
import importlib
import re
from unittest import mock

import onnx_ir as ir
import pytest

from onnxpass.passes.catalog import CATALOG
from onnxpass.targets.catalog import TARGETS
from tests.support import ROOT

TOP_DOWN = """testing cli views exporter pipeline inspection passes targets measure outlining opsets rewrite
framework storage modules graph ops tensors""".split()
ONLY_IN = {
    "torch": {"exporter"},
    "transformers": {"exporter"},
    "onnxruntime": {"measure", "exporter"},  # An exported program can be called, as torch's can.
    "rich": {"views"},
    "argparse": {"cli"},
}
HF_ROOMS = "transformers_private loading capture rewriting verification folder variants exported api".split()
# Our own objects, Python's, and ATen, whose ops' names often start with an underscore.
NOT_A_LIBRARYS_PRIVATE = ("self", "super()", "other", "sys", "aten")
PACKAGE = ROOT / "onnxpass"
SOURCES = sorted(
    path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or not path.stem.startswith("__")
)


@functools.cache
def imports(path):
    """The dotted names that a file imports, each as a list of words: by statement, by call or lazily."""
    found = []
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            found += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            found += (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and path.name != "lazy.py":
            found += imported_by_call(node, path)
    return [name.split(".") for name in found]


def imported_by_call(call, path):
    function = ast.unparse(call.func)
    if function == "lazy_names":
        return lazy_imports(module_name(path))
    if function.rpartition(".")[2] in ("import_module", "__import__") or is_optional_import(call):
        text = ast.unparse(call.args[0]).replace("{__name__}", module_name(path))
        name = re.match(r"f?'(onnxpass\.\w+|(?!onnxpass)\w+)[.']", text)
        assert name, f"{path} imports {text}, whose package cannot be told"
        return [name[1]]
    return []


def is_optional_import(call):
    """Whether it calls `require_package` or `is_older` of lazy.py."""
    function = ast.unparse(call.func)
    return function in ("is_older", "require_package")


def lazy_imports(package):
    module = importlib.import_module(package)
    with mock.patch("onnxpass.lazy.importlib") as recorder:
        for name in module.__dir__():
            with contextlib.suppress(AttributeError):
                module.__getattr__(name)
    return [call.args[0] for call in recorder.import_module.call_args_list]


def module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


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


def test_the_rooms_of_measure_import_one_way():
    order = ["run", "inputs", "explain", "verify", "calibrate", "profile"]
    root = PACKAGE / "measure"
    assert {path.parent.name for path in root.glob("*/__init__.py")} == set(order)

    def height(room):
        return order.index(room) if room in order else -1

    upward = [
        (path, words[2])
        for path in root.rglob("*.py")
        if path != root / "__init__.py"
        for words in imports(path)
        if words[:2] == ["onnxpass", "measure"] and height(words[2]) > height(path.relative_to(root).parts[0])
    ]
    assert not upward


@pytest.mark.parametrize("library", ONLY_IN)
def test_a_library_stays_in_its_layer(library):
    assert {
        layer_of(path) for path in SOURCES if any(words[0] == library for words in imports(path))
    } == ONLY_IN[library]


def test_imports_by_call_and_lazy_ones_are_seen():
    assert ["onnxpass", "passes", "quantize"] in imports(PACKAGE / "passes" / "__init__.py")
    call = ast.parse("importlib.import_module(f'onnxpass.cli.{name}')", mode="eval").body
    assert imported_by_call(call, PACKAGE / "units.py") == ["onnxpass.cli"]


def test_only_one_file_leans_on_the_private_members_of_onnx_ir():
    classes = (ir.Value, ir.Node, ir.Graph, ir.Function, ir.Model, ir.Attr, ir.Shape)
    members = {name for kind in classes for name in dir(kind) if re.match("_[a-z]", name)}
    ours = {"_index"}  # A `Module` has one too.
    private = re.compile(rf"(?<!self)\.({'|'.join(members - ours)})\b|\b(onnx_ir|ir|onnx)\._[a-z]")
    sources = (path for path in SOURCES if path.name != "torch_private.py")
    users = [path.name for path in sources if private.search(path.read_text(encoding="utf-8"))]
    assert users == ["ir_private.py"]


def test_the_prover_shares_no_code():
    assert "onnxpass" not in {words[0] for words in imports(PACKAGE / "framework" / "prover.py")}


def test_only_one_file_leans_on_the_private_api_of_torch():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\._schema\b")
    users = [path.name for path in SOURCES if private.search(path.read_text(encoding="utf-8"))]
    assert users == ["torch_private.py"]


def private_names(path):
    """The names with one leading underscore that a file reads of other objects, passes or imports."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) not in NOT_A_LIBRARYS_PRIVATE:
            yield node.attr
        elif isinstance(node, ast.keyword):
            yield node.arg or ""
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            yield ast.unparse(node.args[1]).removeprefix("f").strip("'")
    yield from (word for words in imports(path) for word in words)


def test_the_exporter_keeps_each_librarys_private_names_in_one_file():
    users = {
        path.name
        for path in SOURCES
        if layer_of(path) == "exporter"
        and any(re.match("_(?!_|make$|replace$)", name) for name in private_names(path))
    }
    assert users == {"torch_private.py", "transformers_private.py"}


def test_only_one_file_leans_on_the_internals_of_onnxscript():
    internal = re.compile(r"\.function_ir\b|onnxscript\.(_|function_libs)")
    users = [path.name for path in SOURCES if internal.search(path.read_text(encoding="utf-8"))]
    assert users == ["onnxscript_import.py"]


@pytest.mark.parametrize("library", ["onnx-ir", "onnxscript", "torch", "transformers"])
def test_a_library_whose_private_names_are_used_has_an_upper_bound(library):
    assert re.search(rf'"{library}>=[\d.]+,<[\d.]+"', (ROOT / "pyproject.toml").read_text(encoding="utf-8"))


def test_an_export_passes_through_hf_in_one_direction():
    hf = PACKAGE / "exporter" / "hf"
    files = [path for path in hf.rglob("*.py") if path != hf / "__init__.py"]
    rooms = {path: HF_ROOMS.index(path.relative_to(hf).parts[0].removesuffix(".py")) for path in files}
    assert not [
        (path, words)
        for path in files
        for words in imports(path)
        if words[:3] == ["onnxpass", "exporter", "hf"] and HF_ROOMS.index(words[3]) > rooms[path]
    ]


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


def test_nothing_knows_a_target_by_its_name():
    """Passes and the exporter ask a `Consumer`. Only as-plugin, which is about TensorRT, reads its facts."""
    outside = [path for path in SOURCES if layer_of(path) != "targets"]
    compared = (
        (path.name, part)
        for path in outside
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Compare | ast.MatchValue)
        for part in ast.walk(node)
    )
    for name, part in compared:
        assert not (isinstance(part, ast.Constant) and part.value in TARGETS), name
        assert not re.search(r"\b_?(consumer|target)(_of\(.*\))?\.name$", ast.unparse(part)), name
    general = {"catalog", "default", "registry"}
    importers = {
        path.parent.name
        for path in outside
        for words in imports(path)
        if words[:2] == ["onnxpass", "targets"] and words[2:] and words[2] not in general
    }
    assert importers == {"as_plugin"}
