"""Calls that onnxscript's translations get wrong or lack. Each case is one export, judged by onnxruntime."""

import dis
import inspect
import math
import operator

import numpy as np
import onnx
import pytest
import torch
from torch import nn, randn, tensor
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import onnxpass
from onnxpass.exporter import torch_private
from onnxpass.exporter.translate.operators import Operators
from onnxpass.exporter.translate.operators.allowed import ALLOWED, is_allowed
from onnxpass.lazy import is_older
from tests.exporter.support import Net, assert_agrees, assert_gives, export, run
from tests.support import needs

pytestmark = pytest.mark.filterwarnings("error::onnxpass.exporter.messages.ExportWarning")

aten, inf, nan = torch.ops.aten, math.inf, math.nan
torch.manual_seed(0)
EDGES = tensor([-inf, -200, -20, -5, -1, -0.1, -1e-10, -0.0, 0, 1e-10, 0.1, 1, 5, 20, 200, inf])
INTEGERS = tensor([-(2**40) - 1, -7, -1, 0, 1, 7, 2**24 + 1, 2**40 + 1])
WITH_NAN = tensor([[1, nan, inf, nan], [-inf, -inf, -inf, -inf], [3, 1, 3, 2]])
INDEX = tensor([[0, 0, 2], [1, 0, 2]])


def assert_exports(function, *inputs, others=(), atol=1e-5, **options):
    """With `others`, the axes in which they differ from the inputs are dynamic, and they are tried too."""
    module = (function if isinstance(function, nn.Module) else Net(lambda _, *x: function(*x))).eval()
    axes = [
        {i: f"size_{size}" for i, size in enumerate(x.shape) if any(o[n].shape[i] != size for o in others)}
        for n, x in enumerate(inputs)
    ]
    proto = export(module, *inputs, dynamic_shapes=tuple(axes), **options)
    for tensors in (inputs, *others):
        expected = tree_leaves(module(*(x.clone() for x in tensors)))
        for index, (new, old) in enumerate(zip(run(proto, *tensors), expected, strict=True)):
            old, where = old.detach().numpy(), f"result {index} at {tensors[0].shape}"
            if old.dtype.kind == "f":
                rtol = {2: 1e-2, 4: 1e-4, 8: 1e-12}[old.itemsize]
                np.testing.assert_allclose(new, old, rtol, atol, err_msg=where, strict=True)
            else:
                np.testing.assert_array_equal(new, old, err_msg=where, strict=True)
    return proto


def ops_of(proto):
    return {node.op_type for node in proto.graph.node}


def edited(x, key, value):
    x = x.clone()
    x[key] = value
    return x


def test_tails_keep_their_digits():
    def tails(x):
        special = torch.special
        return F.logsigmoid(x), x.log1p(), x.expm1(), x.erfc(), special.erfcx(x), special.log_ndtr(x[1:-1])

    assert_exports(tails, EDGES, atol=1e-30)


def test_a_logdet_whose_determinant_is_out_of_range():
    near_identity = torch.eye(40) + 0.02 * torch.arange(1600.0).sin().reshape(40, 40)
    assert_exports(torch.logdet, near_identity * tensor([20, 1.5, 0.01, 0])[:, None, None])


def test_the_logdet_of_large_matrices_and_of_either_sign():
    large = randn(6, 250, 250, generator=torch.Generator().manual_seed(0))
    swap = tensor(
        [[[0.0, 2], [3, 0]], [[0, -2], [3, 0]], [[1, 1], [1, 1]], [[0, -1], [0, 1]], [[nan, 1], [1, 1]]]
    )
    assert large.logdet().isnan().any() and large.logdet().isfinite().any()
    assert_exports(torch.logdet, large, others=[(swap,)])
    assert_exports(lambda x: (x.logdet(), (2 * x).logdet()), swap[1].double(), opset_version=17)


def test_pairs_of_edge_values():
    def pairs(x):
        y = x[:, None]
        functions = (torch.atan2, torch.hypot, torch.copysign, torch.logaddexp, torch.logaddexp2, torch.xlogy)
        return [f(x, y) for f in functions], x.signbit(), x[5:] // y[1:-1], x % y, torch.fmax(x.sqrt(), y)

    assert_exports(pairs, EDGES)


