"""Time whole commands on graphs far larger than real ones, at two sizes, to show that cost is linear.

python -m benchmarks.stress
"""

import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

import onnxpass
from benchmarks.common import Row, table
from benchmarks.large_model import measure
from onnxpass.graph.scopes import Frame, set_scope

UNARY = ("Sin", "Cos", "Tanh", "Sigmoid", "Erf")


def _model(steps: Iterator[tuple[str, bool, tuple[Frame, ...]]]) -> ir.Model:
    """A chain of (op, whether it reads a weight, scope)."""
    value = first = ir.val("x", ir.DataType.FLOAT, ["batch", 8])
    nodes, weights = [], []
    for index, (op_type, weighted, scope) in enumerate(steps):
        if weighted:
            weights.append(ir.val(f"w{index}", const_value=ir.tensor(np.full((8, 8), index, np.float32))))
        nodes.append(ir.node(op_type, [value, weights[-1]] if weighted else [value]))
        set_scope(nodes[-1], (Frame("", "m.Net"), *scope))
        value = nodes[-1].outputs[0]
    value.type, value.shape = first.type, first.shape
    return ir.Model(
        ir.Graph([first], [value], nodes=nodes, initializers=weights, opset_imports={"": 21}, name="g"),
        ir_version=10,
    )


def layers(nodes: int, *, alike: bool = True) -> ir.Model:
    """Layers of 100 nodes and 10 weights each."""

    def steps() -> Iterator[tuple[str, bool, tuple[Frame, ...]]]:
        for index in range(nodes):
            layer, step = divmod(index, 100)
            scope = Frame(f"layers.{layer}", "m.Block"), Frame(f"layers.{layer}.part{step // 10}", "m.Part")
            variant = 0 if alike else layer // 5 ** (step % 10)
            yield ("MatMul", True, scope) if step % 10 == 9 else (UNARY[(step + variant) % 5], False, scope)

    return _model(steps())


def one_module_called_again(nodes: int) -> ir.Model:
    scopes = (Frame("block", "m.Block"),), ()
    return _model((UNARY[index * index % 7 % 5], False, scopes[index % 3 == 2]) for index in range(nodes))


CASES: dict[str, tuple[Callable[[int], ir.Model], str]] = {
    "equal layers": (layers, "to-functions{[auto,Part]},optimize,inline-functions,optimize"),
    "layers that all differ": (
        lambda n: layers(n, alike=False),
        "to-functions{Block},merge-functions,optimize,inline-functions",
    ),
    "one module called again and again": (one_module_called_again, "to-functions{Block},inline-functions"),
}


def rows(sizes: tuple[int, ...] = (25_000, 100_000)) -> list[Row]:
    found = []
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        for name, (make, pipeline) in CASES.items():
            for size in sizes:
                onnxpass.save(make(size), path)
                cost = measure([sys.executable, "-m", "onnxpass", "run", path, "-p", pipeline])
                found.append(
                    Row(
                        f"Stress, {name}",
                        f"a chain of {size:,} nodes",
                        cost.seconds,
                        cost.peak_mib,
                        f"`{pipeline}`",
                    )
                )
    return found


if __name__ == "__main__":
    print(table(rows()))
