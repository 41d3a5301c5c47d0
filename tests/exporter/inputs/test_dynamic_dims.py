import dataclasses
import warnings

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import onnxpass
from tests.exporter.support import Net, assert_agrees, assert_gives, export, run, shapes
from tests.support import needs

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Three(nn.Module):
    def forward(self, x, mask=None, *, y=None):
        return x * 2, y + 1


class Nested(nn.Module):
    def forward(self, x):
        (a, b), (c, d), rest = x
        return c * a + d * b + sum(rest)


class Loose(nn.Module):
    def forward(self, first, *rest, **named):
        return first.sum() + rest[0].sum() + rest[1]["t"].sum() + sum(z.sum() for z in named.values())


T = randn(2, 3)
LOOSE = {"args": (T, T, {"t": T}), "kwargs": {"z": T}}


def test_converters_follow_the_nesting_and_count_scalars():
    args, names = (((1, 2), (T, T), (T, T, T)),), list("abcdefg")
    axes = {"c": {0: "n"}, "f": {-1: "m"}}
    converted = onnxpass.axes_to_shapes(Nested(), args, axes, input_names=names)
    assert converted == {"x": ((None, None), ({0: "n"}, None), (None, {1: "m"}, None))}
    back = onnxpass.shapes_to_axes(Nested(), args, converted, input_names=names)
    assert back == {"c": {0: "n"}, "f": {1: "m"}}


def test_converters_pass_none_through():
    assert onnxpass.axes_to_shapes(Three(), (T,), None) is None
    assert onnxpass.shapes_to_axes(Three(), (T,), None) is None


def test_torch_accepts_converted_shapes():
    axes = {"first": [0], "rest_1_t": {1: "w"}, "out": [0]}
    example = {"args": (randn(2, 3), randn(2, 3), {"t": randn(2, 3)}, {})}
    converted = onnxpass.axes_to_shapes(Loose(), dynamic_axes=axes, output_names=["out"], **example)
    with warnings.catch_warnings(action="ignore"):
        theirs = torch.onnx.export(Loose().eval(), dynamic_shapes=converted, verbose=False, **example)
    dynamic = [[not isinstance(size, int) for size in value.shape] for value in theirs.model.graph.inputs]
    assert dynamic == [[True, False], [False, False], [False, True]]


@pytest.mark.parametrize(
    "spec",
    [
        (None, {0: "a"}, {"t": [None, Dim("b")]}, None),
        (None, ({0: "a"}, {"t": {1: "b"}}), {"z": None}),
        {"rest": ({0: "a"}, {"t": {1: "b"}})},
        {"p": {0: "a"}, "q": {1: "b"}, "named": {"z": None}},
    ],
)
def test_every_spelling_of_shapes_means_the_same(spec):
    axes = onnxpass.shapes_to_axes(Loose(), dynamic_shapes=spec, input_names=["o", "p", "q"], **LOOSE)
    assert axes == {"p": {0: "a"}, "q": {1: "b"}}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"dynamic_axes": {"yy": [0]}}, "'yy'.*did you mean 'y'"),
        ({"dynamic_axes": {"mask": [0]}}, "'mask', which is no input"),
        ({"dynamic_axes": {"y": [0]}, "input_names": ["y", "z"]}, "'y' in dynamic_axes is ambiguous"),
        ({"dynamic_axes": {"x": [2]}}, "axis 2"),
        ({"dynamic_axes": {"x": "n"}}, "takes {axis: name}"),
        ({"dynamic_shapes": ({0: "n"},)}, "1 items and the example 2"),
        ({"dynamic_shapes": {"x": {0: 5}}}, "fixes axis 0 at 5"),
        ({"dynamic_shapes": {"x": {0: Dim("n", min=3)}}}, "lies outside"),
        ({"dynamic_axes": {"x": {0: "n", -2: "m"}}}, "two meanings"),
        ({"dynamic_axes": {"x": {0: ""}}}, "a name for each axis"),
        ({"dynamic_axes": {"out": {0: 5}}, "output_names": ["out"]}, "a name for each axis"),
        ({"input_names": 3}, "a list of names"),
        ({"input_names": {"a", "b"}}, "a list of names"),
        ({"input_names": ["a", "b", "c"]}, "remove 'c'"),
        ({"input_names": ["a", "a"]}, "twice"),
        ({"input_names": ["a"], "output_names": ["a"]}, "both"),
        ({"output_names": ["a", "b", "c"]}, "only 2 outputs"),
    ],
)
def test_bad_names_and_axes_are_value_errors(options, words):
    with pytest.raises(ValueError, match=words):
        export(Three(), T, kwargs={"y": T}, **options)


