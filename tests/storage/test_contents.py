"""Everything that a file can hold comes out again, or is refused by name."""

import hashlib
import shutil

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx import TensorProto, helper, numpy_helper
from safetensors import safe_open

from onnxpass import InputError, load, save
from tests.storage.models import (
    chain,
    graph_only,
    move_out,
    names,
    parse,
    references,
    results,
    set_entry,
    write,
)

NUMERIC = [
    t for t in ir.DataType if t in TensorProto.DataType.values() and t.name not in ("UNDEFINED", "STRING")
]
OPTIONS = [{"embed_data": True}, {"size_threshold": 0}, {"size_threshold": 0, "data_format": "safetensors"}]


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("data", [None, "weights.bin"])
def test_every_dtype(tmp_path, options, data):
    arrays = {dtype.name: (np.arange(1101) % 2 + 1).astype(dtype.numpy()).reshape(3, -1) for dtype in NUMERIC}
    arrays |= {"empty": np.zeros((0, 3), np.float32), "text": np.array(["größe"] * 300, object)}
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    arrays["typed"] = np.arange(-600, 600).astype(np.int16)
    tensors.append(helper.make_tensor("typed", TensorProto.INT16, [1200], arrays["typed"]))
    source = write(tmp_path / "in.onnx", helper.make_model(helper.make_graph([], "g", [], [], tensors)), data)
    model = load(source)
    for dtype in NUMERIC:
        read = model.graph.initializers[dtype.name].const_value.numpy()
        np.testing.assert_array_equal(read, arrays[dtype.name], strict=True)
    saved = save(model, tmp_path / "m.onnx", **options)
    stored = {t.name: numpy_helper.to_array(t) for t in onnx.load(tmp_path / "m.onnx").graph.initializer}
    for name, array in arrays.items():
        np.testing.assert_array_equal(stored[name], array, strict=True)
    if "data_format" in options:
        assert len(safe_open(saved.files[1], "numpy").keys()) == len(NUMERIC) + 1


def nested_model(folder):
    model = parse(
        """g (float[512] x) => (float[512] y) <bool c = {1}> {
            w = Constant<value = float {0}>() a = Add(x, w) b = local.Shift(a)
            d = local.Shift<by = float {0}>(b)
            y = If(c) <then_branch = t () => (float[512] p) <float v = {0}> { p = Mul(d, v) },
                       else_branch = e () => (float[512] q) <float v = {0}> { q = Div(d, v) }> }
        <domain: "local", opset_import: ["" : 21]>
        Shift <by: tensor = float {0}> (u) => (v) {
            w = Constant<value = float {0}>() k = Constant<value: tensor = @by>()
            s = Mul(w, k) v = Sub(u, s) }"""
    )
    nodes, function = model.graph.node, model.functions[0]
    tensors = [nodes[0].attribute[0].t, nodes[3].attribute[0].t, function.node[0].attribute[0].t]
    tensors += [function.attribute_proto[0].t, *(branch.g.initializer[0] for branch in nodes[4].attribute)]
    folder.mkdir()
    for index, tensor in enumerate(tensors):
        tensor.CopyFrom(
            numpy_helper.from_array(np.linspace(1, index + 2, 512, dtype=np.float32), tensor.name)
        )
    onnx.save(model, folder / "whole.onnx")
    for tensor in tensors:
        move_out(tensor, folder, "weights.bin")
    return write(folder / "in.onnx", model)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("loader", [load, ir.load])
def test_tensors_in_attributes_subgraphs_and_functions(tmp_path, options, loader):
    source = nested_model(tmp_path / "src")
    expected = results(source.with_name("whole.onnx"))
    save(loader(source), tmp_path / "m.onnx", **options)
    shutil.rmtree(source.parent)
    assert results(tmp_path / "m.onnx") == expected
    assert "embed_data" in options or (tmp_path / "m.onnx").stat().st_size < 3 * 2048


def sparse(name="s"):
    values = numpy_helper.from_array(np.arange(1, 301, dtype=np.float32), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.arange(300) * 3), [1000])


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("constant", [False, True])
def test_sparse_tensors_survive_a_rename_and_stay_sparse(tmp_path, options, constant):
    proto = parse("g (float[1000] x) => (float[1000] y) <float one = {1}> { a = Add(x, s) y = Add(a, one) }")
    if constant:
        proto.graph.node.insert(0, helper.make_node("Constant", [], ["s"], sparse_value=sparse()))
    else:
        proto.graph.sparse_initializer.append(sparse())
    source, out = write(tmp_path / "in.onnx", proto), tmp_path / "m.onnx"
    model = load(source)
    model.graph[-2].inputs[1].name = "renamed"
    save(model, out, **options)
    model = load(out)
    save(model, out)
    graph = graph_only(out).graph
    assert graph.node[0].attribute[0].name == "sparse_value" if constant else graph.sparse_initializer
    assert results(out) == results(source)
    onnx.checker.check_model(out)
    ir.save(model, tmp_path / "dense.onnx")
    assert results(tmp_path / "dense.onnx") == results(source)


