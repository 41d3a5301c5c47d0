from onnxpass.graph.scopes import FX_NODE, Frame, set_scope
from onnxpass.passes import RestoreNames
from tests.passes.optimizing import floats, parse, rewritten

TWO_PRODUCTS = "(float[N,4] x) => (float[N,4] y) { h = MatMul(x, val_1) y = MatMul(h, val_2) }"


def place(node, path, parameter=None):
    set_scope(node, (Frame("", "net.Net"), Frame(path, "torch.nn.Linear")))
    if parameter:
        node.metadata_props[FX_NODE] = f"%linear = call_function[target=linear](args = (%x, %p_{parameter}))"


def restored(model):
    rewritten(RestoreNames(), model)
    return sorted(model.graph.initializers)


def two_products():
    return parse(TWO_PRODUCTS, val_1=floats(4, 4), val_2=-floats(4, 4))


def test_a_dynamo_export_is_named_from_its_records():
    model = two_products()
    place(model.graph[0], "layers.0.q_proj", "layers_0_q_proj_weight")
    assert restored(model) == ["layers.0.q_proj.weight", "val_2"]


def test_two_copies_of_one_parameter_get_two_names():
    model = two_products()
    for node in model.graph:
        place(node, "fc", "fc_weight")
    assert restored(model) == ["fc.weight", "fc.weight_1"]


def test_a_torchscript_export_is_named_from_its_nodes_paths():
    model = two_products()
    model.graph[0].name, model.graph[1].name = "/layer.0/query/MatMul", "/layer.0/key/MatMul"
    assert restored(model) == ["layer.0.key.weight", "layer.0.query.weight"]


def test_two_weights_in_one_torchscript_module_are_not_guessed():
    model = two_products()
    model.graph[0].name, model.graph[1].name = "/attention/MatMul", "/attention/MatMul_1"
    assert restored(model) == ["val_1", "val_2"]


def test_a_weight_passed_to_a_call_is_named_from_the_body():
    model = parse(
        "(float[N,4] x) => (float[N,4] y) { y = local.Layer(x, val_1) }",
        "Layer (a, w) => (b) { b = MatMul(a, w) }",
        val_1=floats(4, 4),
    )
    next(iter(model.functions.values())).inputs[1].name = "fc.weight"
    place(model.graph[0], "layers.3")
    assert restored(model) == ["layers.3.fc.weight"]
