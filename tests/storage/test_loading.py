import gc
import os

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxpass import InputError, load, save
from onnxpass.cli import main
from onnxpass.storage import missing_data
from tests.storage.models import chain, contents, names, parse, results, set_entry, write

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def refusal(path):
    with pytest.raises(InputError) as caught:
        load(path)
    message = str(caught.value)
    assert "\n" not in message and str(path) in message
    assert gc.isenabled()
    return message


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "empty"),
        (chain().SerializeToString()[:9000], "truncated"),
        (b"PK\x03\x04 a checkpoint", "not an ONNX model"),
        (b'{"graph": 1}', "not an ONNX model"),
        (numpy_helper.from_array(np.ones(3)).SerializeToString(), "not an ONNX model"),
        (POINTER, "Git LFS pointer"),
        (chain().SerializeToString() + b"\xf8\x7f\x01", "upgrade onnx"),
    ],
    ids=["empty", "truncated", "zip", "json", "tensor", "pointer", "unknown field"],
)
def test_a_bad_file_is_named(tmp_path, content, words):
    (tmp_path / "m.onnx").write_bytes(content)
    assert words in refusal(tmp_path / "m.onnx")


def test_what_is_not_a_model_file(tmp_path):
    assert "no such file" in refusal(tmp_path / "m.onnx")
    assert "directory" in refusal(tmp_path)
    with pytest.raises(InputError, match="ModelProto is not a path"):
        load(chain())
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(3 << 30)
    assert "3.0 GiB" in refusal(tmp_path / "huge")


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    path = write(tmp_path / "m.onnx", chain(2, 16))
    whole, random, refused = path.read_bytes(), np.random.default_rng(0), 0
    for index in range(len(whole)):
        for damaged in (whole[:index], whole[:index] + random.bytes(1) + whole[index + 1 :]):
            path.write_bytes(damaged)
            try:
                load(path)
            except InputError as error:
                refused += "\n" not in str(error)
    assert refused > len(whole)


BRANCHES = """<then_branch = t () => (float[1] p) {{ p = Neg({}) }},
               else_branch = e () => (float[1] q) {{ q = Abs(x) }}>"""


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("a = Neg(y) y = If(c) " + BRANCHES.format("a"), "cycle"),
        ("y = Add(x, ghost)", "'ghost', which nothing defines"),
        ("y = If(c) " + BRANCHES.format("ghost"), "'ghost', which nothing defines"),
        ("a = Neg(x)", "output 'y'"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined 2 times"),
        (
            'y = local.F(x) } <domain: "local", opset_import: ["local": 1]> F (a) => (b) { b = local.F(a)',
            "itself",
        ),
    ],
)
def test_bad_wiring(tmp_path, caplog, body, words):
    model = parse(f"g (float[1] x) => (float[1] y) <bool c = {{1}}> {{ {body} }}")
    assert words in refusal(write(tmp_path / "m.onnx", model))
    assert not caplog.records


def test_an_unsorted_graph_is_sorted(tmp_path):
    body = f"y = If(c) {BRANCHES.format('b')} b = Exp(a) a = Neg(x)"
    path = write(tmp_path / "m.onnx", parse(f"g (float[1] x) => (float[1] y) <bool c = {{1}}> {{ {body} }}"))
    model = load(path)
    assert [node.op_type for node in model.graph] == ["Neg", "Exp", "If"]
    save(model, tmp_path / "out.onnx")
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_embedded_data_must_fit_its_shape(tmp_path):
    model = chain()
    model.graph.initializer[1].raw_data = b"1234"
    assert "'w3' does not fit" in refusal(write(tmp_path / "m.onnx", model, data=None))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data.unlink(), "is missing"),
        (lambda data: os.truncate(data, 60_000), "'w3': data file 'm.onnx.data' is too short"),
        (lambda data: data.write_bytes(POINTER), "Git LFS pointer"),
        (lambda data: (data.unlink(), os.mkfifo(data)), "not a regular file"),
        (lambda data: (data.unlink(), data.symlink_to(data.name)), "cannot be read"),
        (lambda data: set_entry(data.with_suffix(""), "length", "12"), "takes 16,384"),
    ],
    ids=["missing", "short", "pointer", "pipe", "loop", "length"],
)
def test_bad_data_is_refused_but_can_be_inspected(tmp_path, damage, words):
    path = write(tmp_path / "m.onnx")
    assert missing_data(load(path)) == []
    damage(tmp_path / "m.onnx.data")
    assert words in refusal(path)
    model = load(path, check_data=False)
    (line,) = missing_data(model)
    assert words in line and "'w3'" in line and "m.onnx.data" in line
    for use in (
        model.graph.initializers["w3"].const_value.numpy,
        lambda: save(model, tmp_path / "new/m.onnx"),
    ):
        with pytest.raises(InputError, match=r"m\.onnx\.data"):
            use()
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("field", "words"),
    [
        (onnx.ModelProto(training_info=[{}]).SerializeToString(), "training_info"),
        (b"\xf8\x7f\x01", "upgrade"),
    ],
)
def test_what_a_save_would_lose_can_be_inspected(tmp_path, capsys, field, words):
    path = tmp_path / "m.onnx"
    path.write_bytes(chain().SerializeToString() + field)
    assert main(["inspect", str(path), "--json"]) == 0 and "h0" in capsys.readouterr().out
    with pytest.raises(InputError, match=words):
        save(load(path, check_data=False).clone(), tmp_path / "out.onnx")
    assert names(tmp_path) == ["m.onnx"]


