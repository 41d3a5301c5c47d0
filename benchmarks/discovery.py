"""Time finding and outlining blocks in files without scopes, and show that the cost is linear.

python -m benchmarks.discovery MODEL.onnx [MODEL.onnx ...]
"""

import functools
import random
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir

import onnxpass
from benchmarks.common import Row, best_seconds, table
from onnxpass.graph.walking import count_nodes
from onnxpass.passes import FindBlocks, StripMetadata, ToFunctions

UNARY = "Abs Acos Asin Atan Ceil Cos Erf Exp Floor Log Neg Relu Sigmoid Sign Sin Softplus Sqrt Tanh".split()


def _residual_stack(branches: Iterable[list[str]]) -> ir.Model:
    """Each layer adds to its input a product, these ops and a mask that all share."""
    first = value = ir.val("x", ir.DataType.FLOAT, ["batch", 8])
    nodes, weights = [mask := ir.node("Neg", [first])], []
    for index, ops in enumerate(branches):
        weights.append(ir.val(f"w{index}", const_value=ir.tensor(np.full((8, 8), index, np.float32))))
        nodes.append(ir.node("MatMul", [value, weights[-1]]))
        for op_type in ops:
            nodes.append(ir.node(op_type, nodes[-1].outputs))
        nodes.append(ir.node("Mul", [*nodes[-1].outputs, *mask.outputs]))
        nodes.append(ir.node("Add", [value, *nodes[-1].outputs]))
        value = nodes[-1].outputs[0]
    value.type, value.shape = first.type, first.shape
    graph = ir.Graph([first], [value], nodes=nodes, initializers=weights, opset_imports={"": 21}, name="g")
    return ir.Model(graph, ir_version=10)


def _branches(nodes: int, width: int, kinds: int) -> Iterator[list[str]]:
    """Layers of `width` nodes, each of one of `kinds` random kinds."""
    choice = random.Random(0)
    for _ in range(nodes // width):
        yield random.Random(choice.randrange(kinds)).choices(UNARY, k=width - 3)


CASES = {
    "equal layers of 100 nodes": (100, 1),
    "equal layers of 8 nodes": (8, 1),
    "layers of 50 kinds, shuffled": (20, 50),
    "no two layers alike": (100, 10**9),
}


_cpu_seconds = functools.partial(best_seconds, clock=time.process_time)


def _rows_of(source: Path, folder: Path) -> list[Row]:
    model, path = StripMetadata()(onnxpass.load(source)).model, folder / "bare.onnx"
    onnxpass.save(model, path)
    task = f"Without metadata, {source.name}"
    peer = _cpu_seconds(lambda out: ir.save(ir.load(path), out), lambda: folder / "copy.onnx", 7)
    steps = {"FindBlocks": FindBlocks(), "ToFunctions(auto) with its proof": ToFunctions("auto")}
    costs = {name: _cpu_seconds(step, lambda: onnxpass.load(path), 7) for name, step in steps.items()}
    ours = [Row(task, name, seconds, remark=f"{seconds / peer:.2f}x") for name, seconds in costs.items()]
    return [*ours, Row(task, "onnx_ir.load + onnx_ir.save", peer, remark="1x")]


def _growth(name: str, size: int) -> Row:
    model = _residual_stack(_branches(size, *CASES[name]))
    seconds = _cpu_seconds(ToFunctions("auto"), lambda: model, 1)
    remark = f"{seconds / size * 1e6:.0f} µs a node; {count_nodes(model):,} nodes are left"
    return Row(f"Without metadata, {name}", f"ToFunctions(auto) on {size:,} nodes", seconds, remark=remark)


def rows(models: Iterable[Path] = (), sizes: tuple[int, ...] = (25_000, 100_000)) -> list[Row]:
    with tempfile.TemporaryDirectory() as folder:
        found = [row for path in models for row in _rows_of(path, Path(folder))]
    return found + [_growth(name, size) for name in CASES for size in sizes]


if __name__ == "__main__":
    print(table(rows(map(Path, sys.argv[1:]))))
