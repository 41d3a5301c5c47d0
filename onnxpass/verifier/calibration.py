"""Measuring which modules overflow float16, as entries for the option `keep`.

A copy is converted and run without narrowing anything, so one run finds every value that is too large. The
op that makes such a value, and those that read it, must stay in float32.
"""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxpass.analysis.ops import MOVES, is_heavy
from onnxpass.analysis.scopes import scope_of, without_indices
from onnxpass.framework.base import Pass
from onnxpass.passes.convert_precision.keeping import Entries
from onnxpass.verifier.baseline import Baseline
from onnxpass.verifier.inputs import read_npz
from onnxpass.verifier.interface import Interface
from onnxpass.verifier.overflow import FLOAT16_MAX, peaks
from onnxpass.verifier.pairing import Pairing
from onnxpass.verifier.rounding import is_rounded
from onnxpass.verifier.runtime import Runtime
from onnxpass.verifier.settings import Settings
from onnxpass.verifier.subject import NAME_IN_FUNCTION, Subject

# Other inputs give other peaks, so a value may reach only this share of the range.
_HEADROOM = 2 / 3


def overflowing(step: Pass, model: ir.Model, settings: Settings) -> list[str]:
    """What the pass has to keep besides, on the settings' inputs. The model is not changed.

    Raises:
        InputError: The model does not run on those inputs.
    """
    # Only the CPU provider is made to round.
    given = Settings(
        inputs=settings.inputs, dims=settings.dims, seed=settings.seed, custom_ops=settings.custom_ops
    )
    given = given.allowing(*step.declared_goal().loss)
    feeds, runtime = Baseline(model, given).feeds(), Runtime(custom_ops=settings.custom_ops)
    step(converted := model.clone())
    subject = Subject(converted, settings.seed)
    pairing = Pairing(Subject(model, settings.seed), subject, None, None)
    found = peaks(runtime, subject, list(map(pairing.feeds, feeds)), rounds=False)
    large = [peak.node for peak in found if peak.magnitude > _HEADROOM * FLOAT16_MAX]
    entries = Entries(model)
    nodes = {
        entries.naming(
            scope_of(node), node.op_type, node.metadata_props.get(NAME_IN_FUNCTION, node.name)
        ): node
        for node in _with_readers(large)
        if is_rounded(node)
    }
    # A light op that overflows in several layers, as a residual sum does, is kept in all, which stay alike.
    patterns = {
        entry: f"{without_indices(scope_of(node)[-1].path)}:{node.op_type}"
        for entry, node in nodes.items()
        if entry.endswith(f":{node.op_type}")
        and len(scope_of(node)) > 1
        and not (is_heavy(node) or node.domain)
    }
    counts = Counter(patterns.values())
    return list(dict.fromkeys(patterns[e] if counts[patterns.get(e, "")] > 1 else e for e in nodes))


def for_part(settings: Settings, model: ir.Model) -> Settings:
    """With the arrays that the model takes, if they are all there, and the sizes of its own axes."""
    interface, inputs = Interface.of(model), settings.inputs
    arrays = read_npz(inputs) if isinstance(inputs, str | os.PathLike) else {}
    own = {port.name: arrays[port.name] for port in interface.inputs if port.name in arrays}
    dims = {name: size for name, size in (settings.dims or {}).items() if name in interface.axis_labels()}
    return dataclasses.replace(settings, inputs=own if len(own) == len(interface.inputs) else None, dims=dims)


def _with_readers(nodes: Sequence[ir.Node]) -> Iterator[ir.Node]:
    """Those of the nodes that compute, and the next that compute with their results."""
    pending, seen, large = list(nodes), set(nodes), set(nodes)
    for node in pending:
        if node.op_type not in MOVES:
            yield node
        if node.op_type in MOVES or node in large:
            readers = [reader for value in node.outputs for reader in value.consumers() if reader not in seen]
            pending += readers
            seen.update(readers)