def test_integers_are_exact():
    def arithmetic(x):
        quotients = [x.div(divisor, rounding_mode=mode) for mode in ("floor", "trunc") for divisor in (1, -3)]
        powers = x[3:6] ** tensor(0.5), 2.5 ** x[1:6], x[1:6].int() ** tensor([2])
        return (
            quotients,
            powers,
            x % -3,
            x.floor(),
            x.round(),
            x.isnan(),
            x.isfinite(),
            x.mean(0, dtype=torch.double),
        )

    assert_exports(arithmetic, INTEGERS)
    assert_exports(lambda x: (x << 1, x >> x[:1]), tensor([2, 200, 255], dtype=torch.uint8))


def test_booleans_are_added_and_ordered():
    def flags(x):
        return x + x[0], x + 1, x.amax(0), x.min(), x.max(1), x.sort(stable=True), x.scatter_add(1, INDEX, x)

    assert_exports(flags, tensor([[True, False, True], [False, False, True]]), opset_version=18)


def test_half_precision_results_stay_half():
    def halves(x):
        return (
            x.abs(),
            x.sum(),
            x.amax(0),
            x.cumsum(0),
            x.scatter_add(1, INDEX, x),
            x.index_add(1, INDEX[0], x),
        )

    assert_exports(halves, randn(2, 3).half(), atol=1e-2)


def test_an_inverse_real_fft_of_any_size():
    def round_trip(x):
        return torch.fft.irfft2(torch.fft.rfft2(x), x.shape[-2:]), torch.fft.irfft(x, dim=1, norm="ortho")

    assert_exports(round_trip, randn(2, 4, 6), others=[(randn(2, 5, 7),)])


def test_a_complex_weight():
    module = Net(lambda s, x: torch.view_as_real(torch.view_as_complex(x) * s.turn))
    module.register_buffer("turn", torch.polar(torch.ones(3), randn(3)))
    assert_exports(module, randn(3, 2))


def test_complex_tensors_are_indexed_and_broadcast():
    def moved(x):
        z = torch.view_as_complex(x)
        picked = z[:, -1], z[:, INDEX[1]], z.index_select(-1, INDEX[0]), z.gather(-1, INDEX), z.conj()[0]
        parts = *z.split(2, -1), *z.split([1, 3], -1), *z.unbind(-1), z[:1].squeeze()
        grown = z[..., None], z[:, None].expand(-1, 3, -1), z.repeat(2, 1, 2)
        return [torch.view_as_real(part.resolve_conj()) for part in (*picked, *parts, *grown)]

    assert_exports(moved, randn(3, 4, 2), others=[(randn(5, 4, 2),)])


def test_an_edit_reaches_a_view_of_a_complex_tensor():
    def edit(x):
        z = torch.view_as_complex(x * 2)
        view = z[None]
        z.mul_(z)
        return torch.view_as_real(view)

    assert_exports(edit, randn(3, 4, 2))


def test_integers_with_numbers_of_another_type_and_with_sizes():
    def mixed(index):
        size, flags = index.shape[0], index > 0
        widened = 1.0 - index, torch.rsub(index, 2.5, alpha=2), index * (size / 4), flags * size, flags // 2
        return *widened, index % size, size % index, 2 // index, index & size, size ** index.abs()

    assert_exports(mixed, tensor([-7, -1, 2, 7]), others=[(tensor([3, -4, 5]),)])


def test_integer_types_that_onnxruntime_has_no_kernel_for():
    assert_exports(lambda x: (x.relu(), x.byte().triu(1), x.short().tril()), tensor([[1, -2], [-3, 4]]))


def test_choices_between_booleans():
    def chosen(x):
        a, b, c = x > 0
        return torch.where(a, b, c), b.masked_fill(a, False), b.masked_fill(a, 0.5), b.masked_fill(a, c[0])

    assert_exports(chosen, randn(3, 32))


def test_doubles_keep_their_digits_and_their_range():
    def doubles(x):
        fills = x.masked_fill(x > 0, -1e300), torch.full_like(x, 0.1), x.new_full((2,), 0.1)
        return x * 0.1, x.clamp(0.1, 0.3), (x * 1e300).isinf(), 0.1**x, fills

    assert_exports(doubles, randn(5, dtype=torch.float64), atol=0)


