"""At each size the file gives PyTorch's results or fails, and only where it must."""

import math
import warnings

import onnx
import pytest
import torch
from torch import randn
from torch.export import Dim

import onnxpass
from tests.exporter.support import Net, assert_agrees, export, run
from tests.passes.optimizing import as_bytes

pytestmark = pytest.mark.filterwarnings(
    "ignore::onnxpass.exporter.messages.ExportWarning", "ignore::torch.jit.TracerWarning"
)
ROWS = ({0: "rows"},)


def branching(test):
    return Net(lambda _, x: x * 2 if test(x.shape[0]) else x.sum(0, keepdim=True) - 1)


def assert_right_or_fails(proto, module, is_right, *tensors):
    if is_right:
        assert_agrees(proto, module, *tensors)
    else:
        with pytest.raises(Exception, match="the model was exported only for"):
            run(proto, *tensors)


@pytest.mark.parametrize(
    "test",
    [
        lambda n: n > 4,
        lambda n: n != 7,
        lambda n: n != 1,
        lambda n: n % 3 == 0 and n < 10,
        lambda n: (n - 9) // 4 == -1,
        lambda n: n * 0.3 < 2.5,
        lambda n: math.ceil(n / 4) == 2,
        lambda n: n * n > 20,
        lambda n: torch.sym_max(n, 8) == 8,
    ],
)
def test_the_file_fails_on_the_other_side_of_a_branch(test):
    module = branching(test)
    proto = export(module, randn(6, 2), dynamic_shapes=ROWS, opset_version=13)
    for rows in range(1, 14):
        assert_right_or_fails(proto, module, test(rows) == test(6), randn(rows, 2))


@pytest.mark.parametrize("axis", [Dim.AUTO, Dim("rows", max=4)])
def test_a_range_that_hides_the_branch_gives_no_warning_and_the_same_check(axis):
    module = branching(lambda n: n > 4)
    with warnings.catch_warnings(action="error", category=UserWarning):
        proto = export(module, randn(3, 2), dynamic_shapes=({0: axis},))
    for rows in (1, 4, 5):
        assert_right_or_fails(proto, module, rows < 5, randn(rows, 2))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_checked_too(strict):
    module, x = branching(lambda n: n > 4), randn(3, 2)
    program = torch.export.export(module, (x,), dynamic_shapes={"args": ({0: Dim.AUTO},)}, strict=strict)
    proto = export(program)
    for rows in (4, 5):
        assert_right_or_fails(proto, module, rows < 5, randn(rows, 2))


def test_a_branch_that_ties_two_axes():
    module = Net(lambda _, x, y: x.sum() + (1 if x.shape[0] == y.shape[0] else 2) * y.sum())
    with pytest.warns(UserWarning, match="assuming Eq"):
        proto = export(module, randn(3), randn(3), dynamic_shapes=({0: "a"}, {0: "b"}))
    for rows in (5, 4):
        assert_right_or_fails(proto, module, rows == 5, randn(5), randn(rows))


def test_a_branch_on_a_dynamic_int():
    module = Net(lambda _, x, n: x * n if n > 4 else x + n)
    proto = export(module, randn(3), 6, dynamic_shapes=(None, Dim.DYNAMIC))
    for n in (9, 2):
        assert_right_or_fails(proto, module, n > 4, randn(3), torch.tensor(n))


def test_a_branch_on_an_empty_axis():
    module = Net(lambda _, x: x.sum(0) + (1 if x.shape[0] == 0 else 0))
    proto = export(module, randn(3, 2), dynamic_shapes=ROWS)
    for rows in (1, 0):
        assert_right_or_fails(proto, module, rows, randn(rows, 2))


def test_a_squeezed_axis_fails_at_size_one():
    module = Net(lambda _, x: x.squeeze(0).softmax(0))
    proto = export(module, randn(3, 2), dynamic_shapes=ROWS)
    for rows in (2, 1):
        assert_right_or_fails(proto, module, rows > 1, randn(rows, 2))


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("special", [1, 8])
def test_sides_that_agree_only_on_the_examples_zeros_are_no_shortcut(special, dynamo):
    module = Net(lambda _, x: x * 2 if x.shape[0] == special else x * 3)
    proto = export(module, torch.zeros(3, 2), dynamic_shapes=ROWS, dynamo=dynamo)
    for rows in (1, 5, 8):
        assert_right_or_fails(proto, module, rows != special, randn(rows, 2))


