"""The model that `--verify` compares with, if loading has merged or decoded the weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


class Reference(NamedTuple):
    """A second way to run a checkpoint, which does not share the mistakes of the first.

    Attributes:
        load: Returns a model with the same modules, which runs that way.
        note: Tells the user what it is.
    """

    load: Callable[[], Any]
    note: str

    @contextlib.contextmanager
    def standing_in(self, model: Any) -> Iterator[None]:
        """Inside the block, the model's layers are the reference's.

        The model stays the same object, since a plan holds it and its larger modules.
        """
        places = list(_layers(model, self.load().eval()))
        try:
            for parent, name, _, twin in places:
                setattr(parent, name, twin)
            yield
        finally:
            for parent, name, own, _ in places:
                setattr(parent, name, own)


def _layers(parent: Any, other: Any) -> Iterator[tuple[Any, str, Any, Any]]:
    """Yield the outermost modules that have weights or are wrapped: the parent, the name, and both forms."""
    for name, own in parent.named_children():
        twin = getattr(other, name)
        if type(twin) is not type(own) or next(own.parameters(recurse=False), None) is not None:
            yield parent, name, own, twin
        else:
            yield from _layers(own, twin)
