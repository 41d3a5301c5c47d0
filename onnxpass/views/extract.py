"""The summary of `onnxpass extract`."""

import onnx_ir as ir
from rich.console import Console

from onnxpass.measure.interface import Port
from onnxpass.passes.extract import Extract
from onnxpass.storage import Saved
from onnxpass.units import format_size
from onnxpass.views.output import count, plain, show_line, table


def show_extract(console: Console, extracted: Extract, saved: Saved) -> None:
    graph = extracted.model.graph
    ports = table("", "name", "type", "shape")
    for side, values in (("input", graph.inputs), ("output", graph.outputs)):
        for port in map(Port.of, values):
            shape = "?" if port.shape is None else port.shape_text
            ports.add_row(side, plain(port.name), plain(port.type_text.lower()), plain(shape))
    console.print(ports)
    if extracted.calls > 1:
        show_line(
            console, "note", "dim", f"the model calls it {extracted.calls} times; this is the first call"
        )
    edge = (*graph.inputs, *graph.outputs)
    if unranked := [v.name for v in edge if isinstance(v.type, ir.TensorType) and v.shape is None]:
        names = ", ".join(map(repr, unranked))
        problem = f"the ONNX checker will reject the file, since the rank of {names} is unknown"
        show_line(console, "warning", "yellow", f"{problem}; add value_info to the model, and extract again")
    for warning in extracted.warnings:
        show_line(console, "warning", "yellow", warning)
    for note in saved.notes:
        show_line(console, "note", "dim", note)
    size = f"{count(len(graph), 'node')}, {format_size(saved.bytes_written)}"
    show_line(console, "wrote", "bold green", f"{saved.files[0]}: {_subject(extracted)}, {size}")


def _subject(extracted: Extract) -> str:
    """Say what was extracted."""
    if not extracted.modules:
        return "the part between the tensors"
    if len(extracted.modules) > 1:
        return count(len(extracted.modules), "module")
    module = extracted.modules[0]
    path = module.path or "the root"
    return f"{path} ({module.class_name})" if module.class_name else path
