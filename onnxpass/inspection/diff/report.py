"""What a diff found. The fields are the keys of its JSON."""

import dataclasses
from typing import Literal

ChangeKind = Literal["input", "output", "opset", "ops", "attribute", "wiring", "constant", "weight"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Change:
    """One difference between two models.

    Attributes:
        module: The path of the innermost module. It is "" for the root, the inputs, outputs and opsets.
        subject: What changed, such as an input's name or `Softmax.axis`.
        first, second: What each model has there, or None if it has nothing.
        name: The name of the node or weight, for finding it in a viewer.
        distance: For weights of one shape, the norm of their difference over the norm of the first.
        max_abs_difference: For those, the largest difference of two elements.
    """

    module: str = ""
    module_class: str | None = None
    kind: ChangeKind
    subject: str
    first: str | None
    second: str | None
    name: str | None = None
    distance: float | None = None
    max_abs_difference: float | None = None


@dataclasses.dataclass(frozen=True)
class Diff:
    """The changes from one model to another, in the order of the computation. It is true if there are any."""

    changes: tuple[Change, ...]

    def __bool__(self) -> bool:
        return bool(self.changes)
