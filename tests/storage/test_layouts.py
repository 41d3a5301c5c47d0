import argparse
import errno
import io
import os
import resource
import shutil
import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import numpy_helper
from rich.console import Console
from safetensors.numpy import load_file

from onnxpass import InputError, load, save
from onnxpass.cli.storage_flags import add_storage_flags, storage_options
from onnxpass.storage.write import duplicates
from onnxpass.views.save_progress import save_progress
from tests.storage.models import chain, contents, names, references, results, set_entry, write

TWO_SHARDS = ["m.onnx-00001-of-00002", "m.onnx-00002-of-00002"]
LAYOUTS = [
    ({"embed_data": True}, []),
    ({"external_data": True}, ["m.onnx.data"]),
    ({"size_threshold": 0}, ["m.onnx.data"]),
    ({"max_shard_size": "40KB"}, [f"{shard}.data" for shard in TWO_SHARDS]),
    ({"data_format": "safetensors"}, ["m.onnx.safetensors"]),
    ({"data_format": "safetensors", "max_shard_size": 40_000}, [f"{s}.safetensors" for s in TWO_SHARDS]),
]


@pytest.mark.parametrize("data", [None, "weights.bin", "{tensor}"])
@pytest.mark.parametrize(("options", "data_files"), LAYOUTS)
def test_each_layout_is_complete_and_is_kept(tmp_path, data, options, data_files):
    source, out = write(tmp_path / "my módels/in.onnx", data=data), tmp_path / "new földer/deep/m.onnx"
    expected = results(source)
    saved = save(load(source), out, **options)
    shutil.rmtree(source.parent)
    assert [file.name for file in saved.files] == names(out.parent) == ["m.onnx", *data_files]
    assert saved.bytes_written == sum(file.stat().st_size for file in saved.files)
    assert results(out) == expected
    onnx.checker.check_model(out, full_check=True)
    before = contents(out.parent)
    save(load(out), out)
    assert contents(out.parent) == before


@pytest.mark.parametrize("data_format", ["plain", "safetensors"])
@pytest.mark.parametrize("limit", range(32_700, 33_100, 50))
def test_no_shard_passes_the_limit(tmp_path, data_format, limit):
    saved = save(ir.from_proto(chain()), tmp_path / "m.onnx", max_shard_size=limit, data_format=data_format)
    assert max(file.stat().st_size for file in saved.files) <= limit and not saved.notes


def test_a_clone_keeps_the_layout_when_every_weight_is_new(tmp_path):
    model = load(write(tmp_path / "in.onnx")).clone()
    for value in model.graph.initializers.values():
        value.const_value = ir.tensor(value.const_value.numpy())
    assert len(save(model, tmp_path / "m.onnx").files) == 2


def test_a_tensor_larger_than_a_shard_is_mentioned(tmp_path):
    saved = save(ir.from_proto(chain()), tmp_path / "m.onnx", max_shard_size=100)
    assert len(saved.files) == 5 and "never split" in saved.notes[0]


def test_the_safetensors_library_reads_the_weights(tmp_path):
    save(ir.from_proto(chain()), tmp_path / "m.onnx", data_format="safetensors")
    stored = load_file(tmp_path / "m.onnx.safetensors")
    for tensor in chain().graph.initializer[1:]:
        np.testing.assert_array_equal(stored[tensor.name], numpy_helper.to_array(tensor), strict=True)


def test_large_tensors_are_aligned(tmp_path):
    model = chain()
    for name, size in {"odd": 1027, "large": 1 << 20, "odder": 1029, "medium": 1 << 15}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.ones(size, np.uint8), name))
    save(ir.from_proto(model), tmp_path / "m.onnx", external_data=True)
    offsets = {name: int(entry["offset"]) for name, entry in references(tmp_path / "m.onnx").items()}
    assert offsets["large"] % 65536 == offsets["medium"] % 4096 == offsets["odder"] % 64 == 0


