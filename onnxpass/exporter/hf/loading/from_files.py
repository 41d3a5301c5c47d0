"""Loading a checkpoint into its model, dequantized and with its adapter merged, and checking it."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers import utils

from onnxpass.errors import InputError
from onnxpass.exporter import torch_private
from onnxpass.exporter.hf.loading import checkpoint_checks, on_disk
from onnxpass.exporter.hf.loading.adapters.applying import Merged, attach_adapter, merge_adapter
from onnxpass.exporter.hf.loading.adapters.files import Adapter
from onnxpass.exporter.hf.loading.half_precision import check_no_overflow
from onnxpass.exporter.hf.loading.location import Location
from onnxpass.exporter.hf.loading.quantized.reading import QuantizedReader
from onnxpass.exporter.hf.loading.quantized.settings import Quantization, take_quantization
from onnxpass.exporter.hf.loading.reference import Reference
from onnxpass.exporter.ignored_names import Ignored
from onnxpass.exporter.weights.stored import Stored

_IN_MEMORY = "the weights were loaded into memory, since {}"
_COMPUTED = "{} weights are in memory, since loading computes them, such as {}"
# With peft installed, transformers would itself apply an adapter beside the weights. It looks here instead.
_WITHOUT_ADAPTER = {"subfolder": "no adapter"}


class Loaded(NamedTuple):
    """A model with its checkpoint's weights. The fields are those of `ModelSource`."""

    model: Any
    is_on_disk: bool
    notes: list[str]
    missing: frozenset[str]
    reference: Reference | None = None


@dataclasses.dataclass(frozen=True)
class CheckpointLoader:
    """Loads one checkpoint.

    Attributes:
        model_class: A model class or an Auto class.
        saved_config: The checkpoint's, which is left as it is.
        changes: The settings in which the model's config differs from that.
    """

    model_class: Any
    saved_config: Any
    changes: Mapping[str, Any]
    location: Location
    adapter: Adapter | None
    dtype: Any
    trust: bool
    ignored: Ignored

    def load(self) -> Loaded:
        """Build the model with its weights on disk, or else in memory. Refuse a checkpoint that misfits."""
        config = copy.deepcopy(self.saved_config)
        config.update(self.changes)
        quantization = take_quantization(config, self.location, self.ignored)
        reader = quantization and QuantizedReader(quantization, self.location.name)
        with torch_private.patching, torch.random.fork_rng([]):  # Loading sets the default type.
            loaded = self._checked(config, reader)
            merged = None
            if self.adapter is not None:
                merged = merge_adapter(loaded.model, self.adapter, self.ignored)
                loaded = self._with_adapter(loaded, self.adapter, merged)
        check_no_overflow(loaded.model, loaded.missing)
        if not (reader and reader.count):
            quantization = None
        if quantization and quantization.has_quantized_activations:
            loaded.notes.append("activations stay floats; the checkpoint was made to round those too")
        if quantization is None and merged is None:
            return loaded
        again = functools.partial(self._reference, config, quantization, merged)
        return loaded._replace(reference=Reference(again, _reference_note(quantization, merged)))

    def _checked(self, config: Any, reader: QuantizedReader | None) -> Loaded:
        name = self.location.name
        model, report, why_in_memory = self._build(config, reader)
        unused = report["unexpected_keys"]
        missing = checkpoint_checks.with_tied_names(model, report["missing_keys"])
        checkpoint_checks.check_any_loaded(model, name, missing, unused)
        surplus = reader.without_spares(model, unused) if reader else unused
        checkpoint_checks.check_surplus(model, self.saved_config, name, surplus, self.ignored)
        if why_in_memory:
            return Loaded(model, False, [_IN_MEMORY.format(why_in_memory)], missing)
        computed = [n for n, w in model.named_parameters() if not isinstance(w, Stored) and n not in missing]
        notes = [_COMPUTED.format(len(computed), computed[0])] if computed else []
        return Loaded(model, True, notes, missing)

    def _build(self, config: Any, reader: QuantizedReader | None) -> tuple[Any, dict[str, Any], str | None]:
        """Return the model, transformers' report, and why the weights are in memory, if they are."""
        location = self.location
        # The config's own attention may be a kernel, which is code from the hub.
        options = {"dtype": self.dtype, "trust_remote_code": self.trust, "attn_implementation": "eager"}
        options["output_loading_info"] = True
        config = copy.deepcopy(config)  # An adapter may change the model's.
        torch.manual_seed(0)  # For the weights that the files lack.
        try:
            return *on_disk.build(self.model_class, config, location, reader, **options), None
        except on_disk.NeedsLoading as error:
            reason = str(error)
        if reader is not None:
            raise InputError(
                f"cannot read {location.name} as {reader.quantization.method}, since {reason}; export the "
                "checkpoint that it was made from"
            )
        if location.find(utils.ADAPTER_CONFIG_NAME):
            options["adapter_kwargs"] = dict(_WITHOUT_ADAPTER)
        model, report = self.model_class.from_pretrained(
            location.name, config=config, **location.options, **options
        )
        return model, report, reason

    def _with_adapter(self, loaded: Loaded, adapter: Adapter, merged: Merged) -> Loaded:
        model = loaded.model
        model.config.architectures = [type(model).__name__]  # The base may have had another head.
        notes = list(loaded.notes)
        if merged.needed_peft:
            notes.append(_IN_MEMORY.format(f"the adapter {merged.needed_peft}, which peft merges"))
        notes.append(f"the adapter {adapter.location.name} was merged into {self.location.name}")
        is_on_disk = loaded.is_on_disk and not merged.needed_peft
        return Loaded(model, is_on_disk, notes, loaded.missing - merged.replaced)

    def _reference(self, config: Any, quantization: Quantization | None, merged: Merged | None) -> Any:
        """Load the checkpoint again, with the second decoder and with the adapter unmerged."""
        reader = quantization and QuantizedReader(quantization, self.location.name, is_plain=True)
        with torch_private.patching, torch.random.fork_rng([]):
            model, _, _ = self._build(config, reader)
            if self.adapter is not None and merged is not None:
                attach_adapter(model, self.adapter, merged, self.ignored)
        return model


def _reference_note(quantization: Quantization | None, merged: Merged | None) -> str:
    ways = []
    if quantization is not None:
        ways.append("its weights from a second decoder")
    if merged is not None:
        ways.append("the adapter unmerged" + (", in peft's layers" if merged.runs_in_peft else ""))
    return f"PyTorch ran the model with {' and '.join(ways)}"
