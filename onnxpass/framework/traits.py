"""What a pass declares about itself, so that nothing has to tell passes apart by name or class."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxpass.framework.consumer import Consumer

_GOAL = "onnxpass.goal"


def canonical(name: str) -> str:
    """Return a pass's name as pipeline text spells it: `fold-constants` for `FoldConstants`."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "-", name)
    return re.sub(r"[\W_]+", "-", words).strip("-").lower()


@dataclasses.dataclass(frozen=True)
class Traits:
    """What holds of a pass whatever its options. Keywords of its class set them: `runs_last=True`.

    Attributes:
        built_in: Its tests show that it leaves a valid model, so the runner need not check that.
        runs_last: As a flag, it runs after the others wherever it stands.
        runs_late: As a flag, it runs after all but those.
        needs_layers: It treats layers one by one, so a rolled model is unrolled first. So it is for any pass
            that is given a selector, or runs a user's code.
        before_optimizer: An export runs it before the optimizer, which then works on one body.
        is_optimizer: An export need not add the optimizer before it.
        is_repacker: The export of a quantized checkpoint need not add `repack`.
    """

    name: str
    built_in: bool = False
    runs_last: bool = False
    runs_late: bool = False
    needs_layers: bool = False
    before_optimizer: bool = False
    is_optimizer: bool = False
    is_repacker: bool = False


class Loss(NamedTuple):
    """How much a lossy pass may change the results. The losses of a pipeline's passes add up.

    Attributes:
        error: The relative error of each output, as for `--max-error`. Zero means that the pass is exact.
        kl: The KL divergence of logits, as for `--max-kl`.
    """

    error: float = 0.0
    kl: float = 0.0


@dataclasses.dataclass(frozen=True)
class Goal:
    """What a pass does to a model, as its `declared_goal` tells the pipeline before anything runs.

    A user's pass sets only `loss` and `changes_interface`. The other fields serve the built-in passes.

    Attributes:
        loss: How much the results may change, which verification then allows.
        changes_interface: The pass renames, adds or drops inputs or outputs.
        target: The consumer that the user has named.
        opset: The opset that the user has named, which no pass may exceed.
        precision: The dtype of the arithmetic.
        plugins: The selectors of the modules that become plugins, each with whether it keeps its body.
        runs_users_code: The runner checks the result, although the pass is built in.
        sizes: The dynamic axes that get a fixed size.
        rolls: The layers end up in a loop.
        calibrates: The pass can use calibration data.
        data: The samples that it was given itself, or their path.
        may_use_integers: The layers' products may end up on integer kernels.

    Example:
        def declared_goal(self):
            return Goal(loss=Loss(error=0.02, kl=0.005))
    """

    target: Consumer | None = None
    opset: int | None = None
    precision: ir.DataType | None = None
    loss: Loss = dataclasses.field(default_factory=Loss)
    changes_interface: bool = False
    plugins: tuple[tuple[str, bool], ...] = ()
    runs_users_code: bool = False
    sizes: tuple[tuple[str, int], ...] = ()
    rolls: bool = False
    calibrates: bool = False
    data: Any = None
    may_use_integers: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether the model keeps its numbers and its interface."""
        return not (self.loss.error or self.changes_interface)

    @classmethod
    def of_all(cls, goals: Iterable["Goal"]) -> "Goal":
        """Join the goals of passes that run in this order: the last choice wins, and losses add up."""
        total = cls()
        for goal in goals:
            total = cls(
                goal.target or total.target,
                goal.opset or total.opset,
                goal.precision or total.precision,
                Loss(round(total.loss.error + goal.loss.error, 6), round(total.loss.kl + goal.loss.kl, 6)),
                total.changes_interface or goal.changes_interface,
                total.plugins + goal.plugins,
                total.runs_users_code or goal.runs_users_code,
                total.sizes + goal.sizes,
                total.rolls or goal.rolls,
                total.calibrates or goal.calibrates,
                goal.data or total.data,
                total.may_use_integers or goal.may_use_integers,
            )
        return total


def goal_of(model: ir.Model) -> Goal:
    """Return the goal of the pipeline that is running on the model, or an empty one."""
    goal: Goal = model.meta.get(_GOAL) or Goal()
    return goal


@contextlib.contextmanager
def aiming(model: ir.Model, goal: Goal) -> Iterator[None]:
    """Make the goal known to the passes in the block. Where an enclosing pipeline's differs, that wins."""
    outer = model.meta.get(_GOAL)
    model.meta[_GOAL] = goal if outer is None else Goal.of_all([goal, outer])
    try:
        yield
    finally:
        model.meta[_GOAL] = outer