def test_keywords_follow_forward_and_keep_their_axes():
    example = {"y": randn(4, 5), "mask": None, "x": T}
    axes = {"q": {1: "n"}, "x": [0], "right": {1: "width"}}
    proto = export(
        Three(), example, input_names=["p", "q"], output_names=["left", "right"], dynamic_axes=axes
    )
    assert shapes(proto.graph.input) == {"p": ["x_dynamic_axes_1", 3], "q": [4, "n"]}
    assert shapes(proto.graph.output) == {"left": ["x_dynamic_axes_1", 3], "right": [4, "width"]}
    x, y = randn(6, 3), randn(4, 1)
    assert_gives(proto, Three()(x, y=y), x, y)


def test_dataclasses_go_in_and_out():
    @dataclasses.dataclass(frozen=True)
    class Box:
        low: torch.Tensor
        high: torch.Tensor | None = None

    module = Net(lambda _, box: Box(box.high - box.low))
    proto = export(module, Box(T, T), dynamic_shapes=([{0: "n"}, {0: "n"}],))
    low, high = randn(2, 5, 3)
    assert_gives(proto, high - low, low, high)


def test_named_scalars_are_inputs_as_they_were_under_torchscript():
    proto = export(Net(lambda _, n, x, scale: x * scale + n), 3, T, 0.5, input_names=["n", "x", "scale"])
    assert_gives(proto, T * 4.0 + 7, 7, T, 4.0)


def test_a_named_scalar_that_steers_python_is_fixed_with_a_warning():
    with pytest.warns(UserWarning, match="'flag' is not an input"):
        proto = export(Net(lambda _, flag, x: x + 1 if flag else x), True, T, input_names=["flag", "x"])
    assert_gives(proto, T + 1, T)


def test_a_dynamic_int_is_an_input():
    proto = export(Net(lambda _, x, n: x.sum() + torch.arange(n)), T, 4, dynamic_shapes=(None, Dim.DYNAMIC))
    assert_gives(proto, T.sum() + torch.arange(6), T, 6)


def test_derived_and_bounded_dims_keep_their_names():
    n = Dim("n", min=2, max=64)
    module = Net(lambda _, x, y: x + y[1:] + x.reshape(-1, 3))
    proto = export(module, randn(4, 3), randn(5, 3), dynamic_shapes=({0: n}, {0: n + 1}), verify=True)
    assert list(shapes(proto.graph.input).values()) == [["n", 3], ["n + 1", 3]]
    assert_agrees(proto, module, randn(9, 3), randn(10, 3))


def test_one_name_for_two_sizes_is_split():
    with pytest.warns(UserWarning, match="'n' has sizes 2 and 4"):
        proto = export(Three(), T, kwargs={"y": randn(4, 5)}, dynamic_axes={"x": {0: "n"}, "y": {0: "n"}})
    assert shapes(proto.graph.input) == {"x": ["n", 3], "y": ["n_1", 5]}


def test_examples_of_size_one_and_zero_stay_dynamic():
    module = Net(lambda _, new, past, mask: (torch.cat([past, new], 1) * mask).flatten().squeeze())
    spec = ({0: "b", 1: "new"}, {0: "b", 1: "past"}, {0: "b", 1: "past + new"})
    proto = export(module, randn(1, 1), randn(1, 0), randn(1, 1), dynamic_shapes=spec)
    assert_agrees(proto, module, randn(3, 4), randn(3, 5), randn(3, 9))


