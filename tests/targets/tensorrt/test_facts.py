"""The tables of what TensorRT takes, held to its parser on ONNX's own operator cases."""

import collections
import itertools

import numpy as np
import onnx
from onnx import helper

from onnxpass import PassError
from onnxpass.ops.versions import schema_of
from onnxpass.passes import Target
from onnxpass.targets.tensorrt import reading
from onnxpass.targets.tensorrt.functions import RESOLVED
from onnxpass.targets.tensorrt.ops import BY_PLUGIN, SUPPORTED
from tests.ops.drawing import REJECTED as NOT_RUN
from tests.ops.drawing import ROUNDS
from tests.ops.samples import SAMPLES
from tests.opsets import sweep
from tests.passes.optimizing import floats, session
from tests.support import needs
from tests.targets.tensorrt.interpreter import interpret
from tests.targets.tensorrt.network import Network
from tests.targets.tensorrt.trials import (
    MORE_CASES,
    READ,
    REJECTED,
    copy_of,
    one_node_models,
    parsed,
    verdicts,
    without,
)

pytestmark = needs("onnx", "1.24")  # The trials use its cases.
# The parser's layers are right, and how they overflow or round depends on the kernels that the builder picks.
ABOUT_RANGE = ("large", "tied_maxima", "empty_set")
# Runtimes disagree on these: a list of no axes, the largest end with a step back, and a deviation of 0.
UNSETTLED = ("INTS, ())", "Slice in opset 10", "MeanVarianceNormalization in opset 9")


def through_a_call(model, attribute):
    """The node in a function whose call sets the attribute."""
    wrapped = onnx.ModelProto.FromString(model.SerializeToString())
    node = wrapped.graph.node[0]
    inputs, outputs = ([name for name in names if name] for names in (node.input, node.output))
    inner = helper.make_node(
        node.op_type, *([n and f"in_{n}" for n in names] for names in (node.input, node.output))
    )
    reference = helper.make_attribute_ref(attribute.name, attribute.type, ref_attr_name=attribute.name)
    inner.attribute.extend(reference if a.name == attribute.name else a for a in node.attribute)
    formals = ([f"in_{name}" for name in names] for names in (inputs, outputs))
    wrapped.functions.append(
        helper.make_function("m", "F", *formals, [inner], model.opset_import, [attribute.name])
    )
    wrapped.opset_import.add(domain="m", version=1)
    node.CopyFrom(helper.make_node("F", inputs, outputs, domain="m"))
    node.attribute.append(attribute)
    return wrapped


def reads_alike(network, model):
    other = Network(model)
    return not other.error and other.layers() == network.layers()


def test_the_parser_resolves_each_reference_that_is_kept():
    """A reference that is not resolved reads as 0 or as the default, so the cases must have other values."""
    misread = {("Conv", "strides"), ("AveragePool", "count_include_pad")}
    seen = collections.defaultdict(set)
    for model, plain in one_node_models():
        node = model.graph.node[0]
        for attribute in () if plain.error else node.attribute:
            if (key := (node.op_type, attribute.name)) in RESOLVED | misread:
                seen[key].add("alike" if reads_alike(plain, through_a_call(model, attribute)) else "misread")
                seen[key].update(["not zero"] if helper.get_attribute_value(attribute) else [])
                seen[key].update([] if reads_alike(plain, without(model, attribute)) else ["not the default"])
    assert {key: seen[key] for key in RESOLVED if seen[key] != {"alike", "not zero", "not the default"}} == {}
    assert all("misread" in seen[key] for key in misread)


def test_the_supported_ops_are_the_parsers():
    parser = Network(onnx.ModelProto())
    assert {s.name for s in onnx.defs.get_all_schemas() if parser.supports(s.name)} == SUPPORTED | BY_PLUGIN


def test_the_parser_reads_all_that_is_listed_as_read():
    assert {key for key in reading.READ if READ not in verdicts()[key]} == set()


