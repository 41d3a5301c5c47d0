import os

import ml_dtypes
import numpy as np
import pytest

import onnxpass
from onnxpass import InputError
from onnxpass.measure.run.runtime import Runtime
from tests.measure.building import unary

X = np.array([[-1, 2, -3, 4]], np.float32)


def test_bfloat16_goes_in_and_comes_out():
    model = unary(
        "a = Cast<to=1>(x) b = Neg(a) y = Cast<to=16>(b)", "(bfloat16[n, 4] x) => (bfloat16[n, 4] y)"
    )
    (result,) = Runtime().run(model, [{"x": X.astype(ml_dtypes.bfloat16)}])
    np.testing.assert_array_equal(result["y"], (-X).astype(ml_dtypes.bfloat16), strict=True)


def test_a_snapshot_of_links_into_a_cache_runs(tmp_path):
    weight = np.arange(4000, dtype=np.float32).reshape(4, 1000)
    model = unary("y = MatMul(x, w)", "(float[n, 4] x) => (float[n, 1000] y)", w=weight)
    saved = onnxpass.save(model, tmp_path / "model.onnx", external_data=True)
    repository = tmp_path / "models--a--b"
    snapshot, blobs = repository / "snapshots" / "1", repository / "blobs"
    snapshot.mkdir(parents=True)
    blobs.mkdir()
    for number, file in enumerate(saved.files):
        (snapshot / file.name).symlink_to(os.path.relpath(file.rename(blobs / str(number)), snapshot))
    (result,) = Runtime().run(snapshot / "model.onnx", [{"x": X}])
    np.testing.assert_array_equal(result["y"], X @ weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"provider": "abacus"}, "no provider 'abacus'; choose from .*CPU"),
        ({"custom_ops": ["absent.so"]}, "no such file"),
        ({"custom_ops": [__file__]}, "takes a library"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Runtime(**options)
