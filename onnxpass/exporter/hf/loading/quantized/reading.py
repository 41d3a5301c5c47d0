"""A quantized checkpoint's tensors, with each quantized weight as floats that are computed when read."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.exporter.hf import transformers_private
from onnxpass.exporter.hf.loading.quantized.formats import Malformed, Parts, Weight, format_of
from onnxpass.exporter.hf.loading.quantized.settings import AWQ, GPTQ, Quantization
from onnxpass.exporter.weights.stored import Stored
from onnxpass.tensors import layouts, recipes
from onnxpass.tensors.dequantizing import Dequantized
from onnxpass.tensors.recipes import Tensor

_OF_ACTIVATIONS = re.compile(r"[._](input|output|activation|[qkv])_(global_)?(scale|zero_point)(_ub)?$")
_CODE_DTYPES = (ir.DataType.FLOAT8E4M3FN, ir.DataType.FLOAT8E5M2, ir.DataType.INT8, ir.DataType.UINT8)


class QuantizedReader:
    """Reads one quantized checkpoint.

    Args:
        name: The checkpoint's, for errors.
        is_plain: Decode with `plain_decoding`, for a model to verify against.

    Attributes:
        count: How many quantized weights `dequantized` has found.
    """

    def __init__(self, quantization: Quantization, name: str, *, is_plain: bool = False) -> None:
        self.quantization = quantization
        self.count = 0
        self._name = name
        self._is_plain = is_plain
        self._format = format_of(quantization)
        self._biases: dict[str, Tensor] = {}

    @property
    def file_name(self) -> str:
        """What AutoGPTQ calls the file of the weights."""
        settings = self.quantization.settings
        usual = f"gptq_model-{settings.get('bits')}bit-{settings.get('group_size')}g"
        return f"{str(settings.get('model_file_base_name') or usual).rpartition('/')[2]}.safetensors"

    def dequantized(self, tensors: Mapping[str, Tensor], by_inputs: Collection[str]) -> dict[str, Tensor]:
        """Return the tensors with each quantized weight's replaced by the float weight.

        Args:
            by_inputs: The paths of the modules whose weight is [K, N], from the base model on.

        Raises:
            InputError: A weight's tensors do not fit each other or the settings.
        """
        result = dict(tensors)
        endings = self._format.endings
        for stem in self._stems(tensors):
            parts = {part: result.pop(stem + end) for part, end in endings.items() if stem + end in result}
            name = stem + self._format.ending
            floats = self._floats(name, parts)
            # These two formats store every layer as a Linear.
            if self.quantization.method in (GPTQ, AWQ) and _is_among(stem, by_inputs):
                floats = layouts.transposed(floats, (1, 0))
            result[name] = floats
            if (bias := tensors.get(f"{stem}.bias")) is not None:
                self._biases[f"{stem}.bias"] = bias
            self.count += 1
        for name, tensor in result.items():
            if name.endswith(("weight", "_proj")) and tensor.dtype in _CODE_DTYPES:
                raise self._malformed(name, "it has no scales")
        return result

    def _stems(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """Return what the names of each quantized weight's tensors start with."""
        marks = [self._format.endings[mark] for mark in self._format.marks]
        stems = dict.fromkeys(n.removesuffix(mark) for n in tensors for mark in marks if n.endswith(mark))
        # A model's own weight may be called `layer_scale`.
        others = set(self._format.endings.values()).difference(marks)
        return [stem for stem in stems if self._format.ending or any(stem + end in tensors for end in others)]

    def _floats(self, name: str, parts: Parts) -> Tensor:
        try:
            weight = self._format.read(parts, self.quantization)
        except Malformed as error:
            raise self._malformed(name, str(error)) from None
        floats = _plainly_decoded(weight, parts) if self._is_plain else Dequantized(weight.quantized)
        floats.name = name
        return floats

    def _malformed(self, name: str, problem: str) -> InputError:
        return InputError(
            f"cannot read {name} of {self._name} as {self.quantization.method}, since {problem}; use the "
            "config that it was saved with, or export the checkpoint that it was made from"
        )

    def without_spares(self, model: Any, unused: Iterable[str]) -> list[str]:
        """Return the unused tensors but for activations' scales, and the zero biases that AutoGPTQ adds."""
        rename = transformers_private.weight_renamer(model)
        biases = {rename(name): bias for name, bias in self._biases.items()}
        if not self.quantization.is_for_weights_only:
            unused = [name for name in unused if not _OF_ACTIVATIONS.search(name)]
        return [name for name in unused if name not in biases or biases[name].numpy().any()]


def _is_among(path: str, paths: Collection[str]) -> bool:
    """Whether the path is one of these, with or without the prefix of the base model."""
    return path in paths or path.partition(".")[2] in paths


def _plainly_decoded(weight: Weight, parts: Parts) -> Tensor:
    def decode() -> list[Any]:
        return [weight.decode({name: Stored(part).read() for name, part in parts.items()}).numpy()]

    like = ir.DataType.FLOAT, tuple(weight.quantized.codes.shape.numpy())
    return recipes.computed(decode, [like], list(parts.values()))[0]
