"""What transformers.js gives a part and looks for in it, and what it gives wrongly."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.assertions import assert_before, intercept, size_of
from onnxpass.graph.builder import Builder
from onnxpass.graph.state import recorded_state

# The inputs that it gives, besides a decoder's state.
_WITH_STATE = """attention_mask encoder_attention_mask encoder_hidden_states input_ids inputs_embeds
    num_logits_to_keep position_ids""".split()
_WITHOUT_STATE = """attention_mask grid_thw image_grid_thw input_features input_ids input_values
    pixel_attention_mask pixel_values token_type_ids""".split()
_END = 2**63 - 1


def data_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the inputs that are no state."""
    state = {piece.input for piece in recorded_state(model) or ()}
    return [value for value in model.graph.inputs if value.name not in state]


def check_names(ports: Mapping[str, ir.Value], needed: Mapping[str, str]) -> None:
    """Require that each port in `needed` is still there, under the name that it maps to."""
    for first, wanted in needed.items():
        if first not in ports or ports[first].name != wanted:
            raise InputError(
                f"transformers.js looks for {wanted}, which a pass has renamed or removed; keep it"
            )


def check_inputs(name: str, model: ir.Model) -> None:
    """Require that transformers.js gives the part each of its inputs, and in its dtype."""
    given = _WITH_STATE if recorded_state(model) else _WITHOUT_STATE
    for value in data_inputs(model):
        if value.name not in given:
            raise InputError(
                f"transformers.js never gives {name}.onnx its {value.name}; use --target onnxruntime"
            )
        if value.dtype == ir.DataType.FLOAT16:
            raise InputError(f"transformers.js gives {value.name} in float32; leave it out of the option io")


def limit_positions(model: ir.Model) -> None:
    """If positions have an axis each for time, height and width, limit them to the number of earlier tokens.

    No true one is larger. But after a prompt without an image, transformers.js adds twice its length.
    """
    inputs = {value.name: value for value in model.graph.inputs}
    positions = inputs.get("position_ids")
    if positions is None or len(positions.shape or ()) != 3:
        return

    def limited(build: Builder) -> ir.Value:
        earlier = build.op("CumSum", inputs["attention_mask"], build.constant(1), exclusive=1)
        start = build.op("Neg", size_of(build, positions, 2))
        of_new = build.op("Slice", earlier, start, build.constant([_END]), build.constant([1]))
        return build.op("Min", positions, of_new)

    intercept(model, positions, limited)


def reject_padding(model: ir.Model) -> None:
    """Make a vision-language decoder fail on padding, which transformers.js unmasks after the prompt."""
    mask = next(value for value in model.graph.inputs if value.name == "attention_mask")

    def is_padding(build: Builder) -> ir.Value:
        return build.op("Equal", mask, build.constant(0, mask.dtype))

    assert_before(model, mask, is_padding, "the prompts of a batch must be equally long")
