import gc
import json
import shutil
import sys

import huggingface_hub
import pytest
import torch
import transformers

from onnxpass.exporter.hf.folder import side_files
from onnxpass.exporter.hf.loading.image_size import processor_image_size
from onnxpass.exporter.hf.loading.location import Location
from onnxpass.exporter.hf.loading.source import load

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def save(folder, **files):
    """A checkpoint with weights of its own. A file's name has "_" for its dot."""
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(folder)
    for name, text in files.items():
        (folder / ".".join(name.rsplit("_", 1))).write_text(text)


def copied(model, output, **options):
    contents = side_files.gather(load(model, **options), output)
    files = {path.relative_to(output).as_posix(): content.decode() for path, content in contents.items()}
    return {name: text for name, text in files.items() if name != "config.json"}


def test_a_subfolder_has_its_own_tokenizer_or_none(tmp_path):
    save(tmp_path / "in", vocab_txt="root")
    save(tmp_path / "in" / "tuned", vocab_txt="tuned")
    save(tmp_path / "in" / "bare")
    for subfolder, files in ("", {"vocab.txt": "root"}), ("tuned", {"vocab.txt": "tuned"}), ("bare", {}):
        model = transformers.AutoModel.from_pretrained(tmp_path / "in", subfolder=subfolder)
        assert copied(model, tmp_path / "out") == files


def test_no_tokenizer_is_guessed_for_a_model_that_has_changed(tmp_path):
    save(tmp_path / "in", vocab_txt="root")
    model = transformers.AutoModel.from_pretrained(tmp_path / "in")
    with torch.no_grad():
        model.pooler.dense.weight += 1
    assert copied(model, tmp_path / "out") == {"vocab.txt": "root"}
    save(tmp_path / "in" / "tuned", vocab_txt="tuned")
    with pytest.warns(UserWarning, match="no tokenizer is saved.*pass it as `processor`"):
        assert copied(model, tmp_path / "out") == {}


def test_the_missing_files_come_from_the_models_revision(tmp_path, monkeypatch):
    hub, snapshots = tmp_path / "hub", tmp_path / "cache" / "models--org--name" / "snapshots"
    for revision in ("old", "new"):
        save(snapshots / revision)
        settings = json.dumps({"tokenizer_class": "BertweetTokenizer"})
        save(hub / revision, tokenizer_config_json=settings, bpe_codes=revision)

    def download(repository, revision, allow_patterns, cache_dir):
        for file in (file for pattern in allow_patterns for file in (hub / revision).glob(pattern)):
            shutil.copy(file, snapshots / revision)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    model = transformers.AutoModel.from_pretrained(snapshots / "old")
    model.name_or_path = "org/name"
    assert copied(model, tmp_path / "out")["bpe.codes"] == "old"


def test_transformers_loads_the_same_tokenizer_from_the_copies(tmp_path):
    save(tmp_path / "in", vocab_txt="lo@@ 1\nw 1\n", bpe_codes="l o 1\n", notes_txt="private")
    tokenizer = transformers.BertweetTokenizer(f"{tmp_path}/in/vocab.txt", f"{tmp_path}/in/bpe.codes")
    tokenizer.chat_template = {"default": "a", "tools": "b"}
    tokenizer.save_pretrained(tmp_path / "in")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "in")
    for output, options in ("copied", {}), ("saved", {"processor": tokenizer}):
        side_files.write(side_files.gather(load(tmp_path / "in", **options), tmp_path / output))
        again = transformers.AutoTokenizer.from_pretrained(tmp_path / output)
        assert (again.tokenize("low"), again.chat_template) == (
            tokenizer.tokenize("low"),
            tokenizer.chat_template,
        )
        assert not (tmp_path / output / "notes.txt").exists()


def test_a_tokenizer_that_cannot_be_imported_is_complete_and_never_run(tmp_path):
    code = "raise SystemExit\nfrom .helper import x\nVOCAB_FILES_NAMES = {'a': 'own.bpe', 'b': '../secret'}"
    settings = {"tokenizer_class": "MarianTokenizer", "auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}
    files = {"own_py": code, "helper_py": "", "own_bpe": "", "source_spm": ""}
    save(tmp_path / "in", tokenizer_config_json=json.dumps(settings), **files)
    (tmp_path / "secret").write_text("")
    expected = {"tokenizer_config.json", "own.py", "helper.py", "own.bpe", "source.spm"}
    assert copied(tmp_path / "in", tmp_path / "out").keys() == expected


def test_a_cache_of_the_users_own_is_found(tmp_path, monkeypatch):
    repository = tmp_path / "mine" / "models--org--name"
    save(repository / "snapshots" / ("c" * 40), vocab_txt="[UNK]")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("c" * 40)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: None)
    model = transformers.AutoModel.from_pretrained("org/name", cache_dir=repository.parent)
    if sys.platform == "linux":
        assert copied(model, tmp_path / "out") == {"vocab.txt": "[UNK]"}
    model = model.double()  # No weight is a mapped file any more.
    gc.collect()
    tokenizer = transformers.AutoTokenizer.from_pretrained("org/name", cache_dir=repository.parent)
    assert load(model, processor=tokenizer).folder.name == "c" * 40
    save(tmp_path / "main", vocab_txt="of a later revision")
    monkeypatch.setattr(Location, "find", lambda _, file: tmp_path / "main" / file)
    monkeypatch.setattr(Location, "folder", lambda *_: tmp_path / "main")
    with pytest.warns(UserWarning, match="no tokenizer or processor is saved"):
        assert copied(model, tmp_path / "out") == {}


def test_the_code_that_the_config_names_is_copied(tmp_path):
    save(tmp_path / "in", mine_py="from .helper import x", helper_py="x = 1", other_py="")
    model = transformers.AutoModel.from_pretrained(tmp_path / "in")
    model.config.auto_map = {"AutoConfig": "mine.Config"}
    assert copied(model, tmp_path / "out").keys() == {"mine.py", "helper.py"}


@pytest.mark.parametrize(
    ("file", "settings", "size"),
    [
        ("preprocessor", {"feature_extractor_type": "ViTFeatureExtractor", "size": 20}, (20, 20)),
        (
            "preprocessor",
            {"image_processor_type": "CLIPImageProcessor", "size": 30, "crop_size": 24},
            (24, 24),
        ),
        (
            "preprocessor",
            {"image_processor_type": "ConvNextImageProcessor", "size": {"shortest_edge": 28}},
            (28, 28),
        ),
        ("preprocessor", {"image_processor_type": "DetrImageProcessor", "size": 30}, None),
        (
            "processor",
            {"image_processor": {"image_processor_type": "Own", "size": {"height": 8, "width": 9}}},
            (8, 9),
        ),
    ],
)
def test_an_image_has_the_size_that_its_processor_makes(file, settings, size, tmp_path):
    save(tmp_path, **{f"{file}_config_json": json.dumps(settings)})
    assert processor_image_size(load(tmp_path)) == size
