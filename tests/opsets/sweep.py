"""Single ops through `ConvertOpset`: each is converted and gives the same results, or is refused.

`python -m tests.opsets.sweep` tries all of them, and prints the counts that docs/guides/editing.md quotes.
"""

import collections
import itertools
import warnings
from typing import NamedTuple

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from onnxpass.graph.purity import is_random
from onnxpass.graph.walking import graphs_in, root_graphs
from onnxpass.ops.versions import versions_of
from onnxpass.opsets.conversion import OLDEST_TARGET, OpsetError, newest_opset
from onnxpass.opsets.expansions import EXPANSIONS
from onnxpass.opsets.steps import CHANGES
from onnxpass.passes import ConvertOpset
from tests.ops.drawing import REJECTED, Draw, T, opsets_of, types_in
from tests.ops.samples import SAMPLES
from tests.passes.optimizing import session
from tests.support import operator_cases, serialized

RIGHT, REFUSED, UNJUDGED = "right", "refused", "valid, but no runtime can judge it"
DRAWN_OPS = sorted({*(op_type for op_type, _ in CHANGES), *EXPANSIONS} & SAMPLES.keys() - {"BitShift"})
FORMS = ("plain", "constant operands", "in a function")


class Case(NamedTuple):
    name: str
    model: onnx.ModelProto
    feeds: dict
    expected: list


def onnx_cases():
    for model, inputs, outputs in operator_cases():
        if len(model.graph.node) == 1 and not model.graph.node[0].domain:
            feeds = {name: onnx.numpy_helper.to_array(tensor) for name, tensor in inputs.items()}
            yield Case(model.graph.name, model, feeds, outputs)


def drawn_cases(op_type, seeds, sizes=None):
    """With random attributes, in each version of the op. What onnxruntime computes for them is expected."""
    for opset, seed in itertools.product(opsets_of(op_type), seeds):
        allowed = types_in(op_type, opset, 0) if onnx.defs.get_schema(op_type, opset).inputs else []
        usual = [dtype for dtype in (T.FLOAT, T.INT64, T.FLOAT) if dtype in allowed] or allowed or [T.FLOAT]
        draw = Draw(
            op_type, opset, usual[seed % len(usual)], seed, other_types=(T.FLOAT, T.INT64), edges=False
        )
        draw.sizes = sizes or draw.sizes
        operands = SAMPLES[op_type](draw)
        fed = [0] if operands else []
        model, feeds = draw.model(operands, fed), {f"in{i}": np.asarray(operands[i]) for i in fed}
        try:
            expected = session(serialized(model)).run(None, feeds)
        except (*REJECTED, RuntimeError):  # The last is for a type that it cannot be fed.
            continue
        if all(isinstance(array, np.ndarray) for array in expected):
            for value, array in zip(model.graph.outputs, expected, strict=True):
                value.dtype, value.shape = T.from_numpy(array.dtype), ir.Shape([None] * array.ndim)
            yield Case(
                draw.describe([getattr(x, "shape", x) for x in operands]), ir.to_proto(model), feeds, expected
            )


def in_form(case, form):
    model = ir.from_proto(onnx.ModelProto.FromString(case.model.SerializeToString()))
    graph, node = model.graph, model.graph[0]
    for value in graph.inputs[1:] if form != "plain" else ():
        value.const_value = ir.from_proto(onnx.numpy_helper.from_array(case.feeds[value.name], value.name))
        graph.inputs.remove(value)
        graph.register_initializer(value)
    if form == "in a function" and not any(map(graphs_in, node.attributes.values())):
        formals = [value and ir.Value(name=f"formal{index}") for index, value in enumerate(node.inputs)]
        references = [ir.RefAttr(name, name, a.type) for name, a in node.attributes.items()]
        results = [ir.Value(name=v.name and f"result_{v.name}") for v in node.outputs]
        inner = ir.Node("", node.op_type, formals, references, outputs=results)
        body = ir.Graph(
            list(filter(None, formals)),
            [value for value in results if value.name],
            nodes=[inner],
            opset_imports=dict(graph.opset_imports),
        )
        declared = [ir.Attr(a.name, a.type, None) for a in references]
        model.functions["local", "F", ""] = ir.Function("local", "F", graph=body, attributes=declared)
        graph.remove(node, safe=False)
        outputs = [ir.Value(name=v.name, type=v.type, shape=v.shape) for v in graph.outputs]
        inputs = list(filter(None, node.inputs))
        for index in range(len(node.inputs)):
            node.replace_input_with(index, None)
        graph.append(ir.Node("local", "F", inputs, node.attributes.values(), outputs=outputs))
        graph.outputs.clear()
        graph.outputs.extend(outputs)
        graph.opset_imports["local"], model.ir_version = 1, max(model.ir_version, 10)
    return model


