"""A fault at any file operation leaves the old model or the new one, and other models are never harmed."""

import builtins
import contextlib
import errno
import io
import itertools
import os
import resource
import shutil
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxpass import InputError, load, save
from onnxpass.tensors.layouts import transposed
from tests.storage.models import chain, contents, names, results, set_entry, write

OPERATIONS = [(io, "open"), (builtins, "open")] + [
    (os, name)
    for name in ("open", "mkdir", "scandir", "chmod", "copy_file_range", "fsync", "link", "replace", "unlink")
    if hasattr(os, name)
]
OVERWRITES = {
    "same names": ({"external_data": True}, {}),
    "fewer shards": ({"max_shard_size": 1}, {"max_shard_size": "40KB"}),
    "another format": ({"external_data": True}, {"data_format": "safetensors"}),
    "to one file": ({"external_data": True}, {"embed_data": True}),
    "from one file": ({"embed_data": True}, {"external_data": True}),
}


@contextlib.contextmanager
def around_file_operations(hook):
    """Call `hook` before and after each file operation, except those of the hook itself."""
    busy = False

    def call_hook():
        nonlocal busy
        if not busy:
            busy = True
            try:
                hook()
            finally:
                busy = False

    def wrap(operation):
        def wrapped(*arguments, **keywords):
            call_hook()
            result = operation(*arguments, **keywords)
            try:
                call_hook()
            except BaseException:
                getattr(result, "close", lambda: None)()
                raise
            return result

        return wrapped

    with pytest.MonkeyPatch.context() as patch:
        for module, name in OPERATIONS:
            patch.setattr(module, name, wrap(getattr(module, name)))
        yield


def without_links(*arguments):
    raise OSError(errno.EPERM, "no links here")


def changed(model):
    """Other numbers at other offsets, so that an old graph with new data, or the reverse, shows."""
    weights = model.graph.initializers
    weights.add(weights.pop("w3"))
    old = weights["w1"].const_value
    weights["w1"].const_value = ir.LazyTensor(lambda: ir.tensor(old.numpy().T), old.dtype, old.shape)
    return model


@pytest.fixture(params=OVERWRITES)
def overwrite(request, tmp_path):
    before, options = OVERWRITES[request.param]
    old, new = tmp_path / "old/m.onnx", tmp_path / "new/m.onnx"
    save(ir.from_proto(chain()), old, **before)
    save(changed(load(old)), new, **options)
    assert results(old) != results(new)
    return old, new, options


@pytest.mark.parametrize("fault", [OSError(errno.EIO, "Input/output error"), KeyboardInterrupt()], ids=repr)
def test_a_fault_at_every_file_operation(tmp_path, overwrite, fault):
    old, new, options = overwrite
    path, outcomes, expected = tmp_path / "work/m.onnx", set(), results(new)
    before, after = contents(old.parent), contents(new.parent)
    for step in itertools.count():
        shutil.rmtree(path.parent, ignore_errors=True)
        shutil.copytree(old.parent, path.parent)
        model, counter = changed(load(path)), itertools.count()

        def fail(counter=counter, step=step):
            if next(counter) == step:
                raise fault

        try:
            with around_file_operations(fail):
                save(model, path, **options)
        except InputError:
            assert contents(path.parent) == before
        except KeyboardInterrupt:
            pass
        else:
            assert path.read_bytes() != old.read_bytes()
        state = contents(path.parent)
        outcomes.add(state == before)
        if state != before:
            assert state == after or results(path) == expected
            save(model, path, **options)
            assert contents(path.parent) == after
        if next(counter) <= step:
            break
    assert outcomes == {False, True} and step > 10


