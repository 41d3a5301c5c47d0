"""Small networks without scopes, written op by op."""

import random

import onnx_ir as ir

from onnxpass.testing import parse_model


class Net:
    def __init__(self):
        self.lines, self.weights = [], []

    def op(self, op_type, *inputs):
        self.lines.append(f"v{len(self.lines)} = {op_type}({', '.join(inputs)})")
        return f"v{len(self.lines) - 1}"

    def weight(self):
        number = len(self.weights)
        self.weights.append(f"float[2,2] w{number} = {{0.5, {number % 7 / 9}, -0.25, 0.125}}")
        return f"w{number}"

    def linear(self, x):
        return self.op("Add", self.op("MatMul", x, self.weight()), self.weight())

    def norm(self, x):
        return self.op("LayerNormalization<axis=0>", x, self.weight())

    def attend(self, x, memory=None, mask=None, turns=()):
        query, memory = self.linear(x), memory or x
        for op_type in turns:
            query = self.op(op_type, query)
        scores = self.op("MatMul", query, self.op("Transpose", self.linear(memory)))
        scores = self.op("Add", scores, mask) if mask else scores
        return self.linear(self.op("MatMul", self.op("Softmax", scores), self.linear(memory)))

    def attention(self, x, **options):
        return self.op("Add", x, self.attend(self.norm(x), **options))

    def mlp(self, x, activation="Relu"):
        return self.op("Add", x, self.linear(self.op(activation, self.linear(self.norm(x)))))

    def layer(self, x, **options):
        return self.mlp(self.attention(x, **options))

    def model(self, *outputs):
        results, weights = ", ".join(f"float[2,2] {name}" for name in outputs), ", ".join(self.weights)
        return parse_model(
            f"g (float[2,2] x, float[2,2] z) => ({results}) <{weights}> {{ {' '.join(self.lines)} }}"
        )


def stack(pattern):
    """A layer for each letter; `b` is of another kind than `a`. All read one mask."""
    net = Net()
    x, mask = "x", net.op("Neg", net.op("Abs", "z"))
    for letter in pattern:
        x = net.layer(x, mask=mask, turns=("Sin", "Cos") if letter == "b" else ())
    return net.model(net.norm(x))


def anonymized(model, seed=0):
    """Without metadata, with meaningless names, and in a random order that runs."""
    chance, graph = random.Random(seed), model.graph
    values = [*graph.initializers.values(), *(value for node in graph for value in node.outputs)]
    for value, number in zip(values, chance.sample(range(len(values)), len(values)), strict=True):
        value.metadata_props.clear()
        value.name = value.name if value.is_graph_output() else f"t{seed}_{number}"
    depths = {}
    for node in graph:
        node.metadata_props.clear()
        node.name = None
        depths[node] = (
            max(map(depths.get, node.predecessors()), default=0) + chance.expovariate(1) ** 3 + 1e-6
        )
    graph.extend(sorted(depths, key=depths.get))
    return ir.from_proto(ir.to_proto(model))
