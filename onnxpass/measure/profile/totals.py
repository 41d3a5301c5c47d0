"""Adding up the kernels' times by module and by op."""

import dataclasses
from collections.abc import Iterable, Mapping

from onnxpass.graph.scopes import Frame, Scope
from onnxpass.measure.profile.report import ModuleTime, OpTime
from onnxpass.measure.profile.trace import KernelTime, TimedNode


def op_times(times: Mapping[TimedNode, KernelTime], kernels: Iterable[TimedNode]) -> tuple[OpTime, ...]:
    """Return the totals of these kernels by op, the slowest first."""
    by_op: dict[str, list[KernelTime]] = {}
    for kernel in kernels:
        by_op.setdefault(kernel.op, []).append(times[kernel])
    totals = (
        OpTime(op, sum(time.calls for time in each), sum(time.seconds for time in each))
        for op, each in by_op.items()
    )
    return tuple(sorted(totals, key=lambda total: -total.seconds))


@dataclasses.dataclass
class _Module:
    kernels: list[TimedNode] = dataclasses.field(default_factory=list)
    children: dict[Frame, "_Module"] = dataclasses.field(default_factory=dict)


def module_times(times: Mapping[TimedNode, KernelTime], scopes: Mapping[TimedNode, Scope]) -> ModuleTime:
    """Return the tree of the modules that have kernels, with children in the order of execution."""
    root = _Module()
    root_class = ""
    for kernel, scope in scopes.items():
        if scope:
            root_class = root_class or scope[0].class_name
            module = root
            for frame in scope[1:]:
                module = module.children.setdefault(frame, _Module())
            module.kernels.append(kernel)

    def total(frame: Frame, module: _Module) -> ModuleTime:
        ops = op_times(times, module.kernels)
        children = tuple(total(*child) for child in module.children.items())
        seconds = sum(op.seconds for op in ops) + sum(child.seconds for child in children)
        path, qualified_name = frame
        return ModuleTime(path, qualified_name.rpartition(".")[2], qualified_name, seconds, ops, children)

    return total(Frame("", root_class), root)