@pytest.mark.parametrize("links", [True, False])
def test_a_kill_at_every_file_operation(tmp_path, monkeypatch, overwrite, links):
    """A killed process leaves the folder as it is at that moment."""
    old, new, options = overwrite
    either, states = [results(old), results(new)], []
    model = changed(load(old))
    if not links:
        monkeypatch.setattr(os, "link", without_links)
    with around_file_operations(lambda: states.append(contents(old.parent))):
        save(model, old, **options)
    assert states[-1] == contents(new.parent)
    for index, (state, _) in enumerate(itertools.groupby(states)):
        path = tmp_path / f"killed{index}/m.onnx"
        path.parent.mkdir()
        for name, content in state.items():
            path.with_name(name).write_bytes(content)
        assert results(path) in either
        save(model, path, **options)
        assert contents(path.parent) == contents(new.parent)


@pytest.mark.parametrize("limit", [100, 20_000, 49_100, 65_500])
def test_a_full_disk_changes_nothing(tmp_path, limit):
    path = write(tmp_path / "m.onnx")
    model, before, limits = load(path), contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    model.graph.initializers["w1"].const_value = ir.tensor(np.ones((64, 64), np.float32))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        with pytest.raises(InputError, match="free some space"):
            save(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


def test_free_space_is_checked_first(tmp_path):
    model = ir.from_proto(chain())
    model.graph.initializers["w0"].const_value = ir.LazyTensor(
        pytest.fail, ir.DataType.UINT8, ir.Shape([1 << 55])
    )
    with pytest.raises(InputError, match="is free"):
        save(model, tmp_path / "new/m.onnx")
    assert not names(tmp_path)


def test_saves_to_one_path_take_turns(tmp_path):
    sources = [write(tmp_path / f"{seed}/in.onnx", chain(seed=seed)) for seed in range(4)]
    out = tmp_path / "out/m.onnx"
    with ThreadPoolExecutor(4) as pool:
        saved = list(pool.map(lambda source: save(load(source), out), sources * 4))
    assert names(out.parent) == ["m.onnx", "m.onnx.data"] and not any(each.notes for each in saved)
    assert results(out) in [results(source) for source in sources]


def test_another_thread_may_load_during_a_save(tmp_path):
    source, out = write(tmp_path / "src/m.onnx", chain(200, 16)), tmp_path / "out/m.onnx"
    models, interval = [load(source) for _ in range(5)], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(lambda: [load(source) for _ in range(10)])
            while not loading.done() or not out.exists():
                save(models[0], out)
    finally:
        sys.setswitchinterval(interval)
    assert len(loading.result()) == 10 and results(out) == results(source)


def test_permissions_are_kept(tmp_path):
    path = write(tmp_path / "m.onnx")
    path.chmod(0o640)
    (tmp_path / "m.onnx.data").chmod(0o600)
    assert [stat.S_IMODE(file.stat().st_mode) for file in save(load(path), path).files] == [0o640, 0o600]


@pytest.mark.parametrize("options", [{"data_format": "safetensors"}, {"max_shard_size": 1}])
def test_private_weights_stay_private_under_another_name(tmp_path, options):
    path = write(tmp_path / "m.onnx")
    (tmp_path / "m.onnx.data").chmod(0o600)
    data = save(load(path), path, **options).files[1:]
    assert {stat.S_IMODE(file.stat().st_mode) for file in data} == {0o600}


def test_a_file_outside_the_folder_is_not_the_old_models_data(tmp_path):
    out = write(tmp_path / "out/m.onnx", data="../elsewhere")
    (tmp_path / "elsewhere").chmod(0o777)
    out.chmod(0o2640)
    saved = save(ir.from_proto(chain()), out, external_data=True)
    assert {stat.S_IMODE(file.stat().st_mode) for file in saved.files} == {0o640} and not saved.notes


def test_the_owner_and_the_group_are_kept(tmp_path):
    path = write(tmp_path / "m.onnx")
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), max([os.getegid(), *os.getgroups()]))
    for file in tmp_path.iterdir():
        os.chown(file, *owner)
    assert {(file.stat().st_uid, file.stat().st_gid) for file in save(load(path), path).files} == {owner}