def test_reductions_over_all_axes():
    def reductions(x):
        kept = x.argmax(keepdim=True), x.norm(keepdim=True), x.mean(None, keepdim=True)
        return x.amax(), x.amin(), x.aminmax(), x.median(), kept, (x > 0).any(()), (x > 0).all((0, -1))

    assert_exports(reductions, randn(3, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_a_nan_ranks_above_infinity(dtype):
    def ranked(x):
        in_order = x.sort(stable=True), x.sort(dim=0, descending=True, stable=True)
        return in_order, x.topk(3).values, x.topk(2, 0, largest=False).values, x.sign(), x.angle()

    assert_exports(ranked, WITH_NAN.to(dtype))


def test_a_nan_wins_a_reduction():
    def extremes(x):
        return (
            x.amax(1),
            x.min(),
            x.argmax(1),
            x.argmin(),
            x.max(1),
            x.min(0),
            x.cummax(1),
            x.median(1).values,
        )

    assert_exports(extremes, WITH_NAN)


def test_an_empty_selection():
    assert_exports(
        lambda x: ((x[x > 9] > 0).any(), x.masked_select(x > 9), x.masked_select(x > 0)), randn(2, 3)
    )


def test_scans_and_sorting():
    def scans(x):
        ordered = x.round().sort(stable=True, descending=True), x.kthvalue(2), x.median(-1)
        searched = torch.isin(x.round(), x[0].round()), torch.searchsorted(x.sort().values, x, right=True)
        return x.cumprod(1), x.cummin(1), (x * 100).logcumsumexp(1), ordered, searched

    assert_exports(scans, randn(2, 5))
    x, length = randn(19), torch.export.Dim("length", max=19)
    proto = export(Net(lambda _, x: x.cumprod(0)), randn(5), dynamic_shapes=({0: length},))
    assert_gives(proto, x.cumprod(0), x)


def test_distances():
    def distances(x, y):
        return [torch.cdist(x, y, p) for p in (2, 1, 0.5, inf)], F.pdist(x[0])

    assert_exports(distances, randn(2, 3, 4), randn(1, 5, 4))


def test_views_of_views():
    def views(x):
        strided = (
            x.t().as_strided((2, 2), (1, 2)),
            x[1:].as_strided((2,), (2,), 5),
            x.clone().fill_diagonal_(7),
        )
        diagonals = x.diagonal(1), x.diagonal(-1), x.diagonal_scatter(x[0, :3])
        joined = torch.vstack([x[0], x]), torch.cat([x, x.new_empty(0), x]), torch.zeros_like(x).copy_(x[2])
        return strided, diagonals, joined, x.squeeze(0), x[None].squeeze((0, 1))

    assert_exports(views, WITH_NAN)


def test_indices_of_other_types():
    def indexing(x, index, mask):
        read = x[index.int()], x[mask, index[0, :1]], x[:, mask], x[index[0].int(), index[1]]
        written = edited(x, (slice(None), mask), 5.0), edited(x, (mask, index[0, :1]), 2.0)
        return read, written, edited(x, index[1].int(), x * 2), edited(x, (slice(None), mask), x[:, :1])

    assert_exports(indexing, randn(3, 3), INDEX, tensor([True, False, True]))


def test_scatters():
    def scatters(x, index, source):
        reduced = [
            x.scatter_reduce(1, index, source, reduce, include_self=include_self)
            for reduce in ("mean", "amax", "prod")
            for include_self in (True, False)
        ]
        repeated = x.repeat_interleave(index[1], 1, output_size=3), x.index_reduce(1, index[0], x, "mean")
        return reduced, repeated, x.scatter(1, index[1:], source), x.scatter(1, index, 2.0, reduce="multiply")

    assert_exports(scatters, randn(2, 3), INDEX, edited(randn(3, 4), (0, 2), -inf))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_with_padding_and_an_empty_one(mode):
    bags = nn.EmbeddingBag(5, 2, mode=mode, padding_idx=1)
    others = [(tensor([4, 1]), tensor([0, 1]))]
    assert_exports(bags, tensor([0, 1, 2, 1, 4, 4]), tensor([0, 3, 3, 4]), others=others)


def test_sizes_divide_as_in_python():
    def padded(x):
        return F.pad(x, (0, -(-x.shape[0] // 4) * 4 - x.shape[0])), x.roll(x.shape[0] // 3, 0)

    assert_exports(padded, randn(6), others=[(randn(9),), (randn(8),)])


def test_repeats_of_a_dynamic_count():
    others = [(randn(4, 2),)]
    assert_exports(
        lambda x: (x.repeat_interleave(x.shape[0], 1), x.t() * x.numel()), randn(3, 2), others=others
    )


@pytest.mark.parametrize("opset", [18, 20])
def test_pools(opset):
    with_indices = not is_older("onnxruntime", "1.29")

    def pools(x):
        averages = [
            F.avg_pool2d(x, kernel, 2, padding, ceil_mode, counts, divisor)
            for kernel, padding, ceil_mode, counts, divisor in [
                (2, 0, False, True, 1),
                (3, 1, True, True, None),
                (2, 0, True, True, None),
                (2, 1, True, False, None),
                (3, 1, True, False, 5),
            ]
        ]
        maxima = F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 2, 1, 1, True, with_indices)
        return averages, maxima, F.max_pool2d(x, [2], [2])

    assert_exports(pools, randn(1, 2, 5, 8), opset_version=opset)


def test_indices_that_an_older_onnxruntime_would_get_wrong_are_refused_for_it():
    pool = nn.MaxPool2d(2, 2, 1, return_indices=True, ceil_mode=True)
    with pytest.raises(onnxpass.PassError, match=r"before 1\.29 gets MaxPool"):
        export(pool, randn(1, 2, 5, 8), passes="target{onnxruntime,version=1.28}")


@needs("torch", "2.13")
def test_a_pools_divisor_at_any_size():
    others = [(randn(1, 2, 6, 7),), (randn(1, 2, 1, 1),)]
    assert_exports(nn.AvgPool2d(3, 2, 1, ceil_mode=True), randn(1, 2, 5, 8), others=others)


def test_adaptive_pools_at_any_size():
    def pools(x):
        return F.adaptive_avg_pool2d(x, 3), F.adaptive_max_pool2d(x.round(), (2, 1), True)

    assert_exports(pools, randn(1, 2, 6, 9), others=[(randn(1, 2, 7, 2),), (randn(1, 2, 11, 5),)])
    assert_exports(lambda x: (F.adaptive_avg_pool3d(x, 2), F.adaptive_max_pool1d(x[0], 4)), randn(1, 3, 4, 6))


def test_interpolation():
    def resized(x):
        nearest = F.interpolate(x, (15, 82)), F.interpolate(x, scale_factor=1.3, mode="nearest-exact")
        smooth = [
            F.interpolate(x, scale_factor=scale, mode=mode, align_corners=aligned, antialias=antialias)
            for mode, scale, aligned, antialias in [
                ("bilinear", 1.7, True, False),
                ("bilinear", 0.7, False, False),
                ("bilinear", 0.3, False, True),
                ("bicubic", 0.6, True, True),
            ]
        ]
        return nearest, smooth, F.interpolate(x[0], scale_factor=1.7, mode="linear")

    assert_exports(resized, randn(1, 2, 25, 14), atol=1e-4)
    others = [(randn(1, 1, 14), randn(46)), (randn(1, 1, 25), randn(15)), (randn(1, 1, 2), randn(82))]
    assert_exports(lambda x, y: F.interpolate(x, y.shape) + y, randn(1, 1, 4), randn(7), others=others)


@needs("torch", "2.13")
def test_the_usual_calls_stay_one_node():
    def usual(x):
        return F.max_pool2d(F.avg_pool2d(F.interpolate(x, scale_factor=2), 2), 3, 2, ceil_mode=True)

    proto = assert_exports(usual, randn(1, 1, 6, 7), others=[(randn(1, 1, 9, 8),)])
    assert [node.op_type for node in proto.graph.node] == ["Resize", "AveragePool", "MaxPool"]


@pytest.mark.parametrize("opset", [20, pytest.param(23, marks=needs("onnxruntime", "1.28"))])
def test_attention_with_a_wholly_hidden_row(opset):
    def attention(q, k, mask):
        attend, additive = F.scaled_dot_product_attention, torch.where(mask, 0.5, -inf)
        masked = attend(q, k, k, mask), attend(q, k, k, additive), attend(q, k, k, mask[:, :, :1])
        unusual = attend(q[0], k[0], k[0], mask[0]), attend(q, k, k, scale=-1.0), attend(q, k[:1], k[:1])
        return masked, unusual, attend(q, k[:, :1], k[:, :1], is_causal=True, enable_gqa=True)

    mask = edited(randn(2, 1, 3, 5) > 0, (0, 0, 0), False)
    proto = assert_exports(attention, randn(2, 2, 3, 8), randn(2, 2, 5, 8), mask, opset_version=opset)
    assert ("Attention" in ops_of(proto)) == (opset == 23)


def test_attention_drops_weights_in_training():
    module, x = (
        Net(lambda _, x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)),
        torch.ones(64, 1, 1, 1),
    )
    (result,) = run(export(module, x, training=torch.onnx.TrainingMode.TRAINING), x)
    assert set(result.flat) == {0, 2}


def test_a_transformer_takes_any_mask():
    def masked(s, x, mask, padding):
        memory = s.transformer.encoder(x, mask=mask, src_key_padding_mask=padding)
        return s.transformer.decoder(x, memory, tgt_mask=mask)

    module = Net(masked, transformer=nn.Transformer(8, 2, 1, 1, 8, batch_first=True))
    causal, padding = torch.ones(3, 3).triu(1).bool(), tensor([[False, False, True]])
    others = [(randn(1, 3, 8), causal.T.contiguous(), torch.zeros_like(padding))]
    with torch.no_grad():
        onnxpass.export(module, (randn(1, 3, 8), causal, padding), verify=True)
    assert_exports(module, randn(1, 3, 8), causal, padding, others=others)


def test_products():
    def products(x, y):
        unread = torch.full((2, 3, 3), nan)
        sums = torch.baddbmm(unread, x, x, beta=0, alpha=2), torch.addmm(unread[0], y, y, beta=0)
        return sums, [torch.einsum(e, x, y[:1]) for e in ("...j,...j", "bij,ij->bi", "bIj,Kj->bIK")]

    assert_exports(products, randn(2, 3, 3), randn(3, 3))


def test_convolutions_and_padding():
    def layers(x, weight):
        transposed = F.conv_transpose2d(x, weight, weight[0, :, 0, 0], 1, 1, 1, 1, 2)
        pads = [F.pad(x, (2, -3, -1, 1), mode) for mode in ("replicate", "reflect")]
        convolved = F.conv2d(x, weight, None, [2]), F.conv3d(x[None], weight[:, None]), F.unfold(x[0], 2)
        return transposed, pads, F.pad(x, (1, 2, 0, 1), "circular"), convolved, aten.elu(x, 1.0, 2.0, 3.0)

    assert_exports(layers, randn(1, 2, 4, 4), randn(2, 2, 2, 2), opset_version=18)


def test_an_lstm_with_a_projection():
    assert_exports(nn.LSTM(4, 6, proj_size=3), randn(3, 2, 4))


def test_the_last_state_of_an_lstm():
    body = Net(lambda s, x: s.lstm(s.linear(x))[1][0][-1], linear=nn.Linear(4, 4), lstm=nn.LSTM(4, 6, 2))
    assert_exports(body, randn(3, 2, 4))


def test_losses():
    def losses(x, target):
        soft = F.cross_entropy(x, x.flip(0).softmax(1)), F.cross_entropy(x, target, label_smoothing=0.2)
        return soft, F.cross_entropy(x[0], target[0]), F.gaussian_nll_loss(x, x.flip(0), x.abs())

    assert_exports(losses, randn(3, 4), tensor([1, -100, 3]))


def test_ranges_and_windows():
    def made(x):
        windows = torch.hamming_window(6), torch.blackman_window(5, periodic=False), torch.hann_window(1)
        return [x + y for y in (*windows, torch.arange(0, 0.3, 0.1), torch.arange(0, 300, 0.01))]

    assert_exports(made, randn(()), optimize=False)


def test_random_operators_have_pytorchs_distributions():
    def draws(_, p):
        return p.bernoulli(), torch.normal(1.0, p), p[:50].multinomial(50), p.multinomial(1)

    p = torch.full((4000,), 0.1)
    coins, noise, order, one = run(export(Net(draws), p), p)
    assert 0.05 < coins.mean() < 0.15
    assert 0.08 < noise.std() < 0.12
    assert (sorted(order), one.shape) == (list(range(50)), (1,))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[:, 1:].as_strided((4,), (1,)), "call it on a contiguous copy"),
        (lambda x: x.unique_consecutive(), "one axis of int64"),
        (lambda x: x[x > 0].squeeze(0), "index it with 0"),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "if self.training else 0"),
        (lambda x: x.lgamma(), "lgamma.*custom_op"),
    ],
)
def test_a_refusal_names_the_module_and_the_line(function, reason):
    module = nn.Sequential(nn.ReLU(), Net(lambda _, x: function(x)))
    with pytest.raises(onnxpass.ExportError, match=rf"^1 \(Net\) at \S*support.py:\d+ .*{reason}"):
        export(module, randn(2, 3))


