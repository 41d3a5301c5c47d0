"""Before-and-after tests of passes, written in ONNX's text format."""

import difflib
import re
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.prover import Numbering
from onnxpass.graph.scopes import Frame, Scope, set_scope, without_indices
from onnxpass.graph.walking import all_nodes
from onnxpass.pipeline.runner import Pipeline

__all__ = ["assert_rewrites", "assert_unchanged", "parse_model"]

_OPSET = 21
_CUSTOM_CALL = re.compile(r"=\s*([\w.]+)\.\w+\s*[<(]")
_DOMAIN = re.compile(r'domain\s*:\s*"([^"]+)"')


def parse_model(text: str, classes: Mapping[str, str] | None = None) -> ir.Model:
    """Parse a model from ONNX's text format.

    Without a header it gets opset 21, and version 1 of each other domain that it uses.

    Args:
        text: The model.
        classes: The class of each module path, with `*` for an index. If it is given, a node labelled
            `["layers.0.mlp"]` gets that path, as if the exporter had recorded it.

    Raises:
        InputError: The text does not parse.

    Example:
        parse_model('g (float[2] x) => (float[2] y) { ["layers.0"] y = Neg(x) }', {"layers.*": "Block"})
    """
    if not text.lstrip().startswith("<"):
        domains = sorted({*_CUSTOM_CALL.findall(text), *_DOMAIN.findall(text)})
        imports = ", ".join([f'"" : {_OPSET}', *(f'"{domain}" : 1' for domain in domains)])
        text = f"<ir_version: 10, opset_import: [{imports}]>\n{text}"
    try:
        model = ir.from_onnx_text(text)
    except onnx.parser.ParseError as error:
        (reason,) = error.args
        reason = " ".join((reason.decode() if isinstance(reason, bytes) else reason).split())
        raise InputError(f"the text is not an ONNX model: {reason}") from None
    if classes is not None:
        for index, node in enumerate(all_nodes(model)):
            set_scope(node, _scope_from_label(node.name or "", classes))
            node.name = f"node_{index}"
    return model


def assert_rewrites(
    passes: object,
    before: str | ir.Model,
    after: str | ir.Model,
    *,
    classes: Mapping[str, str] | None = None,
    verify: bool = True,
) -> None:
    """Assert that the passes turn `before` into a valid model with the ops and the wiring of `after`.

    Names of inner values and the order of nodes do not matter, and a Constant equals an initializer.

    Args:
        passes: Anything that `Pipeline` takes.
        before: A model, which is not changed, or its text for `parse_model`.
        after: The expected model, or its text.
        classes: As for `parse_model`.
        verify: Whether onnxruntime must also give the same results before and after.

    Example:
        head = "g (float[2] x) => (float[2] y)"
        assert_rewrites("optimize", head + "{ a = Identity(x) y = Neg(a) }", head + "{ y = Neg(x) }")
    """
    __tracebackhide__ = True
    original, expected = (parse_model(m, classes) if isinstance(m, str) else m for m in (before, after))
    result = Pipeline(passes)(original.clone()).model
    onnx.checker.check_model(ir.to_proto(result), full_check=True)
    numbering = Numbering()
    fault = numbering.difference(numbering.meaning(expected), numbering.meaning(result))
    if fault is None and _ops(result) != _ops(expected):
        fault = "it has other nodes"
    if fault is not None:
        lines = difflib.unified_diff(_lines(expected), _lines(result), "expected", "got", lineterm="", n=1000)
        raise AssertionError("\n".join([f"the result is not the expected model: {fault}", *lines]))
    if verify:
        from onnxpass.measure.verify import baseline

        verification = baseline.verify(original, result)
        if verification.verdict != "equal":
            raise AssertionError(f"{verification.verdict}: {verification.reason}")


def assert_unchanged(
    passes: object, model: str | ir.Model, *, classes: Mapping[str, str] | None = None
) -> None:
    """Assert that the passes leave the model alone. The arguments are as for `assert_rewrites`."""
    __tracebackhide__ = True
    assert_rewrites(passes, model, model, classes=classes, verify=False)


def _scope_from_label(label: str, classes: Mapping[str, str]) -> Scope:
    """Return the root, the labelled module, and those between them that have a class."""
    label = "" if label.startswith("node_") else label
    words = label.split(".") if label else []
    paths = (".".join(words[:end]) for end in range(len(words) + 1))
    frames = (Frame(path, _class_of(path, classes)) for path in paths)
    return tuple(frame for frame in frames if frame.class_name or frame.path in ("", label))


def _class_of(path: str, classes: Mapping[str, str]) -> str:
    return classes.get(path) or classes.get(without_indices(path), "")


def _ops(model: ir.Model) -> list[ir.OperatorIdentifier]:
    return sorted(node.op_identifier() for node in all_nodes(model) if node.op_type != "Constant")


def _lines(model: ir.Model) -> list[str]:
    """Return the model's text without the nodes' names, for a diff."""
    bare = model.clone()
    for node in all_nodes(bare):
        node.name = ""
    return ir.to_onnx_text(bare).splitlines()
