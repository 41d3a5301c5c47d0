"""The card, as the hub's own reader and a Markdown renderer see it."""

from types import SimpleNamespace

import onnx_ir as ir
import pytest
from huggingface_hub.repocard import metadata_load
from markdown_it import MarkdownIt

from onnxpass import Pipeline
from onnxpass.exporter.hf.folder.model_card import ModelCard
from onnxpass.exporter.hf.folder.writing import Written
from onnxpass.framework.base import Pass
from onnxpass.measure.report import OutputComparison, Verification

COMMIT = "0123456789abcdef" * 2 + "01234567"


def checkpoint(folder, card=None):
    folder.mkdir(parents=True)
    if card is not None:
        (folder / "README.md").write_bytes(card.encode())
    return folder


def card_of(output, *folders, name="Net", verification=None, flags=None, passes=(), given=False):
    task = SimpleNamespace(name="text-generation")
    source = SimpleNamespace(checkpoints=folders, folder=None, model=type(name, (), {})(), task=task)
    source.has_given_base = given
    result = ModelCard(source, flags or {}, Pipeline(passes), verification).add_to(Written({}), output)
    return (output / "README.md").read_text(encoding="utf-8"), result


def test_a_hub_model_has_its_id_commit_and_licence(tmp_path):
    card = "\ufeff---\r\nlicense: other\r\nlicense_name: own\r\nlicense_link: https://a.org/l\r\n---\r\n# A"
    root = checkpoint(tmp_path / "models--org--net" / "snapshots" / COMMIT, card)
    flags = {"verify": True, "opset": None, "size_threshold": 0, "share_data": False}
    text, result = card_of(tmp_path, checkpoint(root / "a" / "b"), flags=flags, passes="fuse,quantize{int4}")
    assert metadata_load(tmp_path / "README.md") == {
        "pipeline_tag": "text-generation",
        "tags": ["onnx", "onnxpass"],
        "base_model": ["org/net"],
        "license": "other",
        "license_name": "own",
        "license_link": "https://a.org/l",
    }
    assert (
        f"onnxpass export org/net -o DIR --revision {COMMIT} --subfolder a/b --verify --size-threshold 0 "
        "--pipeline 'fuse,quantize{type=int4}'"
    ) in text
    assert "was not verified" in text and result.other_files == (tmp_path / "README.md",)


@pytest.mark.parametrize(
    "card", [None, "", "---\n[\n---\n", "---\n- a\n---\n", "---\nlicense: {a: 1}\n---\n"]
)
def test_a_card_that_states_no_licence_gives_none(tmp_path, card):
    text, _ = card_of(tmp_path, checkpoint(tmp_path / "in", card))
    assert "license" not in metadata_load(tmp_path / "README.md") and "none was found" in text


def test_an_adapter_and_its_base_have_their_licences_listed_and_none_is_declared(tmp_path):
    folders = [checkpoint(tmp_path / name, f"---\nlicense: {name}\n---\n") for name in ("mit", "gemma")]
    text, _ = card_of(tmp_path, *folders)
    assert "Adapter: " in text and "--base BASE" in text
    assert "`mit`" in text and "`gemma`" in text and "license" not in metadata_load(tmp_path / "README.md")


def test_nothing_local_or_secret_is_in_the_card(tmp_path):
    class Upload(Pass):
        key: str = ""

        def call(self, model):
            return ir.passes.PassResult(model, False)

    folder = checkpoint(tmp_path / "private", f"---\nlicense: mit\nlicense_link: {tmp_path}/private\n---\n")
    verification = Verification(verdict="equal", notes=(f"read {folder}", "scaled by 1/4"))
    passes = [Upload("hf_secret"), f"rename{{a={folder}}}", "quantize{int4,data=private}"]
    text, _ = card_of(tmp_path, folder, verification=verification, passes=passes)
    assert "private" not in text and "secret" not in text and tmp_path.name not in text
    assert "export MODEL" in text and "upload{key=...}" in text and "scaled by 1/4" in text


def test_names_are_text_and_never_markup(tmp_path):
    name = "a` <b>x</b> [y](z)\n\n# ![w](v) *u*\n---\n"
    folder = checkpoint(tmp_path / "in", '---\nlicense: "`<i>\\n---\\n[a](b)"\n---\n')
    output = OutputComparison(name=name, sample=0, close=True, max_abs_error=1e-6)
    verification = Verification(verdict="equal", outputs=(output,))
    text, _ = card_of(tmp_path, folder, name=name, verification=verification, flags={"ignore": name})
    html = MarkdownIt().render(text)
    assert not [tag for tag in ("<b>", "<i>", "<a ", "<img", "<em>") if tag in html]
    assert html.count("<h1>") == 1 and metadata_load(tmp_path / "README.md")["license"] == "`<i> --- [a](b)"


def test_only_an_unedited_card_is_replaced(tmp_path):
    card_of(tmp_path, None)
    text, _ = card_of(tmp_path, None, flags={"opset": 21})
    assert "--opset 21" in text
    for own in (text.replace("Source", "Origin"), text + "More.\n", "Mine", ""):
        (tmp_path / "README.md").write_text(own, encoding="utf-8")
        kept, result = card_of(tmp_path, None)
        assert kept == own and "no model card" in result.notes[0] and not result.other_files


@pytest.mark.parametrize("given", [False, True])
def test_the_command_names_a_base_on_the_hub_if_the_user_chose_it(given, tmp_path):
    folders = [checkpoint(tmp_path / f"models--org--{n}" / "snapshots" / COMMIT) for n in ("lora", "net")]
    text, _ = card_of(tmp_path, *folders, given=given)
    assert ("--base org/net" in text) == given