@pytest.mark.parametrize(
    "location", ["../mine.bin", "{}/mine.bin", "a/../../mine.bin", "link", "up/mine.bin"]
)
def test_a_location_may_not_leave_the_folder(tmp_path, monkeypatch, location):
    path = write(tmp_path / "src/m.onnx")
    (tmp_path / "src/m.onnx.data").rename(tmp_path / "mine.bin")
    (tmp_path / "src/link").symlink_to("../mine.bin")
    (tmp_path / "src/up").symlink_to("..")
    set_entry(path, "location", location.format(tmp_path))
    monkeypatch.chdir(path.parent)
    assert "the model's folder" in refusal("m.onnx")


@pytest.mark.parametrize("seed", range(2))
def test_any_reference_is_refused_or_gives_exactly_its_bytes(tmp_path, seed):
    random, folder, loaded = np.random.default_rng(seed), tmp_path / "src", 0
    (folder / "sub").mkdir(parents=True)
    inside = {name: random.bytes(600) for name in ("a", "sub/b", "é ü")}
    for name, content in inside.items():
        (folder / name).write_bytes(content)
    (tmp_path / "outside").write_bytes(bytes(600))
    (folder / "near").symlink_to("a")
    (folder / "far").symlink_to("../outside")
    inside |= dict.fromkeys(["./a", "sub/../a", "near"], inside["a"])
    bad_locations = ["", ".", "sub", "far", "a\0", "gone", "x" * 300, "../outside", str(folder / "a"), None]
    bad_numbers = ["-1", "", " 1", "1.0", "0x10", "٣", "9" * 19, "9" * 5000]

    def pick(good, bad):
        choices = bad if random.random() < 0.15 else good
        return choices[random.integers(len(choices))]

    for _ in range(150):
        size, offset = int(random.integers(1, 200)), pick([None, 0, int(random.integers(600))], bad_numbers)
        location, length = pick(list(inside), bad_locations), pick([None, 2 * size], [0, size, *bad_numbers])
        model = parse("g () => (uint16[N] y) { y = Identity(w) }")
        tensor = model.graph.initializer.add(name="w", dims=[size], data_type=onnx.TensorProto.UINT16)
        tensor.data_location = tensor.EXTERNAL
        for key, value in {"location": location, "offset": offset, "length": length}.items():
            if value is not None:
                tensor.external_data.add(key=key, value=str(value))
        path = write(folder / "m.onnx", model)
        is_sound = location in inside and not isinstance(offset, str) and length in (None, 2 * size)
        if not is_sound or len(expected := inside[location][offset:][: 2 * size]) < 2 * size:
            assert "'w'" in (message := refusal(path)) and len(message) < 1000
            continue
        options = [{"embed_data": True}, {"size_threshold": 0}, {"share_data": True}][loaded % 3]
        save(load(path), folder / "out.onnx", **options)
        assert onnx.load(folder / "out.onnx").graph.initializer[0].raw_data == expected
        loaded += 1
    assert 50 < loaded < 120
    assert all((folder / name).read_bytes() == content for name, content in inside.items())


def test_hard_links_and_a_change_of_directory(tmp_path, monkeypatch):
    expected = results(write(tmp_path / "src/m.onnx"))
    os.link(tmp_path / "src/m.onnx.data", tmp_path / "backup")
    monkeypatch.chdir(tmp_path / "src")
    model = load("m.onnx")
    monkeypatch.chdir(tmp_path)
    save(model, "out.onnx")
    assert results(tmp_path / "out.onnx") == expected


def test_a_hub_cache_is_read_and_never_written_through(tmp_path):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/1/onnx"
    path = write(snapshot / "m.onnx")
    expected = results(path)
    blobs.mkdir()
    for index, name in enumerate(names(snapshot)):
        (snapshot / name).rename(blobs / str(index))
        (snapshot / name).symlink_to(f"../../../blobs/{index}")
    before = contents(blobs)
    model = load(path)
    with pytest.raises(InputError, match="cannot reach"):
        save(model, snapshot / "shared.onnx", share_data=True)
    assert "was a link" in save(model, path).notes[0]
    save(model, tmp_path / "out.onnx")
    assert results(path) == results(tmp_path / "out.onnx") == expected
    assert contents(blobs) == before and names(snapshot) == ["m.onnx", "m.onnx.data"]


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_hub_cache_with_a_shared_store(tmp_path, is_marked):
    store, repository = tmp_path / "blobs", tmp_path / "models--a--b"
    path = write(repository / "snapshots/1/m.onnx")
    expected = results(path)
    for folder in (store / "ab", repository / "blobs"):
        folder.mkdir(parents=True)
    for index, name in enumerate(names(path.parent)):
        (path.parent / name).rename(store / f"ab/{index}")
        (repository / f"blobs/{index}").symlink_to(f"../../blobs/ab/{index}")
        (path.parent / name).symlink_to(f"../../blobs/{index}")
    if not is_marked:
        with pytest.raises(InputError, match="leaves the model's folder"):
            load(path)
        return
    (store / ".huggingface-shared-blobs").touch()
    assert results(save(load(path), tmp_path / "out.onnx").files[0]) == expected


@pytest.mark.parametrize("replaced", [False, True])
def test_a_tensor_notices_that_its_file_changed(tmp_path, replaced):
    path, data = write(tmp_path / "m.onnx"), tmp_path / "m.onnx.data"
    os.utime(data, (0, 0))
    model = load(path)
    other = bytes(data.stat().st_size)
    if replaced:
        (tmp_path / "other").write_bytes(other)
        os.utime(tmp_path / "other", (0, 0))
        (tmp_path / "other").replace(data)
    else:
        data.write_bytes(other)
    tensor = model.graph.initializers["w0"].const_value
    saves = [
        lambda shared=shared: save(model, tmp_path / "o.onnx", share_data=shared) for shared in (False, True)
    ]
    for use in (tensor.numpy, tensor.tobytes, *saves):
        with pytest.raises(InputError, match="has changed"):
            use()
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]
