"""What a verification found. The fields are the keys of its JSON."""

import dataclasses
from collections.abc import Mapping
from typing import Literal

Verdict = Literal["equal", "different", "could not verify"]

_EXIT_STATUS = {"equal": 0, "different": 1, "could not verify": 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Comparison:
    """How a result differs from its reference.

    Attributes:
        close: Whether every element is within `atol + rtol * abs(reference)`, with NaN in the same places.
        identical: Whether they agree bit for bit.
        max_abs_error: This and the next two cover the elements that are finite in both. They are None
            if the shapes differ, or the elements are not numbers.
        max_rel_error: Over the elements whose reference is not zero.
        nan_mismatches: How many elements are NaN or infinite on one side, and not the same on the other.
        mismatch: In words, how the shapes, the types or the texts differ.
    """

    close: bool
    identical: bool = False
    max_abs_error: float | None = None
    max_rel_error: float | None = None
    cosine_similarity: float | None = None
    nan_mismatches: int = 0
    mismatch: str | None = None
    atol: float = 0.0
    rtol: float = 0.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class OutputComparison(Comparison):
    """One output's worst comparison, which is that on the inputs `samples[sample]`.

    The error, the agreement and the divergence are set if a lossy model was judged, and decide `close`.

    Attributes:
        relative_error: The norm of the difference over the reference's, on the worst sample.
        top1_agreement: For logits, the share of rows whose largest element is the same.
        kl_divergence: For logits, the mean over all rows, in nats.
        perplexities: For a causal language model on given text, that of the first model and of the second.
    """

    name: str
    sample: int
    relative_error: float | None = None
    top1_agreement: float | None = None
    kl_divergence: float | None = None
    perplexities: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModuleError:
    """The relative error that a module adds to exact inputs.

    Attributes:
        module: Its path, with `*` for the indices of `count` modules that repeat.
        error: That of the worst of them, whose path is `worst`.
    """

    module: str
    module_class: str | None
    count: int
    error: float
    mean_error: float
    worst: str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Difference:
    """The first node at which two models differ.

    Attributes:
        model: Which model holds the node. It is the first only if the second lacks that step.
        module: The path of the innermost module; "" for the root, and None if the models record none.
        function: The function whose body holds the node.
        source: `file:line` of the Python code that made the node.
        cause: In words, what differs there.
    """

    model: Literal["first", "second"]
    node: str
    op_type: str
    module: str | None
    module_class: str | None
    function: str | None
    source: str | None
    cause: str
    max_abs_error: float | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verification:
    """Whether two models agree. It is true only if they do.

    Attributes:
        reason: One line that says why, unless the verdict is "equal".
        identical: Whether all outputs agree bit for bit on all samples.
        samples: For each set of inputs that was tried, the shape of each input.
        random_ops: The kinds of random op in either model.
        unsupported_ops: The kinds of op that onnxruntime could not run.
        max_error, max_kl: The limits by which a lossy model was judged.
        modules: The error that each module adds, worst first, if that was asked for.
    """

    verdict: Verdict
    reason: str | None = None
    identical: bool = False
    outputs: tuple[OutputComparison, ...] = ()
    first_difference: Difference | None = None
    samples: tuple[Mapping[str, tuple[int, ...]], ...] = ()
    random_ops: tuple[str, ...] = ()
    unsupported_ops: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    max_error: float | None = None
    max_kl: float | None = None
    modules: tuple[ModuleError, ...] = ()

    def __bool__(self) -> bool:
        return self.verdict == "equal"

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUS[self.verdict]