def targets_of(case):
    """The ends of the range, and both sides of each change of the op."""
    (own,) = (entry.version for entry in case.model.opset_import if not entry.domain)
    sides = {
        side for version in versions_of(case.model.graph.node[0].op_type) for side in (version - 1, version)
    }
    return own, sorted(t for t in {OLDEST_TARGET, newest_opset(), *sides} - {own} if t >= OLDEST_TARGET)


def _in_onnxruntime(data, feeds):
    return session(data).run(None, feeds)


def _in_reference(data, feeds):
    model = onnx.inliner.inline_local_functions(onnx.ModelProto.FromString(data))
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def _is_right(judge, model, case):
    """None if the judge cannot run the model."""
    try:
        found = judge(serialized(model), {value.name: case.feeds[value.name] for value in model.graph.inputs})
    except Exception:
        return None
    return all(map(is_close, found, case.expected)) and len(found) == len(case.expected)


def is_close(found, expected):
    found = np.asarray(found)
    if found.shape != expected.shape:
        return False
    if expected.dtype.kind in "OUS":
        return bool((found == expected).all())
    tolerance = 1e-3 if expected.dtype.itemsize > 2 else 2e-2
    wide = (array.astype(np.float64) for array in (found, expected))
    return found.dtype == expected.dtype and np.allclose(*wide, tolerance, tolerance / 10, equal_nan=True)


def outcomes(case, form, targets):
    """For each target, the way there and the way back. A judge must be right about the original."""
    original = in_form(case, form)
    own, _ = targets_of(case)
    is_fixed = not is_random(ir.from_proto(case.model).graph[0]) and "training" not in case.name
    judges = [j for j in (_in_onnxruntime, _in_reference) if is_fixed and _is_right(j, original, case)]
    for target in targets:
        model = in_form(case, form)
        for start, end in ((own, target), (target, own))[: 1 + (own >= OLDEST_TARGET)]:
            outcome = _outcome(model, end, case, judges)
            yield "up" if end > start else "down", f"{start} to {end}", outcome
            if outcome not in (RIGHT, UNJUDGED):
                break


def _outcome(model, target, case, judges):
    try:
        ConvertOpset(target)(model)
    except OpsetError:
        return REFUSED
    assert {root.opset_imports[""] for root in root_graphs(model)} == {target}
    try:
        onnx.checker.check_model(serialized(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return f"invalid: {error}"
    verdict = next((v for judge in judges if (v := _is_right(judge, model, case)) is not None), None)
    if verdict is False and _in_onnxruntime not in judges:  # The reference has only the newest RoiAlign.
        verdict = bool(_is_right(_in_onnxruntime, model, case))
    return {True: RIGHT, False: "wrong", None: UNJUDGED}[verdict]


def is_valid(case, form):
    try:
        onnx.checker.check_model(serialized(in_form(case, form)), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True


def main():
    drawn = (case for op_type in DRAWN_OPS for case in drawn_cases(op_type, range(4)))
    for title, cases in (("ONNX's cases", onnx_cases()), ("drawn nodes", drawn)):
        counts = collections.Counter()
        for case in cases:
            counts["cases"] += 1
            for form in (form for form in FORMS if is_valid(case, form)):
                for direction, step, outcome in outcomes(case, form, targets_of(case)[1]):
                    counts[f"{direction}: {outcome.partition(':')[0]}"] += 1
                    if outcome not in (RIGHT, REFUSED, UNJUDGED):
                        print(f"{case.name} | {form} | {step} | {outcome[:200]!r}", flush=True)
        print(title, dict(sorted(counts.items())), flush=True)


if __name__ == "__main__":
    main()
