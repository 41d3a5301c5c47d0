"""Comparing the inputs and the outputs of two models."""

from collections.abc import Iterator, Sequence
from typing import Literal

import onnx_ir as ir

from onnxpass.inspection.diff.report import Change
from onnxpass.inspection.summary import summarize_value


def port_labels(ports: Sequence[ir.Value], others: Sequence[ir.Value]) -> dict[str, str]:
    """Label each port as its counterpart is labelled: by its name, or by its position if it was renamed."""
    names = [port.name or "" for port in ports]
    other_names = [port.name or "" for port in others]
    labels = {name: repr(name) for name in names}
    if len(names) == len(other_names):
        shared = {*names} & {*other_names}
        for position, (name, other) in enumerate(zip(names, other_names, strict=True)):
            if name not in shared and other not in shared:
                labels[name] = str(position)
    return labels


def port_changes(
    kind: Literal["input", "output"], first: Sequence[ir.Value], second: Sequence[ir.Value]
) -> Iterator[Change]:
    """Yield the ports that were added, removed, renamed or moved, or that have another type or shape."""
    old = _by_label(first, second)
    new = _by_label(second, first)
    for label in old | new:
        a, b = (ports.get(label) for ports in (old, new))
        name = (old.get(label) or new[label]).name or ""
        if a is not None and b is not None and a.name != b.name:
            yield Change(kind=kind, subject="name", first=a.name, second=b.name)
        if _contract(a) != _contract(b):
            yield Change(kind=kind, subject=name, first=_describe(a), second=_describe(b))
    old_order = [label for label in old if label in new]
    new_order = [label for label in new if label in old]
    if moved := [(a, b) for a, b in zip(old_order, new_order, strict=True) if a != b]:
        before, after = moved[0]
        yield Change(kind=kind, subject="order", first=old[before].name, second=new[after].name)


def _by_label(ports: Sequence[ir.Value], others: Sequence[ir.Value]) -> dict[str, ir.Value]:
    labels = port_labels(ports, others)
    return {labels[port.name or ""]: port for port in ports}


def _contract(port: ir.Value | None) -> object:
    """Return what a caller must know of a port. The names of dynamic axes do not count."""
    if port is None:
        return None
    sizes = None if port.shape is None else [d if isinstance(d, int) and d >= 0 else None for d in port.shape]
    return port.type, sizes, port.is_graph_input() and port.is_initializer()


def _describe(port: ir.Value | None) -> str | None:
    if port is None:
        return None
    summary = summarize_value(port)
    default = " with a default" if port.is_graph_input() and port.is_initializer() else ""
    return f"{summary.type}{summary.shape_text}{default}"
