"""Small models with external data, written without onnxpass, and ways to judge what became of them."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

HEADER = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>'


def parse(text):
    return onnx.parser.parse_model(f"{HEADER} {text}")


def chain(layers=4, width=64, seed=0):
    """`x @ w0 @ w1 ...`, flattened. `write` reverses the weights, so that a save changes their offsets."""
    steps = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(layers))
    model = parse(
        f"chain (float[1, {width}] h0) => (float[{width}] y) <int64[1] flat = {{-1}}>"
        f"{{ {steps} y = Reshape(h{layers}, flat) }}"
    )
    random = np.random.default_rng(seed)
    for i in reversed(range(layers)):
        rotation = np.linalg.qr(random.standard_normal((width, width)))[0].astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(rotation, f"w{i}"))
    return model


def move_out(tensor, folder, location):
    with (folder / location).open("ab") as file:
        file.write(b"gap")
        onnx.external_data_helper.set_external_data(tensor, location, file.tell(), len(tensor.raw_data))
        file.write(tensor.raw_data)
    tensor.ClearField("raw_data")


def write(path, model=None, data="{model}.data"):
    """Write the model with its raw initializers in `data`, or embedded if that is None."""
    model = model or chain()
    path.parent.mkdir(parents=True, exist_ok=True)
    for tensor in reversed(model.graph.initializer) if data else ():
        if tensor.raw_data:
            move_out(tensor, path.parent, data.format(model=path.name, tensor=tensor.name))
    path.write_bytes(model.SerializeToString())
    return path


def graph_only(path):
    return onnx.load(path, load_external_data=False)


def entries(tensor):
    return {entry.key: entry.value for entry in tensor.external_data}


def references(path):
    return {t.name: entries(t) for t in graph_only(path).graph.initializer if t.external_data}


def set_entry(path, key, value):
    """Set one entry in every reference of the model."""
    model = graph_only(path)
    for tensor in model.graph.initializer:
        if tensor.external_data:
            changed = entries(tensor) | {key: value}
            tensor.ClearField("external_data")
            for name, text in changed.items():
                tensor.external_data.add(key=name, value=text)
    path.write_bytes(model.SerializeToString())


def results(path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = ort.InferenceSession(str(path), options)
    feeds = {
        v.name: np.linspace(1, 2, np.prod(v.shape), dtype=np.float32).reshape(v.shape)
        for v in session.get_inputs()
    }
    return [out.tobytes() if isinstance(out, np.ndarray) else out for out in session.run(None, feeds)]


def names(folder):
    return sorted(file.name for file in Path(folder).iterdir())


def contents(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}
