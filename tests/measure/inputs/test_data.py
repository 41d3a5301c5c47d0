import numpy as np
import pytest

import onnxpass
from onnxpass.errors import InputError
from onnxpass.measure.inputs.data import fit, hold_back, read_arrays, read_feeds
from onnxpass.measure.run.flattening import flattened
from tests.passes.lossy import build, floats
from tests.support import LLAMA, results


def model_of(shape):
    return build(f"(float[{shape}] x) => (float[{shape}] y)", "y = Relu(x)")


@pytest.mark.parametrize(
    ("declared", "given", "shapes"),
    [
        ("1,4", (3, 4), [(1, 4)] * 3),
        ("2,4", (3, 2, 4), [(2, 4)] * 3),
        ("N,4", (4,), [(1, 4)]),
        ("N,4", (16, 4), [(2, 4)] * 8),
        ("sequence,4", (16, 4), [(16, 4)]),
    ],
)
def test_one_file_may_hold_a_stack_of_samples(declared, given, shapes, tmp_path):
    np.savez(tmp_path / "all.npz", np.ones(given), labels=np.arange(5))
    data = fit(read_arrays(tmp_path / "all.npz"), model_of(declared))
    assert [(sample["x"].shape, sample["x"].dtype) for sample in data] == [(s, np.float32) for s in shapes]


def test_a_folder_is_read_in_order_without_hidden_and_other_files(tmp_path):
    for number, name in enumerate(["a.npz", "b.NPZ", "c/d.npz", "._a.npz"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with (tmp_path / name).open("wb") as file:
            np.savez(file, x=number)
    (tmp_path / "notes.txt").write_text("no data")
    assert [sample["x"] for sample in read_arrays(tmp_path)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.full((2, 4), np.inf)}, "NaN or infinity"),
        ({"x": np.ones((2, 5))}, "shape"),
        ({"X": np.ones((2, 4))}, "needs the input 'x'"),
    ],
)
def test_a_bad_sample_is_named(arrays, message, tmp_path):
    np.savez(tmp_path / "0.npz", x=np.ones((2, 4)))
    np.savez(tmp_path / "1.npz", **arrays)
    with pytest.raises(InputError, match=rf"1\.npz: .*{message}"):
        fit(read_arrays(tmp_path), model_of("N,4"))


def test_tokens_get_their_mask_positions_and_empty_cache():
    model = onnxpass.load(LLAMA)
    samples = [{"input_ids": np.array([[5, 6, 7]])}] * 2
    (sample, _) = fit(read_feeds(samples), flattened(model))
    assert results(model, dict(sample))[0].shape[:2] == (1, 3)
    with pytest.raises(InputError, match=r"sample 2: .*holds 1000000"):
        fit(read_feeds([*samples, {"input_ids": np.array([[10**6]])}]), flattened(model))


def test_a_loader_may_reuse_its_buffer():
    def loader():
        buffer = np.zeros(2)
        for number in range(3):
            buffer[:] = number
            yield {"x": buffer}

    assert [sample["x"][0] for sample in read_feeds(loader())] == [0, 1, 2]


@pytest.mark.parametrize(("count", "held"), [(2, [1]), (8, [7]), (20, [5, 12, 19])])
def test_an_even_spread_is_held_back(count, held):
    split = hold_back(read_feeds({"x": number} for number in range(count)))
    assert [sample["x"] for sample in split.held_back] == held
    assert len(split.calibrating) == count - len(held)


def test_empty_batches_count_as_no_samples():
    split = hold_back(read_feeds({"x": floats(rows, 4)} for rows in (1, 0, 2, 0)))
    assert [[len(sample["x"]) for sample in part] for part in split] == [[1], [2]]
    with pytest.raises(InputError, match="only empty arrays"):
        hold_back(read_feeds([{"x": floats(0, 4)}] * 3))


def test_one_sample_is_too_few():
    with pytest.raises(InputError, match="at least two"):
        hold_back(read_feeds([{"x": floats(2, 4)}]))
