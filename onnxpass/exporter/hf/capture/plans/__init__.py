"""One plan for each kind of model."""

from collections.abc import Collection

from onnxpass.exporter.hf.capture.input_specs import parameters
from onnxpass.exporter.hf.capture.parts import ExportPlan
from onnxpass.exporter.hf.capture.plans.causal import CausalPlan
from onnxpass.exporter.hf.capture.plans.encoder import EncoderPlan
from onnxpass.exporter.hf.capture.plans.encoder_decoder import EncoderDecoderPlan
from onnxpass.exporter.hf.capture.plans.vision_language import VisionLanguagePlan
from onnxpass.exporter.hf.loading.source import ModelSource


def plan_for(
    source: ModelSource,
    *,
    uniform_cache: bool = False,
    window_cache: bool = False,
    left_out: Collection[str] = (),
) -> ExportPlan:
    """Return the plan for this kind of model. `ExportFolder` and `Decoder` explain the options."""
    model = source.model
    if not (source.task.generates and model.can_generate()):
        return EncoderPlan(source, left_out=left_out)
    if model.config.is_encoder_decoder:
        return EncoderDecoderPlan(source)
    if source.task.name == "image-text-to-text" and "pixel_values" in parameters(model):
        return VisionLanguagePlan(source, window_cache=window_cache)
    return CausalPlan(source, uniform_cache=uniform_cache, window_cache=window_cache, left_out=left_out)
