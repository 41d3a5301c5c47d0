"""The options of a verification, for `verify`, `--verify` and exports alike. Nothing here imports numpy."""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnxpass.errors import InputError

FilePath = str | os.PathLike[str]
Feeds = Mapping[str, Any]
Inputs = FilePath | Feeds | Sequence[Feeds]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The fields are the arguments of `onnxpass.verify`, which describes them."""

    inputs: Inputs | None = None
    dims: Mapping[str, int] | None = None
    seed: int = 0
    atol: float | None = None
    rtol: float | None = None
    provider: str | None = None
    custom_ops: Iterable[FilePath] = ()
    outputs: Sequence[str] | None = None
    max_error: float | None = None
    max_kl: float | None = None
    by_module: bool = False

    def __post_init__(self) -> None:
        for name in ("atol", "rtol", "seed", "max_error", "max_kl"):
            number = getattr(self, name)
            if number is not None and not 0 <= number < math.inf:
                raise InputError(
                    f"--{name.replace('_', '-')} must be a finite number, zero or more, not {number}"
                )
        if self.is_lossy and self.is_elementwise:
            raise InputError(
                "--max-error and --max-kl judge whole outputs, and --rtol and --atol elements; give one kind"
            )

    @property
    def is_lossy(self) -> bool:
        """Whether outputs are judged as a whole, by `max_error` or `max_kl`."""
        return self.max_error is not None or self.max_kl is not None

    @property
    def is_elementwise(self) -> bool:
        """Whether the user gave a tolerance for single elements."""
        return self.atol is not None or self.rtol is not None

    def allowing(self, max_error: float, max_kl: float) -> "Settings":
        """Return the settings with these limits for a lossy model, where the user has set none."""
        if self.is_elementwise or not max_error:
            return self
        return dataclasses.replace(
            self,
            max_error=max_error if self.max_error is None else self.max_error,
            max_kl=max_kl if self.max_kl is None else self.max_kl,
        )
