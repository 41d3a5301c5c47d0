"""The page of `--html`, in headless Chromium."""

from pathlib import Path

import pytest

import onnxpass
from onnxpass.graph.scopes import Frame, set_scope
from onnxpass.views.page.writing import Column, Page, write_page
from onnxpass.views.trees import Branch
from tests.browser import CHROMIUM, chromium
from tests.measure.building import change_weight, unary
from tests.support import LLAMA

HOSTILE = "</script><!--<img src=http://localhost/x onerror=alert(1)>$data \u2028&amp;"
ROWS = "#tree tbody td:first-child"


@pytest.fixture(scope="module")
def tab():
    if CHROMIUM is None:
        pytest.skip("Chromium is not installed; run .ci/browser, or set CHROMIUM")
    with chromium() as opened:
        yield opened


def assert_quiet(tab):
    assert not tab.reported("Runtime.exceptionThrown", "Log.entryAdded", "Page.javascriptDialogOpening")
    requested = [event["request"]["url"] for event in tab.reported("Network.requestWillBeSent")]
    assert [url[:5] for url in requested if not url.startswith("data:")] == ["file:"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        ("inspect", "a.onnx"),
        ("profile", "a.onnx", "b.onnx", "--runs", 1, "--threads", 1),
        ("diff", "a.onnx", "b.onnx"),
        ("verify", "a.onnx", "b.onnx", "--max-error", 0.5),
    ],
    ids=lambda arguments: arguments[0],
)
def test_names_are_text_and_nothing_is_fetched(tab, command, arguments):
    made = unary("a = MatMul(x, w) y = Tanh(a)", scopes={"y": "act"}, w=(4, 4))
    set_scope(made.graph[0], (Frame("", "net.Net"), Frame(HOSTILE, HOSTILE)))
    made.graph.outputs[0].name = HOSTILE
    onnxpass.save(made, "a.onnx")
    change_weight(made.graph.initializers["w"], lambda array: array * 1.01)
    onnxpass.save(made, "b.onnx")
    assert "wrote: page.html" in command(*arguments, "--html", "page.html").out
    tab.open(Path("page.html"))
    assert any(HOSTILE in row for row in tab.texts(ROWS))
    assert any(HOSTILE in tile for tile in tab.texts(".tile"))
    assert tab.evaluate("document.querySelectorAll('img').length") == 0
    assert_quiet(tab)


@pytest.mark.slow
def test_the_keyboard_searches_zooms_sorts_and_opens_a_body(tab, command):
    command("run", LLAMA, "--to-functions", "LlamaMLP", "-o", "m.onnx")
    command("inspect", "m.onnx", "--html", "page.html")
    tab.open(Path("page.html"))
    tab.press(*"/MLP", "Enter")
    assert tab.texts("#details b") == ["model.layers.0-3.mlp"]
    assert not any("self_attn" in row for row in tab.texts(ROWS))
    assert sorted(tab.texts(".tile span:first-child")) == ["down_proj", "gate_proj", "up_proj"]
    tab.evaluate("document.querySelector('#details button').focus()")
    tab.press("Enter")
    assert "gate_proj" in tab.texts("details[open] pre")[0]
    tab.press("/", "Enter", "ArrowUp")
    assert tab.texts("#crumbs button") == ["(root)", "model", "layers.0-3"]
    tab.press(*["Tab"] * 4, "Escape")
    assert tab.texts("#crumbs button") == ["(root)", "model"]
    tab.press("Tab", "Enter")
    assert tab.texts("#details b") == ["model.layers.0-3"]

    tab.open(Path("page.html"))
    largest_first = tab.texts(ROWS)
    tab.press("/", *["Tab"] * 4, "Enter")
    assert largest_first[1].startswith("model") and tab.texts(ROWS)[1].startswith("lm_head")
    assert_quiet(tab)


@pytest.mark.slow
def test_80_layers_on_a_phone_in_the_dark(tab, tmp_path):
    def branch(path, levels):
        children = [branch(f"{path}.{name}", levels - 1) for name in "abcd"] if levels else []
        return Branch(path, "Block" * 9, [4**levels], children)

    tree = Branch("", "Net", [80 * 16], [branch(f"layers.{i}", 2) for i in range(80)])
    page = Page(command="inspect", title="m" * 99, facts=[], columns=[Column("Nodes", "count")], tree=tree)
    write_page(tmp_path / "page.html", page, quietly=True)
    backgrounds = set()
    for scheme in ("light", "dark"):
        tab.open(tmp_path / "page.html", width=360, scheme=scheme)
        backgrounds.add(tab.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2 and tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert tab.texts(ROWS)[1].startswith("layers.0-79")
    tab.evaluate("document.getElementById('fold').click()")
    assert len(tab.texts(ROWS)) == 81
    areas = tab.evaluate(
        """[document.getElementById('map'), ...document.querySelectorAll('.tile[tabindex="0"]')]
        .map(each => each.getBoundingClientRect()).map(box => box.width * box.height)"""
    )
    assert areas[1:] == pytest.approx([areas[0] / 80] * 80, 0.01)
    assert_quiet(tab)


@pytest.mark.parametrize("path", ["m.onnx", ".", "absent/page.html", "p" * 300 + ".html"])
def test_a_page_overwrites_no_model_and_needs_a_folder(command, path):
    onnxpass.save(unary("y = Neg(x)"), "m.onnx")
    outcome = command("inspect", "m.onnx", "--html", path)
    assert outcome.status == 2 and not outcome.out and onnxpass.load("m.onnx")


def test_a_failed_write_keeps_the_former_page(command, monkeypatch):
    def fill_the_disk(path, text, **_):
        path.write_bytes(text[:9].encode())
        raise OSError(28, "No space left on device")

    onnxpass.save(unary("y = Neg(x)"), "m.onnx")
    Path("page.html").write_text("former")
    before = set(Path().iterdir())
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    assert command("inspect", "m.onnx", "--html", "page.html").status == 2
    assert Path("page.html").read_text() == "former" and set(Path().iterdir()) == before
