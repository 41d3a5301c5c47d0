"""The wording of verdicts and notes. Each is one line that says what to do about it."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from onnxpass.graph.walking import all_nodes
from onnxpass.measure.compare import arrays_in, is_float, severity, widened
from onnxpass.measure.inputs.samples import Sample
from onnxpass.measure.interface import Interface, Port
from onnxpass.measure.report import OutputComparison, Verification
from onnxpass.measure.run.runtime import RuntimeFailure, known_ops
from onnxpass.measure.run.subject import Subject
from onnxpass.measure.settings import Settings
from onnxpass.ops.faulty_kernels import FaultyKernel

_LACKS_OP = re.compile(
    r"implementation for (\w+)\(|(\w+)\(-?\d+\) is not a registered|No Op registered for (\w+)"
)
_LACKS_VERSION = re.compile(r"Unsupported model IR version|only \*guarantees\* support")

SNAPPED = (
    "quantizers or saturated activations amplify the last bits of their operands; where those agreed, the "
    "second model was given the first one's"
)
FLIPPED = (
    "rounding changed {flips:,} choices of a TopK between all but equal scores, such as a router's; the "
    "figures are for equal choices, and with the changed ones the error is {error:.2g}"
)
LOOKS_LOSSY = "the second model is quantized or in half precision; to allow for that, give --max-error"
FOR_LENGTHS = "for GroupQueryAttention, made inputs have no padding, and either one row or one new token"


def unverified(reason: str) -> Verification:
    return Verification(verdict="could not verify", reason=reason)


def runtime_gap(subject: Subject, which: str, failure: RuntimeFailure) -> Verification | None:
    """Return the verdict if onnxruntime failed because it lacks an op or a version, else None."""
    if _LACKS_VERSION.search(str(failure)):
        return unverified(f"this onnxruntime is too old for the {which} model; upgrade it ({failure})")
    if not (match := _LACKS_OP.search(str(failure))):
        return None
    # The runtime stops at the first op that it lacks, so look for the others that it has never heard of.
    first = next(filter(None, match.groups()))
    known = known_ops()
    used = {(node.domain, node.op_type) for node in all_nodes(subject.flattened())}
    ops = sorted(".".join(filter(None, op)) for op in used if op[1] == first or op not in known) or [first]
    reason = (
        f"onnxruntime cannot run the {which} model's {', '.join(ops)}; "
        f"pass --custom-ops LIB or another --provider ({failure})"
    )
    return Verification(verdict="could not verify", reason=reason, unsupported_ops=tuple(ops))


def runtime_too_old(kernel: FaultyKernel) -> str:
    """Return the reason for not verifying a model with an op that the installed onnxruntime gets wrong."""
    return (
        f"the installed onnxruntime gets {kernel.label} wrong; upgrade it to {kernel.release}, "
        "or write the model for it with -p 'target{onnxruntime,version=...}'"
    )


def bad_inputs(interface: Interface, what_happens: str, *, were_given: bool) -> Verification:
    """Return the verdict on inputs for which the first model fails or gives nothing to compare."""
    inputs = "the inputs given" if were_given else "made inputs"
    arrays = [f"{port.name} {port.type_text}{port.shape_text}" for port in interface.inputs]
    advice = f"pass real inputs with --inputs FILE.npz ({_some(arrays, 4)})"
    if labels := interface.axis_labels():
        advice += f", or sizes with --dim NAME=N for {_some(labels, 8)}"
    return unverified(f"on {inputs} the first model {what_happens}; {advice}")


def blank_results(samples: Sequence[Sample]) -> str | None:
    """Return what makes these results no evidence, if an output is never finite or all are empty."""
    is_filled = False
    for name in samples[0].outputs:
        arrays = (array for sample in samples for array in arrays_in(sample.outputs[name]) if array.size)
        are_blank = [is_float(array) and not np.isfinite(widened(array)).any() for array in arrays]
        is_filled = is_filled or bool(are_blank)
        if are_blank and all(are_blank):
            return f"only NaN or infinity for {name!r}"
    return None if is_filled else "only empty outputs"


def false_shape(old: Port, new: Port, results: Iterable[object]) -> str | None:
    """Return the reason if only the second model declares a wrong output shape, which compilers rely on."""
    for result in results:
        if isinstance(result, np.ndarray) and old.accepts(result.shape) and not new.accepts(result.shape):
            actual = list(result.shape)
            return f"the second model declares output {new.name!r} as {new.shape_text}, but gives {actual}"
    return None


def difference(outputs: Sequence[OutputComparison], settings: Settings) -> str:
    """Return the reason for outputs that differ, which describes the worst."""
    worst = max(outputs, key=severity)
    wrong = sum(not output.close for output in outputs)
    if worst.mismatch:
        how = f"differs: {worst.mismatch}"
    elif worst.nan_mismatches:
        how = f"has NaN or infinity in other places ({worst.nan_mismatches:,} elements)"
    elif settings.max_error is not None and (worst.relative_error or 0) > settings.max_error:
        how = f"has a relative error of {worst.relative_error:.3g}, over --max-error {settings.max_error:g}"
    elif worst.kl_divergence is not None:
        how = f"has a KL divergence of {worst.kl_divergence:.3g}, over --max-kl {settings.max_kl:g}"
    else:
        how = f"differs by up to {worst.max_abs_error:.3g}"
    others = f"; {wrong} of {len(outputs)} outputs differ" if wrong > 1 else ""
    return f"output {worst.name!r} {how}{others}"


def within_limits(outputs: Sequence[OutputComparison], settings: Settings) -> Verification:
    """Return the verdict on outputs that broke no limit. `max_kl` alone sets a limit only for logits."""
    free = [repr(o.name) for o in outputs if not o.identical and o.kl_divergence is None]
    if not free or settings.max_kl is None or settings.max_error is not None:
        return Verification(verdict="equal")
    reason = f"--max-kl judges only logits; give --max-error for {_some(free, 3)}"
    if all(output.kl_divergence is None for output in outputs):
        return unverified(reason)
    return Verification(verdict="equal", notes=(reason,))


def untried_sizes(interface: Interface, shapes: Sequence[Mapping[str, tuple[int, ...]]]) -> tuple[str, ...]:
    """Return a note on the dynamic axes that had one size in all samples, if there are any."""
    stuck = {
        f"{name or axis} ({shapes[0][axis.input][axis.position]})": None
        for axis, name in interface.dynamic_axes().items()
        if len({shape[axis.input][axis.position : axis.position + 1] for shape in shapes}) == 1
    }
    return (f"the first model ran at one size only of {_some(list(stuck), 8)}",) if stuck else ()


def idle_outputs(samples: Sequence[Sample]) -> tuple[str, ...]:
    """Return a note on the outputs that were always empty or zero, as a detector's are on noise."""
    idle = [
        repr(name)
        for name in samples[0].outputs
        if not any(np.count_nonzero(a) for sample in samples for a in arrays_in(sample.outputs[name]))
    ]
    note = f"{_some(idle, 4)} stayed empty or zero, which shows little; pass real inputs with --inputs"
    return (note,) if idle else ()


def scaled_inputs(scale: float) -> tuple[str, ...]:
    """Return a note if the generated floats were shrunk."""
    note = f"made floats were scaled by {scale:g}, since on larger ones the first model amplifies rounding"
    return (note,) if scale != 1 else ()


def _some(words: Sequence[str], most: int) -> str:
    return ", ".join(words[:most]) + (", ..." if len(words) > most else "")
