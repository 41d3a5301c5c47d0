"""Building the Loop or Scan that stands for a run.

h1 = F(h0, w0, p0)                    ws = [w0, w1, w2]     ps = Concat(Unsqueeze(p0), ...)
h2 = F(h1, w1, p1)         ->         h3 = Scan(h0, ws, ps) { (h, w, p) => F(h, w, p) }
h3 = F(h2, w2, p2)
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpass.graph.builder import Builder
from onnxpass.graph.editing import replace_values, successor_of
from onnxpass.graph.ir_private import set_inputs
from onnxpass.graph.names import Names
from onnxpass.graph.rolled import Iterations, body_name, iteration_count, rolled_loops, stacked
from onnxpass.graph.scopes import common_scope, scope_of, set_scope
from onnxpass.graph.walking import all_nodes, subgraphs
from onnxpass.ops.shapes.facts import known
from onnxpass.passes.roll.columns import Column, Columns, inputs_of, outputs_of
from onnxpass.passes.roll.sizes import Sizes
from onnxpass.passes.roll.weights import WeightStacks


class LoopBuilder:
    """Builds the loop of one run."""

    def __init__(self, columns: Columns, sizes: Sizes, names: Names, node_names: Names) -> None:
        self._columns, self._sizes = columns, sizes
        self._graph = known(columns.nodes[0][0].graph)
        self._outside = Builder(names, node_names).into(self._graph.append)
        self._nodes: list[ir.Node] = []
        self._inside = Builder(names, node_names).into(self._nodes.append)
        self._names, self._node_names, self._record = names, node_names, Iterations()
        self._values: dict[Column, ir.Value] = {}
        # What the loop iterates over, each with the body's value for its row.
        self._scanned: list[tuple[ir.Value, ir.Value]] = []

    def build(
        self, weights: WeightStacks, replacements: dict[ir.Value, ir.Value], *, as_scan: bool
    ) -> ir.Node:
        """Append the loop to the main graph, and add what takes the place of each of the run's results."""
        columns = self._columns
        state = [self._value_for(column, is_carried=True) for column in columns.carried]
        for column in columns.weights:
            self._read_rows(column, *weights.rows_of(column))
        for column in columns.stacked:
            distinct = {value: index for index, value in enumerate(dict.fromkeys(column))}
            stack = stacked(self._outside, list(distinct), self._graph, f"{column[0].name}_stack")
            self._read_rows(column, stack, [distinct[value] for value in column], len(distinct))
        for row in columns.nodes:
            self._copy(row)
        results = self._body_outputs([*columns.carried.values(), *columns.results])
        stacks, rows = [stack for stack, _ in self._scanned], [row for _, row in self._scanned]
        body = ir.Graph([*state, *rows], results, nodes=self._nodes, name=body_name(columns.count))
        loop = self._outside.node(
            "Scan",
            *(column[0] for column in columns.carried),
            *stacks,
            body=body,
            num_scan_inputs=len(stacks),
            outputs=[f"{value.name}_all" for value in results],
        )
        if not (as_scan and stacks):
            _make_loop(loop, columns.count, self._names, self._node_names)
        scopes = [scope for row in columns.nodes for node in row if (scope := scope_of(node))]
        set_scope(loop, common_scope(scopes) if scopes else ())
        self._record.write(loop)
        self._add_replacements(loop, replacements)
        return loop

    def _value_for(self, column: Column, *, is_carried: bool = False) -> ir.Value:
        """Return a new value of the body. It declares only the sizes that hold in every iteration."""
        shapes = [self._sizes.fact(value).shape for value in column]
        value = ir.Value(name=self._names.fresh(f"{column[0].name}_each"))
        if (dtype := self._sizes.fact(column[0]).dtype) is not None:
            value.type = ir.TensorType(dtype)
        if None not in shapes and len({len(known(shape)) for shape in shapes}) == 1:
            sizes = (set(each) for each in zip(*map(known, shapes), strict=True))
            value.shape = ir.Shape([_fixed(each) for each in sizes])
        if not is_carried:
            self._record.values[known(value.name)] = [each.name or "" for each in column]
        self._values[column] = value
        return value

    def _read_rows(self, column: Column, stack: ir.Value, rows: list[int], length: int | None = None) -> None:
        value = self._value_for(column)
        if rows == list(range(length or known(stack.shape)[0])):  # type: ignore[arg-type]
            self._scanned.append((stack, value))
            return
        index = ir.val(self._names.fresh(f"{value.name}_row"), ir.DataType.INT64, ())
        self._scanned.append((self._outside.constant(np.array(rows, np.int64)), index))
        self._inside.node("Gather", stack, index, axis=0, outputs=[value])

    def _copy(self, row: Sequence[ir.Node]) -> None:
        first, operands = row[0], iter(inputs_of(row))
        columns = [None if value is None else next(operands) for value in first.inputs]
        inputs = [None if column is None else self._values.get(column, column[0]) for column in columns]
        named = iter(outputs_of(row))
        outputs = [
            self._value_for(next(named)) if value.name else ir.Value(name="") for value in first.outputs
        ]
        copy = ir.Node(
            first.domain,
            first.op_type,
            inputs,
            first.attributes.values(),
            overload=first.overload,
            outputs=outputs,
            name=self._node_names.fresh(f"{first.name or first.op_type}_each"),
            doc_string=first.doc_string,
            metadata_props=dict(first.metadata_props),
        )
        self._nodes.append(copy)
        self._record.nodes[known(copy.name)] = [node.name or "" for node in row]
        for frames in zip(*map(scope_of, row), strict=False):
            if len({frame.path for frame in frames}) > 1:
                self._record.paths.setdefault(frames[0].path, [frame.path for frame in frames])

    def _body_outputs(self, columns: Sequence[Column]) -> list[ir.Value]:
        outputs: list[ir.Value] = []
        for value in map(self._values.__getitem__, columns):
            outputs.append(self._inside.identity(value, f"{value.name}_again") if value in outputs else value)
        return outputs

    def _add_replacements(self, loop: ir.Node, replacements: dict[ir.Value, ir.Value]) -> None:
        columns = self._columns
        for column, final in zip(columns.carried.values(), loop.outputs, strict=False):
            if column[-1] not in replacements and columns.is_read_outside(column[-1]):
                replacements[column[-1]] = final
                final.name, final.type, final.shape = column[-1].name, column[-1].type, column[-1].shape
                final.doc_string = column[-1].doc_string
                final.metadata_props.update(column[-1].metadata_props)
        for column, stack in zip(columns.results, loop.outputs[len(columns.carried) :], strict=True):
            for index, value in enumerate(column):
                if value not in replacements and columns.is_read_outside(value):
                    row = successor_of(value)
                    replacements[value] = self._outside.op(
                        "Gather", stack, self._outside.constant(index), axis=0, outputs=[row]
                    )