def test_a_translation_that_the_checker_rejects_is_refused():
    module = nn.Sequential(
        nn.ReLU(), Net(lambda _, x: torch.native_batch_norm(x, x[0], x[0], x[0], x[1], False, 0.1, 1e-5))
    )
    with pytest.raises(
        onnxpass.ExportError, match=r"^1 \(Net\) at \S*support.py:\d+ .*checker rejects .*batch_norm"
    ):
        onnxpass.export(module, randn(2, 3))


def test_an_invalid_model_that_a_runtime_may_take_gets_a_warning():
    module, x = nn.Conv1d(1, 1, 2).bfloat16(), randn(1, 1, 3).bfloat16()
    with pytest.warns(UserWarning, match="checker rejects the model.*bfloat16"):
        onnxpass.export(module, x)
    export(module, x, opset_version=22)


@needs("torch", "2.13")
def test_an_assumption_of_a_decomposition_is_told():
    with pytest.warns(UserWarning, match="'n' was asked to be dynamic"):
        export(
            Net(lambda _, x, y: torch.bucketize(x, y)), randn(2), randn(5), dynamic_shapes=(None, {0: "n"})
        )


def test_the_users_translation_comes_before_a_correction():
    from onnxscript import opset18

    table = {aten.log1p.default: lambda x: opset18.Log(opset18.Add(x, 1.0))}
    assert ops_of(assert_exports(torch.log1p, tensor([2.0]), custom_translation_table=table)) == {
        "Add",
        "Log",
    }


