"""What every pass is made of."""

import dataclasses
from typing import Generic, TypeVar, dataclass_transform

import onnx_ir as ir

from onnxpass.framework.options import options_of, read_option


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What a pass did, as data. A subclass's fields are printed, and are the keys of its JSON."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


R = TypeVar("R", bound=Report, covariant=True)


@dataclasses.dataclass
class Result(ir.passes.PassResult, Generic[R]):
    """An onnx-ir `PassResult` with a report."""

    report: R


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Pass(ir.passes.InPlacePass):
    """A pass that changes the model in place.

    Each subclass is a frozen dataclass whose fields are its options, and implements `call(model)`.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for name, option in options_of(type(self)).items():
            object.__setattr__(self, name, read_option(option, getattr(self, name)))