def test_a_shared_range_is_written_once(tmp_path):
    source = write(tmp_path / "in.onnx")
    set_entry(source, "offset", "3")
    save(load(source), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx.data").stat().st_size == 64 * 64 * 4
    assert results(tmp_path / "m.onnx") == results(source)


def test_one_tensor_object_under_two_names(tmp_path):
    model = ir.from_proto(chain())
    weights = model.graph.initializers
    weights["w1"].const_value = tensor = weights["w0"].const_value
    save(model, tmp_path / "one.onnx")
    save(model, tmp_path / "two.onnx", external_data=True)
    stored = references(tmp_path / "two.onnx")
    assert stored["w0"] == stored["w1"] and tensor.name == "w0" and weights["w1"].const_value is tensor
    assert results(tmp_path / "one.onnx") == results(tmp_path / "two.onnx")


@pytest.mark.parametrize("data", [None, "weights.bin"])
def test_equal_weights_are_stored_once(tmp_path, monkeypatch, data):
    model = chain(6)
    first, twin, nearly = model.graph.initializer[1:4]
    twin.raw_data = first.raw_data
    nearly.raw_data = first.raw_data[:4000] + bytes(4) + first.raw_data[4004:]
    source, hashed, digest = write(tmp_path / "in.onnx", model, data), [], duplicates._digest
    monkeypatch.setattr(duplicates, "_digest", lambda tensor: hashed.append(tensor.name) or digest(tensor))
    saved = save(load(source), tmp_path / "m.onnx", dedupe_weights=True)
    assert sorted(hashed) == ["w3", "w4", "w5"]
    assert saved.bytes_written // (64 * 64 * 4) == 5 and "16.0 KiB" in saved.notes[0]
    assert results(tmp_path / "m.onnx") == results(source)


def test_a_weight_that_callers_can_override_keeps_its_name(tmp_path):
    model = chain()
    model.graph.initializer[2].raw_data = model.graph.initializer[1].raw_data
    model.graph.input.append(onnx.helper.make_tensor_value_info("w2", onnx.TensorProto.FLOAT, [64, 64]))
    save(ir.from_proto(model), tmp_path / "m.onnx", dedupe_weights=True)
    assert [node.input for node in onnx.load(tmp_path / "m.onnx").graph.node] == [
        node.input for node in model.graph.node
    ]


def test_three_gibibytes_are_not_embedded_and_not_read(tmp_path):
    model = ir.from_proto(chain())
    model.graph.initializers["w0"].const_value = ir.LazyTensor(
        pytest.fail, ir.DataType.UINT8, ir.Shape([3 << 30])
    )
    with pytest.raises(InputError, match=r"3\.0 GiB.*leave out --embed-data"):
        save(model, tmp_path / "m.onnx", embed_data=True)
    assert not names(tmp_path)


def test_a_model_too_large_for_protobuf_moves_out_by_itself(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxpass.storage.write.plan.MAX_GRAPH_BYTES", 50_000)
    source = write(tmp_path / "in.onnx", data=None)
    saved = save(load(source), tmp_path / "m.onnx")
    assert len(saved.files) == 2 and "moved to external data" in saved.notes[0]
    assert results(tmp_path / "m.onnx") == results(source)


def test_sharing_writes_only_new_tensors(tmp_path):
    source = write(tmp_path / "in.onnx")
    model = load(source)
    assert len(save(model, tmp_path / "same.onnx", share_data=True).files) == 1
    assert results(tmp_path / "same.onnx") == results(source)
    model.graph.initializers["w1"].const_value = ir.tensor(np.eye(64, dtype=np.float32))
    save(model, tmp_path / "whole/m.onnx")
    for out, own in {"m.onnx": "m.onnx.data", "in.onnx": "in.onnx.alt1.data"}.items():
        save(model, tmp_path / out, share_data=True)
        assert (tmp_path / own).stat().st_size == 64 * 64 * 4
        assert results(tmp_path / out) == results(tmp_path / "whole/m.onnx")
    with pytest.raises(InputError, match="cannot reach"):
        save(model, tmp_path / "elsewhere/m.onnx", share_data=True)


def test_many_files_become_one_with_few_descriptors(tmp_path):
    path = write(tmp_path / "m.onnx", chain(300, 16), data="{tensor}")
    expected, limits = results(path), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(names("/dev/fd")) + 32, limits[1]))
    try:
        model = load(path)
        arrays = [value.const_value.numpy() for value in model.graph.initializers.values()]
        save(model, path)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert len(arrays) == 301 and names(tmp_path) == ["m.onnx", "m.onnx.data"] and results(path) == expected