def test_a_translation_that_is_not_allowed_is_not_used():
    standard = torch_private.standard_translations(23)
    assert aten.logaddexp.default in standard.keys() - Operators(23, {}).translated
    assert is_allowed(operator.add)


# These cannot change the results that a model uses.
HINTS = """
    C HxW cudnn_enable cudnn_enabled device implicit layout memory_format non_blocking path pin_memory
    return_complex return_counts return_inverse scale_grad_by_freq sorted sparse sparse_grad stable
""".split()
# Each of these has a correction, or a reason of its own not to matter.
IGNORED = """
    avg_pool2d.divisor_override avg_pool3d.divisor_override cross_entropy_loss.label_smoothing
    embedding.padding_idx empty_strided.stride multinomial.replacement new_empty_strided.stride
    sym_storage_offset.dim sym_storage_offset.self
""".split()


def test_no_allowed_translation_ignores_an_argument_unawares():
    ignored = set()
    for op, translation in torch_private.standard_translations(23).items():
        if op.__name__.removesuffix(".default") in ALLOWED and hasattr(op, "overloadpacket"):
            function = getattr(translation, "func", None) or getattr(translation, "function", translation)
            read = {step.argval for step in dis.get_instructions(function) if "LOAD" in step.opname}
            read |= {name for names in read if isinstance(names, tuple) for name in names}
            unread = inspect.signature(function).parameters.keys() - read - {*HINTS}
            name = op.overloadpacket.__name__
            ignored |= {f"{name}.{p}" for p in unread if not ("upsample" in name and p.startswith("scales"))}
    assert ignored == {*IGNORED}


def test_a_number_beyond_float16_is_not_rounded_to_it_first():
    module = Net(lambda _, x: (x * -1e5, x / 86400, x * 1e-9 * 1e6, x * 0.5))
    x = tensor([0, 0.25, 0.5]).half()
    proto = export(module, x)
    assert_agrees(proto, module, x)
    assert all(np.isfinite(onnx.numpy_helper.to_array(t)).all() for t in proto.graph.initializer)


def test_a_size_computed_through_floats_is_pythons():
    def sizes(_, x):
        n = x.shape[0]
        return x[: math.floor(n * 0.29)], x[: math.ceil(n * 0.07)], x[: torch.sym_int(n / 49 * 49)]

    module = Net(sizes)
    proto = export(module, randn(60), dynamic_shapes=({0: "n"},))
    for n in (100, 27):
        assert_agrees(proto, module, randn(n))
