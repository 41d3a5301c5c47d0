"""One node at random: its opset, types, attributes and operands. `samples.py` says what each op takes."""

import functools
import os
import random

import numpy as np
import onnx
import onnx_ir as ir
from onnxruntime.capi import onnxruntime_pybind11_state as runtime

from onnxpass.ops.versions import OLDEST_OPSET, is_known
from tests.passes.optimizing import session

T = ir.DataType
# Set it to 30 after changing a kernel or a rule.
ROUNDS = int(os.environ.get("ONNXPASS_TEST_ROUNDS", "1"))
NO_KERNEL = runtime.NotImplemented
REJECTED = (runtime.Fail, runtime.InvalidArgument, runtime.InvalidGraph, runtime.RuntimeException, NO_KERNEL)

# Ties for rounding, to whole numbers and to narrower floats, and the ends of the types' ranges.
FINITE_EDGES = [0.0, -0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 1e-8, 100, -100, 127, 128, 255, 256, 464, 500]
FINITE_EDGES += [1 + 2**-8, 1 + 2**-11, 1 + 2**-11 + 2**-40, 1.0625, 2**-10, 65504]
EDGES = [
    *FINITE_EDGES,
    *[np.nan, np.inf, -np.inf] * 3,
    65520,
    2**31,
    -(2**31),
    2**63,
    3e38,
    -3e38,
    1e-40,
    1e300,
]


def as_model(node, opset, inputs=(), initializers=()):
    imports = {"": opset}
    graph = ir.Graph(
        inputs, node.outputs, nodes=[node], initializers=initializers, opset_imports=imports, name="g"
    )
    return ir.Model(graph, ir_version=min(onnx.IR_VERSION, 10 if opset < 23 else 11))


@functools.cache
def newest_opset():
    """That both onnx and onnxruntime know."""
    for opset in range(onnx.defs.onnx_opset_version(), 0, -1):
        model = as_model(ir.node("Constant", [], {"value_int": 1}), opset)
        try:
            session(ir.to_proto(model).SerializeToString())
        except REJECTED:
            continue
        return opset
    raise AssertionError("onnxruntime runs no opset")


@functools.cache
def opsets_of(op_type):
    """The first opset of each known version of the op."""
    known = [opset for opset in range(OLDEST_OPSET, newest_opset() + 1) if is_known(op_type, opset)]
    schemas = {opset: onnx.defs.get_schema(op_type, opset) for opset in reversed(known)}
    return sorted({s.since_version: opset for opset, s in schemas.items() if not s.deprecated}.values())


@functools.cache
def types_in(op_type, opset, index, side="inputs"):
    """What the schema lets an operand or a result be."""
    formal = getattr(onnx.defs.get_schema(op_type, opset), side)[index]
    return [dtype for dtype in T if f"tensor({dtype.name.lower()})" in formal.types]