def scans_as_loops(model: ir.Model) -> int:
    """Turn each rolled Scan into a Loop, for a consumer that takes no Scan. Return their number."""
    scans = [node for node in rolled_loops(model) if node.op_type == "Scan"]
    if not scans:
        return 0
    names, node_names = Names.of_values(model), Names(node.name for node in all_nodes(model))
    for scan in scans:
        _make_loop(scan, known(iteration_count(scan)), names, node_names)
    return len(scans)


def _make_loop(scan: ir.Node, count: int, names: Names, node_names: Names) -> None:
    """Change a Scan into a Loop whose body gathers its rows by the number of the iteration."""
    (body,) = subgraphs(scan)
    carried = len(scan.inputs) - known(scan.attributes.get_int("num_scan_inputs"))
    iteration = ir.val(names.fresh("iteration"), ir.DataType.INT64, ())
    condition = ir.val(names.fresh("condition"), ir.DataType.BOOL, ())
    state, rows = body.inputs[:carried], body.inputs[carried:]
    body.inputs.clear()
    body.inputs.extend([iteration, condition, *state])
    build = Builder(names, node_names).into(body[0].prepend)
    lookups = {row: successor_of(row) for row in rows}
    for stack, lookup in zip(scan.inputs[carried:], lookups.values(), strict=True):
        build.node("Gather", stack, iteration, axis=0, outputs=[lookup])
    replace_values(body, lookups)
    body.outputs.insert(0, build.identity(condition, "goes_on"))
    # TensorRT needs the condition, although it is always true.
    build.into(scan.prepend)
    set_inputs(scan, [build.constant(count), build.constant(True), *scan.inputs[:carried]])
    scan.op_type = "Loop"
    del scan.attributes["num_scan_inputs"]


def _fixed(sizes: set[object]) -> int | None:
    size = next(iter(sizes))
    return size if len(sizes) == 1 and isinstance(size, int) else None
