"""Small models for the verifier's tests, in ONNX text."""

import numpy as np
import onnx_ir as ir

from onnxpass.graph.scopes import Frame, set_scope


def model(signature, body, *, functions="", scopes=None, opset=21, **weights):
    """`weights` are arrays, or shapes to fill at random. `scopes` gives a module to a value's node."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    random = np.random.default_rng(1)
    arrays = {
        name: random.normal(size=w).astype(np.float32) if isinstance(w, tuple) else np.asarray(w)
        for name, w in weights.items()
        if name in body
    }
    made = ir.from_onnx_text(
        f"{header} main {signature} {{ {body} }} {functions}",
        initializers=[ir.tensor(array, name=name) for name, array in arrays.items()],
    )
    for node in made.graph.all_nodes():
        node.name = node.outputs[0].name
        if path := (scopes or {}).get(node.name):
            set_scope(node, (Frame("", "net.Net"), Frame(path, "net.Block")))
    return made


def unary(body, signature="(float[n, 4] x) => (float[n, 4] y)", **options):
    return model(signature, body, **options)


def change_weight(value, change):
    value.const_value = ir.tensor(change(value.const_value.numpy().copy()), name=value.name)
