"""The ATen operators whose translation by onnxscript is used.

Each has been read, and compared with PyTorch; the calls that it gets wrong have a correction. A translation
that is not listed, such as one that a later onnxscript adds, gives way to PyTorch's decomposition.
"""

from typing import Any

_ELEMENTWISE = """
    __lshift__.Scalar __rshift__.Scalar _conj _prelu_kernel _to_copy abs acos acosh add.Scalar add.Tensor
    addcdiv addcmul angle asin asinh atan atanh bitwise_and.Scalar bitwise_and.Scalar_Tensor
    bitwise_and.Tensor bitwise_left_shift.Scalar_Tensor bitwise_left_shift.Tensor
    bitwise_left_shift.Tensor_Scalar bitwise_not bitwise_or.Scalar bitwise_or.Scalar_Tensor bitwise_or.Tensor
    bitwise_right_shift.Scalar_Tensor bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar
    bitwise_xor.Scalar bitwise_xor.Scalar_Tensor bitwise_xor.Tensor ceil celu clamp clamp.Tensor clamp_max
    clamp_max.Tensor clamp_min clamp_min.Tensor complex conj cos cosh deg2rad div.Scalar div.Tensor elu
    eq.Scalar eq.Tensor erf exp exp2 fake_quantize_per_channel_affine fake_quantize_per_tensor_affine
    fake_quantize_per_tensor_affine.tensor_qparams floor floor_divide fmod.Scalar fmod.Tensor frac ge.Scalar
    ge.Tensor gelu glu gt.Scalar gt.Tensor hardsigmoid hardswish hardtanh isclose isfinite isinf isnan
    le.Scalar le.Tensor leaky_relu lerp.Scalar lerp.Tensor log log10 log2 logical_and logical_not logical_or
    logical_xor lt.Scalar lt.Tensor masked_fill.Scalar masked_fill.Tensor maximum minimum mish mul.Scalar
    mul.Tensor ne.Scalar ne.Tensor neg polar pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prelu rad2deg
    reciprocal relu relu6 remainder.Scalar remainder.Scalar_Tensor remainder.Tensor resolve_conj resolve_neg
    round round.decimals rsqrt selu sigmoid sign silu sin sinc sinh softplus sqrt sub.Scalar sub.Tensor tan
    tanh trunc type_as where.self
"""
_SHAPES_AND_INDEXING = """
    _local_scalar_dense _unsafe_view alias as_strided broadcast_to cat clone constant_pad_nd contiguous copy
    detach embedding embedding_renorm expand expand_as flip gather index.Tensor index_put index_select
    lift_fresh_copy masked_scatter nonzero pad permute pixel_shuffle pixel_unshuffle reflection_pad1d
    reflection_pad2d reflection_pad3d repeat repeat_interleave.Tensor replication_pad1d replication_pad2d
    replication_pad3d roll scatter.src scatter.value scatter_add scatter_reduce.two select.int select_scatter
    slice.Tensor slice_scatter split.Tensor split_with_sizes squeeze squeeze.dim stack sym_size.int
    sym_storage_offset t tile transpose.int tril triu unbind.int unfold unsafe_split.Tensor unsqueeze view
    view_as_complex view_as_complex_copy view_as_real view_as_real_copy
"""
_REDUCTIONS = """
    _log_softmax _softmax _unique _unique2 all all.dim amax amin argmax argmin bincount cumsum histc
    linalg_vector_norm log_softmax.int logsumexp max max.dim mean mean.dim min min.dim prod prod.dim_int
    softmax.int sort sum sum.dim_IntList topk unique_consecutive unique_dim
"""
_LAYERS = """
    _fft_c2c _fft_c2r _fft_r2c _grouped_mm _native_batch_norm_legit _native_batch_norm_legit.no_stats
    _native_batch_norm_legit_no_training _upsample_bicubic2d_aa _upsample_bilinear2d_aa addbmm addmm
    avg_pool1d avg_pool2d avg_pool3d baddbmm bilinear bmm col2im conv1d conv2d convolution cross_entropy_loss
    dot einsum grid_sampler grid_sampler_2d group_norm gru.input im2col instance_norm layer_norm linalg_cross
    linalg_det linear logdet lstm.input matmul max_pool1d max_pool1d_with_indices max_pool2d
    max_pool2d_with_indices max_pool3d max_pool3d_with_indices mm mse_loss mv native_group_norm
    native_layer_norm nll_loss rms_norm stft upsample_bicubic2d upsample_bicubic2d.vec upsample_bilinear2d
    upsample_bilinear2d.vec upsample_linear1d upsample_nearest1d.vec upsample_nearest2d.vec
    upsample_nearest3d.vec upsample_trilinear3d upsample_trilinear3d.vec
"""
_FACTORIES = """
    arange arange.start arange.start_step bernoulli.p dropout empty.memory_format empty_like empty_strided
    fill.Scalar fill.Tensor full full_like linspace multinomial native_dropout new_empty new_empty_strided
    new_full new_ones new_zeros normal.float_float normal_functional ones ones_like rand rand_like randint
    randint.low randint_like randint_like.low_dtype randn randn_like scalar_tensor zeros zeros_like
"""
ALLOWED = frozenset((_ELEMENTWISE + _SHAPES_AND_INDEXING + _REDUCTIONS + _LAYERS + _FACTORIES).split())


def is_allowed(op: Any) -> bool:
    """Whether to use the op's standard translation. Ops outside ATen always do, as they have no other way."""
    return getattr(op, "namespace", None) != "aten" or op.__name__.removesuffix(".default") in ALLOWED
