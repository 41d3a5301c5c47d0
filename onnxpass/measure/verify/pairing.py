"""Which inputs and outputs of two models stand for each other."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxpass.measure.interface import Port
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Feeds


class Pairing:
    """Two models side by side.

    Attributes:
        old, new: The two interfaces, cut down to the ports that are compared, in pairs by position.
        is_changed: Whether the interface was changed on purpose.
        mismatch: Why the two cannot be run side by side, if they cannot.
    """

    def __init__(
        self, first: Subject, second: Subject, names: Mapping[str, str] | None, outputs: Sequence[str] | None
    ) -> None:
        self.first, self.second = first, second
        self.old, self.new = first.interface, second.interface
        self.is_changed = names is not None
        if names is not None:
            self._narrow(names, outputs)
        elif outputs is not None:
            self._narrow({port.name: port.name for port in (*self.old.inputs, *self.old.outputs)}, outputs)
        self.mismatch = self.old.mismatch(self.new, same_names=names is None)
        if not self.old.outputs and not self.mismatch:
            self.mismatch = "the second model has none of the first one's outputs; keep one to verify"

    def _narrow(self, renamed: Mapping[str, str], outputs: Sequence[str] | None) -> None:
        """Keep the ports that have a name in the second model. Its further inputs stay, as a mismatch."""
        taken = {port.name for port in self.new.inputs}
        ins = [port.name for port in self.old.inputs if renamed.get(port.name) in taken]
        outs = [name for name in outputs or (port.name for port in self.old.outputs) if name in renamed]
        paired = [renamed[name] for name in ins]
        self.old = self.old.narrowed(ins, outs)
        self.new = self.new.narrowed(
            [*paired, *sorted(taken.difference(paired))], map(renamed.__getitem__, outs)
        )

    @property
    def outputs(self) -> list[tuple[Port, Port]]:
        """Each compared output of the first model, with the second's."""
        return list(zip(self.old.outputs, self.new.outputs, strict=True))

    def feeds(self, feeds: Feeds) -> Feeds:
        """Return the first model's inputs under the names and in the dtypes that the second takes."""
        required = {port.name for port in self.first.interface.inputs}
        pairs = zip(self.old.inputs, self.new.inputs, strict=True)
        given = {new.name: new.converted(feeds[old.name]) for old, new in pairs}
        return given | {name: array for name, array in feeds.items() if name not in required}

    def runnable(self, runtime: Runtime) -> list[ir.Model]:
        """Return flattened copies of both models, with only the outputs that are compared."""
        models = [subject.runnable(runtime) for subject in (self.first, self.second)]
        for model, interface in zip(models, (self.old, self.new), strict=True):
            by_name = {value.name: value for value in model.graph.outputs}
            model.graph.outputs.clear()
            model.graph.outputs.extend(by_name[port.name] for port in interface.outputs)
        return models
