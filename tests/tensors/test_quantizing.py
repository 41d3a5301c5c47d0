import numpy as np
import onnx
import onnx_ir as ir
import pytest

import onnxpass
from onnxpass.tensors import quantizing, tiles
from onnxpass.tensors.layouts import transposed
from onnxpass.tensors.narrowing import to_float16
from onnxpass.tensors.quantizing import CodeLayout, Format, quantized
from onnxpass.tensors.recipes import Recipe

FLOAT = ir.DataType.FLOAT


def plainly(matrix, bits):
    """The codes as [N, blocks, 16], and the scales."""
    blocks = np.pad(matrix, ((0, 0), (0, -matrix.shape[1] % 16))).reshape(len(matrix), -1, 16)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(-1)[..., None], -1)
    scales = peaks / -8 if bits == 4 else np.abs(peaks) / 127
    return np.clip(np.rint(blocks / scales), -(2 ** (bits - 1)), 2 ** (bits - 1) - 1), scales[..., 0]


@pytest.mark.parametrize("layout", CodeLayout)
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(70, 96), (37, 75), (6, 700)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_saved_tiles_hold_the_plain_result_of_one_read(
    layout, bits, shape, is_transposed, tmp_path, monkeypatch
):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 300)
    monkeypatch.setattr(quantizing, "_CHUNK", 100)
    matrix = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    array, reads = matrix.T.copy() if is_transposed else matrix, []
    source = Recipe(
        lambda box: reads.append(array[box].size) or array[box],
        FLOAT,
        array.shape,
        [],
        tiles.band(array.shape),
    )
    tensors = quantized(
        transposed(source, (1, 0)) if is_transposed else source, Format(bits, 16, layout, FLOAT, FLOAT)
    )
    values = [ir.Value(name=name, const_value=tensor) for name, tensor in zip("qs", tensors, strict=True)]
    model = ir.Model(ir.Graph([], [], nodes=[], initializers=values, opset_imports={"": 21}), ir_version=10)
    onnxpass.save(model, tmp_path / "m.onnx", external_data=True, size_threshold=0)
    assert sum(reads) == matrix.size > max(reads)

    codes, scales = map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "m.onnx").graph.initializer)
    assert [tensor.tobytes() for tensor in tensors] == [ir.tensor(a).tobytes() for a in (codes, scales)]
    expected_codes, expected_scales = plainly(matrix, bits)
    if layout is CodeLayout.PACKED:
        codes = np.stack([codes & 15, codes >> 4], -1).reshape(expected_codes.shape) if bits == 4 else codes
        expected_codes += 2 ** (bits - 1)
    else:
        codes, scales = (codes.T, scales.T) if layout is CodeLayout.COLUMNS else (codes, scales)
        expected_codes = expected_codes.reshape(len(matrix), -1)[:, : shape[1]]
    np.testing.assert_array_equal(codes.astype(int), expected_codes)
    np.testing.assert_array_equal(scales, expected_scales)


def test_float16_has_numpys_bits():
    anything = np.random.default_rng(0).integers(0, 2**32, 1 << 18, np.uint32).view(np.float32)
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    for numbers in (anything, anything[np.abs(anything) < 65520], -ties, ties.reshape(1, -1).T, ties[0]):
        with np.errstate(all="ignore"):
            assert to_float16(np.asarray(numbers)).tobytes() == numbers.astype(np.float16).tobytes()
