"""Which inputs and outputs of two models stand for each other."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Feeds


class Pairing:
    """Two models side by side.

    Attributes:
        old, new: The ports that are compared, in pairs by position.
        is_changed: Whether the interface was changed on purpose.
        mismatch: Why the two cannot be run side by side, if they cannot.
    """

    def __init__(
        self, first: Subject, second: Subject, names: Mapping[str, str] | None, outputs: Sequence[str] | None
    ) -> None:
        self.first, self.second, self.is_changed = first, second, names is not None
        self.old, self.new = first.interface, second.interface
        if names is not None or outputs is not None:
            ports = (*self.old.inputs, *self.old.outputs)
            renamed = {port.name: port.name for port in ports} if names is None else names
            taken = {port.name for port in self.new.inputs}
            ins = [port.name for port in self.old.inputs if renamed.get(port.name) in taken]
            outs = [name for name in outputs or (port.name for port in self.old.outputs) if name in renamed]
            paired = [renamed[name] for name in ins]
            self.old = self.old.narrowed(ins, outs)
            self.new = self.new.narrowed(
                [*paired, *sorted(taken.difference(paired))], map(renamed.__getitem__, outs)
            )
        self.mismatch = self.old.mismatch(self.new, same_names=names is None)
        if not self.old.outputs and not self.mismatch:
            self.mismatch = "the second model has none of the first one's outputs; keep one to verify"

    def feeds(self, feeds: Feeds) -> Feeds:
        """The first model's inputs, as the second takes them."""
        unpaired = {port.name for port in self.first.interface.inputs}
        pairs = zip(self.old.inputs, self.new.inputs, strict=True)
        given = {new.name: new.converted(feeds[old.name]) for old, new in pairs}
        return given | {name: array for name, array in feeds.items() if name not in unpaired}

    def runnable(self, runtime: Runtime) -> list[ir.Model]:
        """Flattened copies of both, with only the outputs that are compared."""
        models = [subject.runnable(runtime) for subject in (self.first, self.second)]
        for model, interface in zip(models, (self.old, self.new), strict=True):
            by_name = {value.name: value for value in model.graph.outputs}
            model.graph.outputs.clear()
            model.graph.outputs.extend(by_name[port.name] for port in interface.outputs)
        return models
