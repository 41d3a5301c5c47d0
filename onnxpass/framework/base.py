"""The base classes of passes, and of their reports and results."""

import dataclasses
from typing import Any, ClassVar, Generic, TypeVar, dataclass_transform

import onnx_ir as ir

from onnxpass.framework.options import options_of, read_option, read_selectors
from onnxpass.framework.rollback import restored_on_error
from onnxpass.framework.traits import Goal, Traits, canonical
from onnxpass.gc_pause import collection_paused
from onnxpass.graph.rolled import rolled_loops
from onnxpass.graph.state import following_state
from onnxpass.graph.unrolling import unroll
from onnxpass.modules.selectors import glob_warnings

_UNROLLED = "the loops were unrolled for this pass; add --roll to roll them again"
_SHOWN_APART = ("notes", "warnings", "proof", "nodes_before", "nodes_after")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    """What a pass did, as data. A subclass's fields are printed, and are the keys of its JSON."""

    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()

    def summary(self) -> dict[str, object]:
        """Return the fields that are printed, apart from the notes and the warnings."""
        names = (field.name for field in dataclasses.fields(self))
        return {name: getattr(self, name) for name in names if name not in _SHOWN_APART}

    def printed_notes(self) -> list[str]:
        """Return the notes, after any fields that read better as sentences than in the summary."""
        return list(self.notes)


R = TypeVar("R", bound=Report, covariant=True)


@dataclasses.dataclass
class Result(ir.passes.PassResult, Generic[R]):
    """An onnx-ir `PassResult` with a report.

    Attributes:
        replay: If the pass has measured the model, a pass that gives the same result without a runtime.
    """

    report: R
    replay: "Pass | None" = None


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Pass(ir.passes.InPlacePass):
    """A pass that changes the model in place.

    Each subclass is a frozen dataclass whose fields are its options, and implements `call(model)`. If that
    raises, the model is put back as it was.

    Example:
        class Sign(Pass):
            author: str = "me"

            def call(self, model):
                model.metadata_props["author"] = self.author
                return ir.passes.PassResult(model, True)
    """

    __traits__: ClassVar[Traits]

    def __init_subclass__(cls, **traits: bool) -> None:
        super().__init_subclass__()
        cls.__traits__ = Traits(canonical(cls.__name__), **traits)
        dataclasses.dataclass(frozen=True)(cls)

    def __post_init__(self) -> None:
        for name, option in options_of(type(self)).items():
            object.__setattr__(self, name, read_option(option, getattr(self, name)))

    def __call__(self, model_or_result: ir.Model | ir.passes.PassResult, /) -> Any:
        model = model_or_result if isinstance(model_or_result, ir.Model) else model_or_result.model
        with collection_paused(), restored_on_error(model), following_state(model):
            unrolled = unroll(model) if self._needs_layers() else 0
            result = super().__call__(model)
        result.modified = result.modified or bool(unrolled)
        if isinstance(result, Result):
            if unrolled and not rolled_loops(model):
                result.report = dataclasses.replace(result.report, notes=(_UNROLLED, *result.report.notes))
            options = options_of(type(self)).values()
            selectors = (getattr(self, option.name) for option in options if option.reader.names_parts)
            if more := [line for texts in selectors for line in glob_warnings(texts)]:
                result.report = dataclasses.replace(result.report, warnings=(*result.report.warnings, *more))
        return result

    def _needs_layers(self) -> bool:
        options = options_of(type(self)).items()
        has_selectors = any(
            option.reader.read is read_selectors and getattr(self, name) for name, option in options
        )
        goal = self.declared_goal()
        is_users = not self.__traits__.built_in or (goal.runs_users_code and not self.__traits__.runs_last)
        return has_selectors or is_users or self.__traits__.needs_layers

    def declared_goal(self) -> Goal:
        """Return what the pass does with these options. A lossy pass overrides this."""
        return Goal()


def traits_of(step: object) -> Traits:
    """Return the traits of a pass or of its class. Another library's pass gets the defaults."""
    name = getattr(step, "__name__", type(step).__name__)
    return getattr(step, "__traits__", None) or Traits(canonical(name))


def declared_goal(step: object) -> Goal:
    """Return the goal of any pass. Another library's pass counts as exact."""
    goal: Goal = getattr(step, "declared_goal", Goal)()
    return goal
