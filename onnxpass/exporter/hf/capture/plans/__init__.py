"""One plan for each kind of model."""

from onnxpass.exporter.hf.capture.inputs import parameters
from onnxpass.exporter.hf.capture.parts import Plan
from onnxpass.exporter.hf.capture.plans.causal import Causal
from onnxpass.exporter.hf.capture.plans.encoder import Encoder
from onnxpass.exporter.hf.capture.plans.encoder_decoder import EncoderDecoder
from onnxpass.exporter.hf.capture.plans.vision_language import VisionLanguage
from onnxpass.exporter.hf.loading.source import Source


def plan_for(source: Source, *, uniform_cache: bool = False) -> Plan:
    model = source.model
    if not (source.task.generates and model.can_generate()):
        return Encoder(source)
    if model.config.is_encoder_decoder:
        return EncoderDecoder(source)
    if source.task.name == "image-text-to-text" and "pixel_values" in parameters(model):
        return VisionLanguage(source)
    return Causal(source, uniform_cache=uniform_cache)