def test_sides_that_agree_only_at_the_first_multiple_are_no_shortcut():
    module = Net(lambda _, x: x.exp() * (x.shape[0] // 4) if x.shape[0] % 4 == 0 else x.exp())
    proto = export(module, randn(3, 2), dynamic_shapes=ROWS)
    for rows in (7, 8):
        assert_right_or_fails(proto, module, rows == 7, randn(rows, 2))


@pytest.mark.parametrize(
    ("function", "right_sizes"),
    [
        (lambda x: x * 2 if x.shape[0] > 4 else x + 1, [1, 2, 3, 4]),
        (lambda x: x * 2 if x.shape == (5, 2) else x + 1, [1, 2, 3, 4, 6]),
        (lambda x: x * len(x), [3]),
        (lambda x: x / math.sqrt(x.shape[0]), [3]),
        (lambda x: x * int(x.shape[0] / 2), [2, 3]),
        (lambda x: sum(x * step for step in range(x.shape[0])), [3]),
        (lambda x: x * torch.tensor([x.shape[0], 1]), [3]),
        (lambda x: torch.cat([piece - piece.mean() for piece in x.split(4)]), [1, 2, 3, 4]),
        (lambda x: x - x.mean(0) if x.shape[0] > 1 else x * 0, [1, 2, 3, 4, 5, 6]),
    ],
)
def test_a_trace_fails_where_python_would_read_another_size(function, right_sizes):
    module = Net(lambda _, x: function(x))
    proto = export(module, randn(3, 2), dynamic_shapes=ROWS, dynamo=False, export_modules_as_functions=True)
    for rows in range(1, 7):
        assert_right_or_fails(proto, module, rows in right_sizes, randn(rows, 2))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 2 if x.sum() > 0 else x,
        lambda x: x * x.max().item(),
        lambda x: x * 2 if torch.equal(x, x.abs()) else x,
    ],
)
def test_a_trace_fails_where_python_would_read_other_data(function):
    module, x = Net(lambda _, x: function(x)), torch.tensor([1.0, 2, 3])
    proto = export(module, x, dynamo=False)
    assert_agrees(proto, module, x.flip(0))
    assert_right_or_fails(proto, module, False, -x)


def test_a_trace_has_no_check_of_a_static_size_or_inside_a_plugin():
    inner = Net(lambda _, x: x.exp() if x.shape[0] < 9 else x)
    module = Net(lambda net, x: net.inner(x) if x.shape[1] == 2 else x, inner=inner)
    plugin = "as-plugin{select=inner}"
    program = onnxpass.export(module, (randn(3, 2),), dynamic_shapes=ROWS, dynamo=False, passes=plugin)
    assert [len(node.outputs) for node in program.model.graph] == [1]


def test_a_shortcut_that_changes_nothing_costs_nothing():
    proto = export(Net(lambda _, x: x.mean(0) if x.shape[0] > 1 else x[0]), randn(3, 2), dynamic_shapes=ROWS)
    assert [node.op_type for node in proto.graph.node] == ["ReduceMean"]


def test_a_shortcut_for_a_special_size_stays_open_if_it_changes_nothing():
    def fitted(module, x):
        rows, columns = x.shape
        table = module.table.weight[None, None]
        if (rows // 2) * (columns // 2) != 50 * 50 or rows != columns:
            table = torch.nn.functional.interpolate(table, (rows // 2, columns // 2), mode="bilinear")
        return table + x.sum()

    module = Net(fitted, table=torch.nn.Embedding(50, 50))
    proto = export(module, randn(12, 16), dynamic_shapes=({0: "rows", 1: "columns"},))
    assert_agrees(proto, module, randn(100, 100))


def test_the_check_outlasts_other_passes_and_holds_in_openvino():
    openvino = pytest.importorskip("openvino")
    module = Net(lambda _, x: (x > 0, x * 2 if x.shape[0] > 4 else x))
    passes = (
        "keep-outputs{b},optimize,fuse,convert-precision{float16},strip-metadata,optimize,target{openvino}"
    )
    model = onnxpass.export(
        module, (randn(3, 2),), dynamic_shapes=ROWS, output_names=["a", "b"], passes=passes
    ).model
    with pytest.raises(Exception, match="exported only for rows <= 4"):
        run(onnx.load_from_string(as_bytes(model)), randn(5, 2))
    core = openvino.Core()
    compiled = core.compile_model(core.read_model(as_bytes(model)), "CPU")
    assert compiled(randn(4, 2).numpy())[0].shape == (4, 2)
    with pytest.raises(RuntimeError):
        compiled(randn(5, 2).numpy())


def test_tensorrt_parses_the_check():
    from tests.targets.tensorrt.network import Network

    program = onnxpass.export(
        branching(lambda n: n > 4),
        (randn(6, 2),),
        input_names=["x"],
        dynamic_shapes=ROWS,
        passes="target{tensorrt}",
    )
    network = Network(program.model)
    assert not network.error
    assert network.builds({"x": randn(6, 2).numpy()})