def test_the_parser_rejects_a_value_of_all_that_is_listed_as_checked():
    assert {key for key in reading.CHECKED if REJECTED not in verdicts()[key]} == set()


def test_the_parser_takes_onnxs_defaults_but_for_those_listed():
    differing, tried = set(), set()
    for model, network in one_node_models():
        node = model.graph.node[0]
        formals = (
            schema_of(node.op_type, model.opset_import[0].version).attributes if not network.error else {}
        )
        for name in formals.keys() - {attribute.name for attribute in node.attribute}:
            if formals[name].default_value.type and (node.op_type, name) not in tried:
                tried.add((node.op_type, name))
                (copy := copy_of(model)).graph.node[0].attribute.append(formals[name].default_value)
                if not (other := Network(copy)).error and other.wiring() != network.wiring():
                    differing.add((node.op_type, name))
    assert differing == {(op, name) for op, names in reading.OTHER_DEFAULTS.items() for name in names}


def more_cases():
    for model in itertools.starmap(parsed, MORE_CASES):
        ports = ((value.name, value.type.tensor_type) for value in model.graph.input)
        feeds = {
            name: floats(
                *(dim.dim_value for dim in port.shape.dim),
                dtype=helper.tensor_dtype_to_np_dtype(port.elem_type),
            )
            for name, port in ports
        }
        try:
            yield sweep.Case(
                onnx.printer.to_text(model), model, feeds, session(model.SerializeToString()).run(None, feeds)
            )
        except (*NOT_RUN, RuntimeError):
            continue


def outcome_of(case):
    """What becomes of a case in the parser, after `--target tensorrt`."""
    model, op_type = sweep.in_form(case, "constant operands"), case.model.graph.node[0].op_type
    try:
        warnings = Target("tensorrt")(model).report.warnings
    except PassError:
        return "refused"
    if (network := Network(model)).error:
        if "cudaError" in network.error:
            return "needs a GPU"
        return "warned of" if warnings else f"rejected without a warning: {op_type}"
    if warnings:
        return "warned of in vain" if network.builds() else "warned of"
    try:
        found = interpret(network, {value.name: case.feeds[value.name] for value in model.graph.inputs})
    except NotImplementedError:
        sizes = zip(network.output_shapes(), case.expected, strict=True)
        return (
            "parsed"
            if all(-1 in shape or np.prod(shape) == array.size for shape, array in sizes)
            else "wrong"
        )
    pairs = [(new if old.ndim else new.squeeze(), old) for new, old in zip(found, case.expected, strict=True)]
    is_close = (
        new.shape == old.shape and np.allclose(new, old.astype(float), 0.02, 0.004, equal_nan=True)
        for new, old in pairs
    )
    return "right" if all(is_close) else "wrong"


def test_each_node_is_read_rightly_or_refused_or_warned_of():
    drawn = (
        case
        for op_type in sorted(SUPPORTED & SAMPLES.keys())
        for case in sweep.drawn_cases(op_type, range(ROUNDS), sizes=[3, 4, 5])
    )
    found = collections.defaultdict(list)
    for case in itertools.chain(more_cases(), sweep.onnx_cases(), drawn):
        is_fixed = "Random" not in case.model.graph.node[0].op_type and all(a.size for a in case.expected)
        if is_fixed and not any(words in case.name for words in (*ABOUT_RANGE, *UNSETTLED)):
            found[outcome_of(case)].append(case.name)
    assert not found["wrong"] and not found["warned of in vain"]
    # Odd shapes and types of these, which no export has.
    unwarned = {key.rpartition(" ")[2]: len(names) for key, names in found.items() if "without" in key}
    assert unwarned.keys() <= {"Cast", "Celu", "Clip", "ConvTranspose", "DequantizeLinear"}
    assert sum(unwarned.values()) < 0.05 * len(found["warned of"])
    assert len(found["refused"]) < 0.05 * len(found["right"])