@pytest.mark.parametrize("kernel_bytes", [None, 0, 1000, 1 << 40])
def test_copying_streams_with_or_without_the_kernel(tmp_path, monkeypatch, kernel_bytes):
    proto = chain()
    proto.graph.initializer.append(numpy_helper.from_array(np.arange(1 << 21), "large"))
    model, copy = load(write(tmp_path / "in.onnx", proto)), getattr(os, "copy_file_range", None)

    def gives_up(source, target, count, start, place):
        if not copy or place >= kernel_bytes:
            raise OSError(errno.EXDEV, "another device")
        return copy(source, target, min(count, kernel_bytes), start, place)

    monkeypatch.delattr(os, "copy_file_range", raising=False)
    if kernel_bytes is not None:
        monkeypatch.setattr(os, "copy_file_range", gives_up, raising=False)
    tracemalloc.start()
    save(model, tmp_path / "m.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20
    stored, given = (onnx.load(tmp_path / name).graph.initializer for name in ("m.onnx", "in.onnx"))
    assert [tensor.raw_data for tensor in stored] == [tensor.raw_data for tensor in given]


@pytest.mark.parametrize("terminal", [True, False])
def test_the_bar_shows_only_on_a_terminal(tmp_path, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    console = Console(file=io.StringIO(), force_terminal=terminal, width=100)
    with save_progress(console) as progress:
        save(ir.from_proto(chain()), tmp_path / "m.onnx", external_data=True, progress=progress)
    printed = console.file.getvalue()
    assert "64.0/64.0 KiB" in printed if terminal else printed == ""


def flags(text):
    parser = argparse.ArgumentParser()
    add_storage_flags(parser)
    return storage_options(parser.parse_args(text.split()))


def test_the_flags_are_the_keywords_of_save(tmp_path):
    options = flags("--max-shard-size 40KB --data-format safetensors --size-threshold 0 --dedupe-weights")
    saved = save(ir.from_proto(chain()), tmp_path / "m.onnx", **options)
    assert [file.suffix for file in saved.files] == [".onnx", ".safetensors", ".safetensors"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("--embed-data --external-data", "contradict"),
        ("--embed-data --size-threshold 0", "contradict"),
        ("--share-data --max-shard-size 1GB", "contradict"),
        ("--max-shard-size 0", "more than 0"),
        ("--size-threshold big", "not a size"),
    ],
)
def test_bad_flags(text, words):
    with pytest.raises(InputError, match=words):
        flags(text)


@pytest.mark.parametrize("data", ["m.onnx_data", "weights.bin"])
def test_a_model_saved_over_itself_keeps_its_datas_name(tmp_path, data):
    path = write(tmp_path / "m.onnx", data=data)
    expected, model = results(path), load(path)
    for _ in range(2):
        assert not save(model, path).notes
        assert (names(tmp_path), results(path)) == (["m.onnx", data], expected)


def test_data_can_be_named_as_optimum_fetches_it(tmp_path):
    path, out = write(tmp_path / "in/m.onnx"), tmp_path / "out/m.onnx"
    save(load(path), out, data_suffix="_data", max_shard_size="40KB")
    assert names(out.parent) == ["m.onnx", "m.onnx_data", "m.onnx_data_1"]
    save(load(out), out, external_data=True)
    assert (names(out.parent), results(out)) == (["m.onnx", "m.onnx_data"], results(path))
    save(load(out), out, data_suffix=".data")
    assert (names(out.parent), results(out)) == (["m.onnx", "m.onnx.data"], results(path))


def test_data_never_gets_a_name_that_differs_from_another_only_in_case(tmp_path):
    path = write(tmp_path / "Model.onnx")
    saved = save(load(path), tmp_path / "model.onnx")
    assert len({name.lower() for name in names(tmp_path) if name.endswith("data")}) == 2
    assert results(saved.files[0]) == results(path)
