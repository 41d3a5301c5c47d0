"""A model's functions: all of them as a table, or one body as text."""

from collections.abc import Iterator, Sequence

import onnx_ir as ir
from rich.console import Console

from onnxpass.graph.scopes import module_of
from onnxpass.graph.walking import graphs_in, qualified_op
from onnxpass.inspection.summary import FunctionSummary
from onnxpass.views.output import plain, table

_MOST_ATTRIBUTES = 3
_MOST_ELEMENTS = 16


def show_functions(console: Console, functions: Sequence[FunctionSummary], *, domains: bool = True) -> None:
    if not functions:
        return
    numbers = ("Calls", "Nodes", "Inputs", "Outputs")
    rows = table("Function", *["Domain"] * domains, *numbers, "Attributes", numbers=numbers)
    for f in functions:
        more = [f"and {len(f.attributes) - _MOST_ATTRIBUTES} more"] if f.attributes[_MOST_ATTRIBUTES:] else []
        rows.add_row(
            plain(f.name, "bold magenta") + plain(" (pinned)" if f.pinned else ""),
            *[plain(f.domain)] * domains,
            *(f"{number:,}" for number in (f.calls, f.nodes, f.inputs, f.outputs)),
            plain(", ".join([*f.attributes[:_MOST_ATTRIBUTES], *more])),
        )
    console.print(rows, "")


def function_lines(function: ir.Function, calls: Sequence[ir.Node]) -> list[str]:
    """Return a function as lines of text: its body, then what each call sets. No weight is read."""
    attributes = [a.name if a.value is None else _attribute(a) for a in function.attributes.values()]
    name = f"{function.domain}.{function.name}" + (f":{function.overload}" if function.overload else "")
    lines = list(_graph(f"{name}{_angled(attributes)}", function.graph, ""))
    for call in calls:
        if call.attributes:
            settings = ", ".join(map(_attribute, call.attributes.values()))
            lines.append(f"# {module_of(call) or call.name or 'a call'} sets {settings}")
    return lines


def _graph(title: str, graph: ir.Graph, indent: str) -> Iterator[str]:
    yield f"{indent}{title}({_names(graph.inputs)}) => ({_names(graph.outputs)}) {{"
    for node in graph:
        attributes = node.attributes.values()
        op = qualified_op(node)
        op += _angled([_attribute(attribute) for attribute in attributes if not graphs_in(attribute)])
        comment = f"  # {module}" if (module := module_of(node)) else ""
        yield f"{indent}  {_names(node.outputs)} = {op}({_names(node.inputs)}){comment}"
        for attribute in attributes:
            for inner in graphs_in(attribute):
                yield from _graph(attribute.name, inner, indent + "    ")
    yield f"{indent}}}"


def _names(values: Sequence[ir.Value | None]) -> str:
    return ", ".join(value.name if value is not None and value.name else '""' for value in values)


def _angled(attributes: Sequence[str]) -> str:
    return f"<{', '.join(attributes)}>" if attributes else ""


def _attribute(attribute: ir.Attr) -> str:
    value = attribute.value
    if attribute.is_ref():
        text = f"@{attribute.ref_attr_name}"
    elif attribute.type == ir.AttributeType.TENSOR:
        is_shown = value.size <= _MOST_ELEMENTS and not isinstance(value, ir.ExternalTensor)
        elements = ", ".join(map(str, value.numpy().flat)) if is_shown else "..."
        text = f"{value.dtype.name.lower()}{list(value.shape.numpy()) or ''} {{{elements}}}"
    elif attribute.type == ir.AttributeType.FLOAT:
        text = f"{value:.7g}"
    elif attribute.type in (ir.AttributeType.INTS, ir.AttributeType.FLOATS, ir.AttributeType.STRINGS):
        text = repr(list(value)) if len(value) <= _MOST_ELEMENTS else f"[{len(value)} values]"
    else:
        text = repr(value) if isinstance(value, int | str | bytes) else f"({attribute.type.name.lower()})"
    return f"{attribute.name}={text}"
