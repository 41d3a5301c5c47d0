"""Random chains of recipes, written in tiny tiles and read back by onnx, against numpy."""

import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxpass import load, save
from onnxpass.tensors import layouts, recipes, tiles

TYPES = [ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.INT8, ir.DataType.INT4, ir.DataType.BFLOAT16]


def model_of(*tensors):
    weights = [ir.val(f"w{i}", t.dtype, t.shape, const_value=t) for i, t in enumerate(tensors)]
    return ir.Model(
        ir.Graph([], weights, nodes=[], initializers=weights, opset_imports={"": 21}), ir_version=10
    )


def in_a_file(array, folder):
    save(model_of(ir.tensor(array)), folder / "source.onnx", size_threshold=0)
    return load(folder / "source.onnx").graph.initializers["w0"].const_value


def written(folder, *tensors, **options):
    save(model_of(*tensors), folder / "out.onnx", size_threshold=0, **options)
    return list(map(onnx.numpy_helper.to_array, onnx.load(folder / "out.onnx").graph.initializer))


def random_step(random, tensor, array):
    match random.integers(6):
        case 0:
            order = random.permutation(array.ndim).tolist()
            return layouts.transposed(tensor, order), array.transpose(order)
        case 1:
            first = random.choice([n for n in range(1, array.size + 1) if array.size % n == 0])
            shape = random.permutation([first, array.size // first, 1]).tolist()
            return layouts.reshaped(tensor, shape), array.reshape(shape)
        case 2:
            box = tuple(
                slice(int(random.integers(n // 3 + 1)), n - int(random.integers(n // 3 + 1)))
                for n in array.shape
            )
            return layouts.sliced(tensor, box), array[box]
        case 3:
            axis = int(random.integers(array.ndim))
            return layouts.concatenated([tensor, tensor], axis), np.concatenate([array, array], axis)
        case 4:
            row = random.integers(0, 2, array.shape[-1:]).astype(array.dtype)
            return recipes.elementwise(np.multiply, tensor.dtype, tensor, ir.tensor(row)), array * row
    (whole,) = recipes.computed(lambda: [np.flip(tensor.numpy())], [(tensor.dtype, array.shape)], [tensor])
    return whole, np.flip(array)


@pytest.mark.parametrize("seed", range(60))
def test_a_chain_gives_numpys_result(seed, tmp_path, monkeypatch):
    random = np.random.default_rng(seed)
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", int(random.choice([1, 7, 16, 50])))
    array = random.integers(-8, 8, random.integers(3, 8, random.integers(2, 4))).astype(np.float32)
    tensor = in_a_file(array, tmp_path)
    for _ in range(random.integers(1, 5)):
        tensor, array = random_step(random, tensor, array)
    dtype = TYPES[seed % len(TYPES)]
    tensor, array = recipes.cast(tensor, dtype), array.astype(dtype.numpy())
    np.testing.assert_array_equal(tensor.numpy(), array, strict=True)
    np.testing.assert_array_equal(written(tmp_path, tensor)[0], array, strict=True)


def test_no_more_than_a_tile_is_read_at_once_and_each_element_once(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "TILE_ELEMENTS", 256)
    source, sizes = in_a_file(np.ones((100, 90), np.float32), tmp_path), []
    monkeypatch.setattr(
        source, "read", lambda box, read=source.read: sizes.append(tiles.shape_of(box)) or read(box)
    )
    written(tmp_path, recipes.cast(layouts.transposed(source, (1, 0)), ir.DataType.FLOAT16))
    assert max(map(math.prod, sizes)) <= 1024
    assert sum(map(math.prod, sizes)) == source.size


@pytest.mark.parametrize("data_format", ["plain", "safetensors"])
def test_a_recipe_with_several_results_runs_once(tmp_path, data_format):
    runs, shape = [], (40, 40)
    both = [(ir.DataType.INT8, shape), (ir.DataType.FLOAT, shape)]
    ones, twos = recipes.computed(lambda: runs.append(1) or [np.ones(shape), np.full(shape, 2)], both, [])
    between = ir.tensor(np.zeros(shape, np.float16))
    results = written(
        tmp_path, ones, between, recipes.cast(twos, ir.DataType.DOUBLE), data_format=data_format
    )
    assert ([result.mean() for result in results], len(runs)) == ([1, 0, 2], 1)


def test_rows_and_reshapes_of_a_file_stay_ranges_of_it(tmp_path):
    source = in_a_file(np.arange(120, dtype=np.float32).reshape(10, 12), tmp_path)
    rows = layouts.reshaped(layouts.sliced(source, (slice(2, 6), slice(0, 12))), (6, 8))
    assert layouts.transposed(layouts.transposed(rows, (1, 0)), (1, 0)) is rows
    saved = save(model_of(rows), tmp_path / "shared.onnx", share_data=True)
    assert len(saved.files) == 1
    assert onnx.numpy_helper.to_array(onnx.load(saved.files[0]).graph.initializer[0]).ravel().tolist() == [
        *range(24, 72)
    ]


def test_a_stack_comes_apart_into_recipes_that_read_only_their_own_sources():
    arrays = np.arange(2 * 3 * 4 * 5, dtype=np.float16).reshape(2, 3, 4, 5)
    halves = [[ir.tensor(matrix) for matrix in half] for half in arrays]
    stacks = [layouts.concatenated([layouts.reshaped(m, (1, 4, 5)) for m in half], 0) for half in halves]
    stack = layouts.transposed(recipes.cast(layouts.concatenated(stacks, 1), ir.DataType.FLOAT), (0, 2, 1))
    for at, part in enumerate(layouts.unstacked(stack)):
        np.testing.assert_array_equal(part.numpy(), stack.numpy()[at], strict=True)
        assert list(recipes.leaves(part)) == [halves[0][at], halves[1][at]]
    swapped = layouts.transposed(stack, (1, 0, 2))
    np.testing.assert_array_equal([part.numpy() for part in layouts.unstacked(swapped)], swapped.numpy())