def test_only_the_size_one_axis_that_the_model_needs_is_fixed():
    module = nn.Linear(1, 2)
    with pytest.warns(UserWarning, match="'channels'.*fixes it at 1"):
        proto = export(module, randn(1, 1), dynamic_axes={"input": {0: "batch", 1: "channels"}}, verify=True)
    assert shapes(proto.graph.input) == {"input": ["batch", 1]}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda _, x: x + torch.ones(6, 3), "fixes it at 6"),
        (lambda _, x: x * int(x.shape[0]), "fixes it at 6"),
        (lambda _, x: x if x.shape[0] < 9 else -x, "rows (<= 8|< 9).*test_dynamic_dims.py"),
        (lambda _, x: x if x.shape[0] != 4 else -x, "false at size 4"),
        (lambda _, x: x if x.shape[0] % 2 == 0 else -x, "Mod"),
        (lambda _, x: x if x.shape[0] > 1 else -x, "false at size 1"),
        (lambda _, x: x.reshape(-1, 2, 3), "Mod"),
    ],
)
def test_a_narrowed_axis_is_named_and_the_export_goes_on(body, words):
    x = randn(6, 3)
    with pytest.warns(UserWarning, match=f"'rows'.*{words}"):
        proto = export(Net(body), x, dynamic_shapes=({0: Dim("rows")},))
    assert_agrees(proto, Net(body), x)


@pytest.mark.parametrize(
    ("body", "axis"),
    [
        (lambda _, x: x.mean(0) if x.shape[0] > 1 else x[0], "rows"),
        (lambda _, x: x if x.shape[0] < 9 else -x, Dim("rows", max=8)),
        (lambda _, x: x.reshape(-1, 2, 3), 2 * Dim("half")),
        (lambda _, x: x + torch.ones(6, 3), Dim.AUTO),
        (lambda _, x: x.t().contiguous()[:, 1:].softmax(0), "rows"),
    ],
)
def test_no_warning_where_nothing_asked_for_is_lost(body, axis):
    x = randn(6, 3)
    assert_agrees(export(Net(body), x, dynamic_shapes=({0: axis},)), Net(body), x)


@needs("torch", "2.13")
def test_the_length_of_an_lstm_stays_dynamic():
    module = nn.LSTM(3, 2)
    proto = export(module, randn(4, 2, 3), dynamic_axes={"input": [0]})
    assert "LSTM" in {node.op_type for node in proto.graph.node}
    assert_agrees(proto, module, randn(6, 2, 3))


def test_outputs_that_repeat_or_are_inputs_or_numbers_get_their_names():
    def body(_, x):
        y = x.relu()
        return {"same": x, "none": None, "twice": [y, y], "rows": x.shape[0]}

    names = ["relu", "a", "b", "rows"]
    proto = export(Net(body), T, input_names=["x"], output_names=names, dynamic_axes={"x": [0]})
    assert [value.name for value in proto.graph.output] == names
    assert run(proto, randn(5, 3))[3] == 5


def test_a_call_may_give_both_forms():
    module, x = Net(lambda _, x: x + 1), randn(2, 3, 4)
    options = {"input_names": ["x"], "dynamic_shapes": ({0: Dim("rows", max=9), 1: Dim.AUTO},)}
    proto = export(module, x, dynamic_axes={"x": {0: "rows", 1: "columns", 2: "depth"}}, **options)
    assert shapes(proto.graph.input) == {"x": ["rows", "columns", "depth"]}
    with pytest.warns(UserWarning, match="'batch' from dynamic_axes is not used"):
        export(module, x, dynamic_axes={"x": {0: "batch"}}, **options)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_squeezed_axis_has_the_examples_rank_and_is_named(rows):
    module, x = Net(lambda _, x: x.squeeze(0).softmax(0)), randn(rows, 3)
    with pytest.warns(UserWarning, match="axis 'rows' .* squeezes it"):
        assert_agrees(export(module, x, dynamic_shapes=({0: "rows"},)), module, x)


@pytest.mark.parametrize("rows", [2, 5])
@needs("torch", "2.13")
def test_an_axis_that_the_example_broadcasts_is_not_tied_to_the_other(rows):
    module, x, y = Net(lambda _, x, y: (x + y).flatten()), randn(1, 3), randn(rows, 3)
    with pytest.warns(UserWarning, match="axis 'one' .* broadcasts it, which fixes it at 1"):
        proto = export(module, x, y, dynamic_shapes=({0: "one"}, {0: "rows"}))
    assert_agrees(proto, module, x, randn(7, 3))