def test_a_sparse_attribute_and_tensor_metadata_are_unchanged(tmp_path):
    proto = chain()
    proto.graph.node.append(helper.make_node("Op", [], ["z"], domain="local", table=sparse()))
    proto.graph.initializer[1].doc_string = "the last weight"
    proto.graph.initializer[1].metadata_props.add(key="origin", value="here")
    path = write(tmp_path / "m.onnx", proto, data=None)
    for options in OPTIONS * 2 + OPTIONS[:1]:
        save(load(path), path, **options)
    graph = onnx.load(path).graph
    assert graph.node[-1] == proto.graph.node[-1] and graph.initializer[1:] == proto.graph.initializer[1:]


def test_map_types_and_the_types_of_function_inputs(tmp_path):
    proto = parse(
        """g (float[1, 2] x) => (seq(map(int64, float)) y) {
            a = local.F(x) y = ai.onnx.ml.ZipMap<classlabels_int64s = [3, 4]>(a) }
        <domain: "local", opset_import: ["" : 21]> F (float[1, 2] u) => (v) { v = Neg(u) }"""
    )
    proto.opset_import.add(domain="ai.onnx.ml", version=1)
    save(load(write(tmp_path / "in.onnx", proto)), tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    assert saved.graph.output == proto.graph.output
    assert (
        len(saved.functions[0].value_info) == 1
        and saved.functions[0].value_info == proto.functions[0].value_info
    )
    assert results(tmp_path / "m.onnx") == [[{3: -1, 4: -2}]]


@pytest.mark.parametrize(
    ("add", "words"),
    [
        (lambda model: model.training_info.add(), "training_info"),
        (lambda model: model.graph.initializer[1].segment.SetInParent(), "segment"),
        (
            lambda model: model.graph.node[0].attribute.append(helper.make_attribute("t", [sparse()])),
            "sparse",
        ),
        (
            lambda model: model.graph.initializer.append(model.graph.initializer[0]),
            "'flat' is defined 2 times",
        ),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(tmp_path, add, words):
    model = chain()
    add(model)
    with pytest.raises(InputError, match=words):
        load(write(tmp_path / "m.onnx", model))


def test_checksums_are_checked_and_renewed(tmp_path):
    def checksum(name):
        return hashlib.sha1((tmp_path / name).read_bytes()).hexdigest()

    source = write(tmp_path / "in.onnx")
    set_entry(source, "checksum", checksum("in.onnx.data"))
    save(load(source), tmp_path / "m.onnx")
    save(load(source), tmp_path / "shared.onnx", share_data=True)
    assert references(tmp_path / "m.onnx")["w0"]["checksum"] == checksum("m.onnx.data")
    assert references(tmp_path / "shared.onnx") == references(source)
    (tmp_path / "shared.onnx").unlink()
    model = load(source)
    for _ in range(2):
        save(model, source)
        assert references(source)["w0"]["checksum"] == checksum("in.onnx.data")
    set_entry(source, "checksum", "0" * 40)
    with pytest.raises(InputError, match="does not match its checksum"):
        save(load(source), tmp_path / "m.onnx")


def test_an_unknown_entry_is_not_moved(tmp_path):
    source = write(tmp_path / "in.onnx")
    set_entry(source, "prepacked_0", "key|0;16;0")
    with pytest.raises(InputError, match="prepacked_0"):
        save(load(source), tmp_path / "m.onnx")


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("recipe", "words"),
    [(lambda: ir.tensor([1.0]), "'w0' gave 4 bytes"), (lambda: 1 / 0, "'w0' cannot give its data")],
)
def test_a_broken_recipe_writes_nothing(tmp_path, options, recipe, words):
    model = ir.from_proto(chain())
    model.graph.initializers["w0"].const_value = ir.LazyTensor(recipe, ir.DataType.FLOAT, ir.Shape([64, 64]))
    with pytest.raises(InputError, match=words):
        save(model, tmp_path / "new/m.onnx", **options)
    assert not names(tmp_path)


def test_an_initializer_without_data_is_refused(tmp_path):
    model = ir.from_proto(chain())
    model.graph.initializers["w0"].const_value = None
    with pytest.raises(InputError, match="'w0' has no data"):
        save(model, tmp_path / "m.onnx")


@pytest.mark.parametrize("options", OPTIONS)
def test_tensors_that_pytorch_holds(tmp_path, options):
    torch = pytest.importorskip("torch")
    from onnx_ir.tensor_adapters import TorchTensor

    model = ir.from_proto(chain())
    for value in list(model.graph.initializers.values())[1:]:
        value.const_value = TorchTensor(torch.tensor(value.const_value.numpy().T.copy()).T)
    save(model, tmp_path / "m.onnx", **options)
    assert results(tmp_path / "m.onnx") == results(write(tmp_path / "in.onnx"))


def test_onnx_ir_can_save_a_loaded_model(tmp_path):
    source = write(tmp_path / "in.onnx")
    ir.save(load(source), tmp_path / "m.onnx", external_data="m.data")
    assert results(tmp_path / "m.onnx") == results(source)


@pytest.mark.parametrize("declared", [[], ["w"]])
def test_a_weight_has_a_value_info_only_if_it_had_one(tmp_path, declared):
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[2] x) => (float[2] y) '
        "<float[2] w = {1, 2}> { y = Add(x, w) }"
    )
    del proto.graph.value_info[:]
    proto.graph.value_info.extend(onnx.helper.make_tensor_value_info(name, 1, [2]) for name in declared)
    onnx.save(proto, tmp_path / "in.onnx")
    save(load(tmp_path / "in.onnx"), tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx").graph.value_info == proto.graph.value_info