class Draw:
    """The random choices for one node. A sample returns its operands, and adds to `attributes`."""

    def __init__(self, op_type, opset, dtype, seed, *, other_types=(), choices=None, edges=True):
        self.op_type, self.opset, self.dtype, self.other_types = op_type, opset, dtype, other_types
        self.schema = onnx.defs.get_schema(op_type, opset)
        self.random = random.Random(f"{op_type} {opset} {dtype.name} {seed}")
        self.numbers = np.random.default_rng(self.random.getrandbits(32))
        self.edges = self.choice([[], FINITE_EDGES, EDGES]) if edges else []
        self.sizes = self.choice([[0, 1, 2, 3], [1, 2, 3], [1, 2, 3, 4], [2, 3, 5]])
        self.outputs, self.attributes = 1, {}
        for name, formal in sorted(self.schema.attributes.items()):
            if (choices or {}).get(name) and (formal.required or self.chance(0.6)):
                self.attributes[name] = self.choice(choices[name])
            elif formal.type == formal.type.FLOAT and self.chance(0.6):
                self.attributes[name] = self.choice([-1.5, 0.0, 0.001, 0.25, 0.75, 1.0, 3.0])

    def choice(self, options):
        return self.random.choice(list(options))

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def between(self, low, high):
        return self.random.randint(low, high)

    def shape(self, least=0, most=4):
        return [self.choice(self.sizes) for _ in range(self.between(least, most))]

    def narrowed(self, shape):
        """A shape that broadcasts to this one."""
        return [1 if self.chance(0.3) else size for size in shape][
            self.choice([0, self.between(0, len(shape))]) :
        ]

    def spelled(self, axis, rank):
        """From the front, or since opset 11 from the back."""
        return axis - rank if self.opset >= 11 and axis < rank and self.chance() else axis

    def axes(self, rank, least=0):
        return [
            self.spelled(axis, rank) for axis in self.random.sample(range(rank), self.between(least, rank))
        ]

    def axis(self, rank, default=None):
        """Set the attribute, or leave its default, and return the axis from the front."""
        if default is not None and -rank <= default < rank and self.chance(0.2):
            return default % rank
        axis = self.random.randrange(rank)
        self.attributes["axis"] = self.spelled(axis, rank)
        return axis

    def maybe(self, name, value, probability=0.6):
        if name in self.schema.attributes and self.chance(probability):
            self.attributes[name] = value

    def argument(self, name, numbers, dtype=np.int64):
        """The operands for integers that older opsets take as an attribute."""
        if name not in self.schema.attributes:
            return [np.array(numbers, dtype)]
        self.attributes[name] = ir.AttrInt64s(name, numbers)
        return []

    def other_type(self, index, side="inputs"):
        allowed = types_in(self.op_type, self.opset, index, side)
        return self.choice([dtype for dtype in allowed if dtype in self.other_types] or allowed[:1])

    def tensor(self, shape, dtype=None):
        dtype, count = dtype or self.dtype, int(np.prod(shape))
        if dtype == T.BOOL:
            return (self.numbers.random(count) < 0.5).reshape(shape)
        if dtype.is_integer():
            edges = [dtype.min, dtype.max, dtype.min + 1, dtype.max // 2 + 1, 0, max(dtype.min, -1)]
            numbers = [self.between(max(dtype.min, -6), min(dtype.max, 9)) for _ in range(count)]
            edges = edges if self.edges is EDGES else []
        else:
            numbers, edges = (self.numbers.normal(size=count) * 2).tolist(), self.edges
            numbers = np.round(numbers).tolist() if self.chance(0.2) else numbers
            numbers = np.abs(numbers).tolist() if self.chance(0.2) else numbers
        for index in range(count) if edges else ():
            numbers[index] = self.choice(edges) if self.chance(0.25) else numbers[index]
        with np.errstate(all="ignore"):
            wide = np.array(numbers, dtype.numpy() if dtype.is_integer() else np.float64)
            return wide.astype(dtype.numpy()).reshape(shape)

    def indices(self, shape, size, dtype=np.int64):
        low = -size if self.opset >= 11 else 0
        return self.numbers.integers(low, max(size, 1), shape).astype(dtype)

    def model(self, operands, fed=()):
        """The node on its own. The operands at the positions `fed` are inputs, and the others constants."""
        values = [
            None if array is None else _value(f"in{i}", array, i in fed) for i, array in enumerate(operands)
        ]
        outputs = [ir.Value(name=f"out{index}") for index in range(self.outputs)]
        node = ir.node(self.op_type, values, self.attributes, outputs=outputs)
        constants = [value for value in values if value is not None and value.const_value is not None]
        return as_model(node, self.opset, [values[index] for index in fed], constants)

    def describe(self, operands):
        return f"{self.op_type} in opset {self.opset} with {self.attributes} of {operands!r}"


def _value(name, array, is_fed):
    tensor = ir.Tensor(np.array(array), name=name)
    return ir.val(name, tensor.dtype, list(array.shape), const_value=None if is_fed else tensor)