@pytest.mark.parametrize(
    ("out", "words"),
    [
        ("", "directory"),
        ("new/", "directory"),
        ("new/.", "directory"),
        ("c:m.onnx", "Windows"),
        ("\udcff.onnx", "UTF-8"),
        ("a\0.onnx", "not a path"),
        ("m.onnx/a.onnx", "is a file"),
        ("m.onnx.data", "data of m.onnx"),
    ],
)
def test_outputs_that_cannot_be(tmp_path, out, words):
    model, before = load(write(tmp_path / "m.onnx")), contents(tmp_path)
    with pytest.raises(InputError, match=words):
        save(model, f"{tmp_path}/{out}")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("other", ["shared.onnx", "m.onnx.bak", "../above.onnx"])
@pytest.mark.parametrize("options", [{}, {"embed_data": True}])
@pytest.mark.parametrize("small", [10, 1 << 20])
def test_data_that_another_model_uses_is_left_alone(tmp_path, monkeypatch, other, options, small):
    monkeypatch.setattr("onnxpass.storage.commit.neighbours._SMALL_GRAPH", small)
    path = write(tmp_path / "src/m.onnx")
    expected, model = results(path), load(path)
    save(model, path.parent / other, share_data=True)
    saved = save(changed(load(path)), path, **options)
    assert results(path.parent / other) == expected != results(path)
    assert options or "still uses m.onnx.data" in saved.notes[0]
    (path.parent / other).unlink()
    save(load(path), path, external_data=True)
    assert names(path.parent) == ["m.onnx", "m.onnx.data"]


def test_the_inputs_data_is_spared_even_behind_a_link(tmp_path):
    source = write(tmp_path / "in.onnx")
    expected = results(source)
    (tmp_path / "in.onnx.data").rename(tmp_path / "m.onnx.data")
    (tmp_path / "in.onnx.data").symlink_to("m.onnx.data")
    assert save(changed(load(source)), tmp_path / "m.onnx").files[1].name == "m.onnx.alt1.data"
    assert results(source) == expected


def test_only_the_outputs_own_files_are_removed(tmp_path):
    mine = ["m.onnx.notes", "m.onnx.2024.data", "m.onnx.data.bak", "xm.onnx.data", "m.safetensors"]
    for name in mine:
        (tmp_path / name).write_text("mine")
    path = write(tmp_path / "m.onnx", data="weights.bin")
    (note,) = save(load(path), path, data_suffix=".data").notes
    assert "removed" in note and "weights.bin" in note
    assert names(tmp_path) == sorted([*mine, "m.onnx", "m.onnx.data"])


@pytest.mark.parametrize("options", [{}, {"embed_data": True}, {"data_format": "safetensors"}])
def test_a_checkpoint_that_is_named_like_the_output_is_left_alone(tmp_path, options):
    source, out = write(tmp_path / "src/m.onnx"), tmp_path / "model"
    mine = dict.fromkeys(["model.safetensors", "model-00001-of-00002.safetensors"], b"a checkpoint")
    for name, content in mine.items():
        (tmp_path / name).write_bytes(content)
    first, second = (save(load(source), out, **options).files for _ in range(2))
    assert first == second and results(out) == results(source)
    assert contents(tmp_path) == mine | {file.name: file.read_bytes() for file in first}


def test_data_whose_model_went_elsewhere_is_not_stale(tmp_path):
    write(tmp_path / "m.onnx").unlink()
    save(ir.from_proto(chain()), tmp_path / "m.onnx")
    assert names(tmp_path) == ["m.onnx", "m.onnx.data"]


def test_data_that_an_earlier_output_only_borrowed_is_kept(tmp_path):
    source, out = write(tmp_path / "in.onnx"), tmp_path / "m.onnx"
    save(load(source), out, share_data=True)
    source.unlink()
    assert "no longer uses" in save(ir.from_proto(chain()), out).notes[0]
    assert names(tmp_path) == ["in.onnx.data", "m.onnx"]


def view_of(path, weight):
    """A model beside `path` that reads its one weight from the middle of that file."""
    view = write(path.with_name("view.onnx"), chain(1), data="unused")
    path.with_name("unused").unlink()
    set_entry(view, "location", path.name)
    set_entry(view, "offset", str(path.read_bytes().index(weight.raw_data)))
    return view


