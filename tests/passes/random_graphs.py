"""Random graphs of shape arithmetic and data movement. onnxruntime decides which nodes are valid."""

import random

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.passes.optimizing import session

END = 2**63 - 1
# The sizes of x[A,B,4] and y[C,B,4]. Axes of size 0 and 1 are where shape reasoning goes wrong.
SIZES = [(2, 3, 2), (3, 2, 3), (1, 1, 1), (2, 3, 1), (1, 3, 2), (0, 3, 0), (2, 0, 2), (0, 0, 0), (4, 4, 4)]


def feeds_for(sizes):
    a, b, c = sizes
    numbers = np.random.default_rng(0)
    shapes = {"x": (a, b, 4), "y": (c, b, 4)}
    return {name: numbers.integers(-4, 5, shape).astype(np.float32) for name, shape in shapes.items()}


def as_doubles(numbers):
    return numpy_helper.from_array(np.clip(np.float64(numbers), -(2**40), 2**40))


class Builder:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.opset = self.random.choice([7, 8, 9, 10, 11, 12, 13, 14, 18, 18, 21, 21, 23])
        self.arrays = feeds_for(SIZES[0])
        self.nodes, self.data = [], ["x", "y"]
        for shape in [(4,), (4, 4), (2, 3, 4)]:
            self.data.insert(0, self.constant(np.arange(np.prod(shape), dtype=np.float32).reshape(shape) - 2))

    def constant(self, numbers, dtype=None):
        name = f"v{len(self.arrays)}"
        self.arrays[name] = np.asarray(numbers, dtype)
        tensor = numpy_helper.from_array(self.arrays[name])
        if self.opset < 9 and self.arrays[name].dtype.kind != "f":  # A Constant held only floats.
            self.nodes.append(helper.make_node("Constant", [], [f"{name}f"], value=as_doubles(numbers)))
            self.nodes.append(helper.make_node("Cast", [f"{name}f"], [name], to=tensor.data_type))
        else:
            self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        return name

    def ints(self, numbers):
        return self.constant(numbers, np.int64)

    def add(self, op_type, *inputs, outputs=1, **attributes):
        names = [f"v{len(self.arrays) + index}" for index in range(outputs)]
        node = helper.make_node(op_type, inputs, names, **attributes)
        feeds = {name: self.arrays[name] for name in inputs}
        declared = [self.declare(name, [None] * array.ndim) for name, array in feeds.items()]
        graph = helper.make_graph([node], "one", declared, [onnx.ValueInfoProto(name=name) for name in names])
        results = session(self.wrap(graph).SerializeToString()).run(None, feeds)
        if any(result.size > 2000 or result.ndim > 6 for result in results):
            raise ValueError("too large")
        self.arrays.update(zip(names, results, strict=True))
        self.nodes.append(node)
        return self.random.choice(names)

    def declare(self, name, shape, like=None):
        dtype = helper.np_dtype_to_tensor_dtype(self.arrays[like or name].dtype)
        return helper.make_tensor_value_info(name, dtype, shape)

    def wrap(self, graph, functions=()):
        imports = [helper.make_opsetid("", self.opset), helper.make_opsetid("local", 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=imports, functions=functions)

    def with_axes(self, op_type, value, axes, **attributes):
        if self.opset < 13:
            return self.add(op_type, value, axes=axes, **attributes)
        return self.add(op_type, value, self.ints(axes), **attributes)

    def pick(self):
        return self.random.choice(self.data[-2:] if self.random.random() < 0.7 else self.data)

    def axis(self, value):
        rank = self.arrays[value].ndim
        return self.random.randrange(-rank if self.opset >= 11 else 0, rank)

    def size(self, number):
        """A vector of one element that is `number` at the first sizes, and may not be at the others."""
        axes = [
            (v, axis) for v in self.data for axis, dim in enumerate(self.arrays[v].shape) if dim == number
        ]
        factors = [factor for factor in (2, 3) if number % factor == 0 and number > factor]
        way = self.random.random()
        if axes and way < 0.6:
            value, axis = self.random.choice(axes)
            return self.add("Gather", self.add("Shape", value), self.ints([axis]))
        if factors and way < 0.8:
            return self.add("Mul", self.size(factors[0]), self.size(number // factors[0]))
        if 0 < number < 5 and way < 0.7:
            op_type, a, b = self.random.choice(
                [("Sub", number + 1, 1), ("Add", number - 1, 1), ("Div", 2 * number, 2), ("Mod", number, 7)][
                    : 4 if self.opset >= 10 else 3
                ]
            )
            return self.add(op_type, self.size(a), self.size(b))
        return self.ints([number])

    def sizes(self, numbers):
        return self.add("Concat", *map(self.size, numbers), axis=0)

    def reshape(self, value):
        old = self.arrays[value].shape
        alike = [self.arrays[v].shape for v in self.data if self.arrays[v].size == self.arrays[value].size]
        cut = self.random.randrange(len(old) + 1)
        merged = [(int(np.prod(old[:cut])), *old[cut:]), (*old[:cut], int(np.prod(old[cut:])))]
        target = list(self.random.choice([*alike[-3:], *merged, old[::-1], (*old[:-1], 2, old[-1] // 2)]))
        allows_zero = self.opset >= 14 and self.random.random() < 0.4
        for axis, dim in enumerate(target):
            if old[axis : axis + 1] == (dim,) and not allows_zero and self.random.random() < 0.3:
                target[axis] = 0
        if self.random.random() < 0.4:
            target[self.random.randrange(len(target))] = -1
        return self.add("Reshape", value, self.sizes(target), **({"allowzero": 1} if allows_zero else {}))

    def transpose(self, value):
        rank = self.arrays[value].ndim
        return self.add("Transpose", value, perm=self.random.sample(range(rank), rank))

    def swap_last_axes(self, value):
        *lead, rows, columns = self.arrays[value].shape
        zeros = {"allowzero": 1} if self.opset >= 14 and self.random.random() < 0.5 else {}
        merged = self.add("Reshape", value, self.sizes([-1, rows, columns]), **zeros)
        swapped = self.add("Transpose", merged, perm=[0, 2, 1])
        return self.add("Reshape", swapped, self.sizes([*lead, columns, rows]), **zeros)

    def slice(self, value):
        start, end = (
            self.random.choice([0, 0, 0, 1, -1, -9]),
            self.random.choice([END, END, 2, 3, 4, -1, -END]),
        )
        step = self.random.choice(
            [1, 1, 1, 2, 1 if end == END else -1]
        )  # Runtimes disagree on going back to END.
        if self.opset < 10:
            return self.add("Slice", value, starts=[start], ends=[end], axes=[self.axis(value)])
        return self.add(
            "Slice", value, *map(self.size, (start, end)), *map(self.ints, ([self.axis(value)], [step]))
        )

    def expand(self, value):
        target = [self.random.choice([1, 2, 3] if dim == 1 else [1, dim]) for dim in self.arrays[value].shape]
        return self.add("Expand", value, self.sizes(target))

    def arithmetic(self, value):
        other = self.random.choice(
            [self.pick(), self.pick(), self.constant(self.random.choice([0, 1, 2]), "f")]
        )
        op_type = self.random.choice(["Add", "Mul", "Sub", "Max", "MatMul"])
        return self.add(op_type, *self.random.sample([value, other], 2))

    def casts(self, value):
        middle = self.add("Cast", value, to=self.random.choice([1, 6, 7, 9, 11]))
        return self.add("Cast", self.add("Cast", middle, to=self.random.choice([1, 7, 11])), to=1)

    def choice(self, value):
        test = self.add(
            self.random.choice(["Equal", "Less"]), *map(self.size, self.random.choices([1, 2, 3], k=2))
        )
        return self.add("Where", test, value, self.pick())

    def concat(self, first, second, axis):
        """If an empty operand does not fit, onnxruntime returns stale memory. The Gather fails instead."""
        mask = np.ones(self.arrays[first].ndim, np.int64)
        mask[axis] = 0
        misfit = self.add(
            "Mul", self.add("Sub", self.add("Shape", first), self.add("Shape", second)), self.ints(mask)
        )
        self.add("Gather", self.ints([0]), self.add("Mul", misfit, misfit))
        return self.add("Concat", first, second, axis=axis)

    def scalar(self, number):
        return self.with_axes("Squeeze", self.size(number), [0])

    def through_a_sequence(self, value, axis):
        """onnxruntime is asked only about tensors, so this one is not tried first."""
        if self.opset < 11 or not self.arrays[value].shape[axis]:
            raise ValueError("no such sequence")
        position, keeps, name = self.ints(0), self.random.choice([0, 1]), f"v{len(self.arrays)}"
        self.nodes.append(
            helper.make_node("SplitToSequence", [value], [f"{name}s"], axis=axis, keepdims=keeps)
        )
        self.nodes.append(helper.make_node("SequenceAt", [f"{name}s", position], [name]))
        self.arrays[name] = np.array(np.take(self.arrays[value], [0] if keeps else 0, axis))
        return name

    def other(self, value):
        shape, axis = self.arrays[value].shape, self.axis(value)
        parts = {"num_outputs": 2} if self.opset >= 18 else {}
        return self.random.choice(
            [
                lambda: self.add(self.random.choice(["Identity", "Neg", "Relu", "Dropout"]), value),
                lambda: self.concat(value, self.pick(), axis),
                lambda: self.add("Flatten", value, axis=axis),
                lambda: self.add("Split", value, outputs=2, axis=axis, **parts),
                lambda: self.add(
                    "Gather", value, self.ints(self.random.choice([0, [-1], [0, 0]])), axis=axis
                ),
                lambda: self.add("Pad", value, self.sizes(self.random.choices([0, 0, 2], k=2 * len(shape)))),
                lambda: self.add("Tile", value, self.sizes(self.random.choices([1, 1, 2], k=len(shape)))),
                lambda: self.add("Pad", value, pads=self.random.choices([0, 0, 2], k=2 * len(shape))),
                lambda: self.through_a_sequence(value, axis),
                lambda: self.add("Cast", self.add("Range", *map(self.scalar, (0, shape[axis], 1))), to=1),
                lambda: self.add("Squeeze", value),
                lambda: self.add("ConstantOfShape", self.add("Shape", value)),
                lambda: self.add(
                    "Cast", self.add(self.random.choice(["Shape", "Size", "NonZero"]), value), to=1
                ),
                lambda: self.with_axes("ReduceSum", value, [axis % len(shape)], keepdims=axis % 2),
                lambda: self.with_axes("Squeeze", value, [shape.index(1)]),
                lambda: self.with_axes("Unsqueeze", value, [axis]),
                lambda: self.with_axes(
                    "Unsqueeze", self.with_axes("Unsqueeze", value, [axis]), [-2 if self.opset >= 11 else 1]
                ),
            ]
        )()

    def grow(self, steps):
        moves = [self.transpose, self.swap_last_axes, self.slice, self.expand, self.casts, self.choice]
        moves += [self.reshape, self.arithmetic] * 3 + [self.other] * 7
        for _ in range(steps):
            try:
                self.data.append(self.random.choice(moves)(self.pick()))
            except Exception:  # Most random operands do not fit.
                continue

    def model(self, form=None):
        """The graph as it is, as a function that is called twice, or as both branches of an If."""
        results = list(dict.fromkeys([self.data[-1], *self.random.sample(self.data, 3)]))
        results = [self.add("Identity", name) for name in results]
        # Untied axes share a name, as they do in many files.
        inputs = [self.declare(name, ["N", "B", 4]) for name in "xy"]
        nodes, names, functions = self.nodes, results, []
        form = form or self.random.choice(["flat", "flat", "function", "branch"])
        if form == "function":
            imports = [helper.make_opsetid("", self.opset)]
            functions = [helper.make_function("local", "Body", ["x", "y"], results, nodes, imports)]
            names = [f"{call}{name}" for call in "pq" for name in results]
            calls = [("xy", names[: len(results)]), ("yx", names[len(results) :])]
            nodes = [
                helper.make_node("Body", list(operands), made, domain="local") for operands, made in calls
            ]
        elif form == "branch":
            branch = helper.make_graph(nodes, "branch", [], [self.declare(name, None) for name in results])
            self.nodes, self.data, names = [], ["x", "y"], [f"p{name}" for name in results]
            condition = self.add("Less", *(self.add("Cast", self.size(n), to=1) for n in (2, 1)))
            nodes = [
                *self.nodes,
                helper.make_node("If", [condition], names, then_branch=branch, else_branch=branch),
            ]
        ranks = [self.arrays[name].ndim for name in results] * 2
        outputs = [
            self.declare(name, [None] * rank, results[0]) for name, rank in zip(names, ranks, strict=False)
        ]
        return self.wrap(helper.make_graph(nodes, "random", inputs, outputs), functions)


def random_model(seed, steps=14, form=None):
    builder = Builder(seed)
    builder.grow(steps)
    return builder.model(form)