def test_an_array_that_the_model_read_in_place_is_kept(tmp_path):
    weight = chain(1).graph.initializer[1]
    np.save(tmp_path / "w0.npy", onnx.numpy_helper.to_array(weight))
    view = view_of(tmp_path / "w0.npy", weight)
    assert "no longer uses" in save(load(view), view).notes[0] and "w0.npy" in names(tmp_path)


def test_a_model_that_is_another_models_data_is_kept(tmp_path):
    whole = write(tmp_path / "whole.onnx", chain(1), data=None)
    view, expected = view_of(whole, chain(1).graph.initializer[1]), results(whole)
    with pytest.raises(InputError, match=r"data of view\.onnx"):
        save(ir.from_proto(chain()), whole)
    save(load(view), view)
    assert results(view) == results(whole) == expected


@pytest.mark.parametrize(("data", "more"), [("model.safetensors", 0), ("archive.bin", 100_000)])
def test_a_file_with_other_uses_is_kept_and_mentioned(tmp_path, data, more):
    path = write(tmp_path / "m.onnx", data=data)
    with (tmp_path / data).open("ab") as file:
        file.write(bytes(more))
    assert data in save(load(path), path).notes[0] and data in names(tmp_path)


@pytest.mark.parametrize("options", [{}, {"embed_data": True}, {"max_shard_size": 1}])
@pytest.mark.parametrize("worth_holding", [0, 1 << 30])
@pytest.mark.parametrize("data", ["m.onnx.data", "{tensor}"])
def test_models_in_memory_outlive_their_source(tmp_path, monkeypatch, options, worth_holding, data):
    monkeypatch.setattr("onnxpass.storage.commit.live_tensors._WORTH_HOLDING", worth_holding)
    path = write(tmp_path / "src/m.onnx", data=data)
    original, untouched, model = results(path), load(path), changed(load(path))
    clone = model.clone()
    save(model, tmp_path / "expected.onnx")
    for _ in range(2):
        save(model, path, **options)
    for name, survivor in {"model": model, "clone": clone, "untouched": untouched}.items():
        save(survivor, tmp_path / f"{name}.onnx", share_data=name == "clone")
    for same in (path, tmp_path / "model.onnx", tmp_path / "clone.onnx"):
        assert results(same) == results(tmp_path / "expected.onnx")
    assert results(tmp_path / "untouched.onnx") == original


@pytest.mark.parametrize("options", [{}, {"embed_data": True}])
def test_a_model_from_onnx_ir_outlives_its_source(tmp_path, options):
    path = write(tmp_path / "m.onnx")
    model = changed(ir.load(path))
    weight = model.graph.initializers["w2"]
    weight.const_value = recipe = transposed(weight.const_value, (1, 0))
    save(model, tmp_path / "expected.onnx")
    save(model, path, **options)
    save(model, tmp_path / "again.onnx")
    assert results(path) == results(tmp_path / "again.onnx") == results(tmp_path / "expected.onnx")
    with pytest.raises(ValueError, match="invalidated"):
        recipe.numpy()


def test_a_lazy_tensor_of_another_library_never_reads_the_new_file(tmp_path):
    path = write(tmp_path / "m.onnx")
    model = load(path)
    model.graph.initializers["w1"].const_value = changed(ir.load(path)).graph.initializers["w1"].const_value
    save(model, tmp_path / "expected.onnx")
    model.graph.initializers.add(model.graph.initializers.pop("w3"))
    save(model, path)
    save(model, tmp_path / "again.onnx")
    assert results(path) == results(tmp_path / "again.onnx") == results(tmp_path / "expected.onnx")


def test_a_model_does_not_come_to_depend_on_its_output(tmp_path):
    model, out = changed(load(write(tmp_path / "in.onnx"))), tmp_path / "out/m.onnx"
    for _ in range(2):
        save(model, out)
    expected = results(out)
    shutil.rmtree(out.parent)
    save(model, out)
    assert results(out) == expected
