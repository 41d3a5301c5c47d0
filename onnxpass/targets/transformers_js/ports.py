"""Refusing a part whose inputs transformers.js would not give, or whose outputs it would not find."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.graph.state import recorded_state

# The inputs that it gives, besides a decoder's state.
_WITH_STATE = """attention_mask encoder_attention_mask encoder_hidden_states input_ids inputs_embeds
    num_logits_to_keep position_ids""".split()
_WITHOUT_STATE = """attention_mask grid_thw image_grid_thw input_features input_ids input_values
    pixel_attention_mask pixel_values token_type_ids""".split()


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


def check_inputs(name: str, model: ir.Model, way_out: str) -> None:
    """Require that transformers.js gives the part each of its inputs, and in its dtype."""
    given = _WITH_STATE if recorded_state(model) else _WITHOUT_STATE
    for value in data_inputs(model):
        if value.name not in given:
            raise InputError(f"transformers.js never gives {name}.onnx its {value.name}; {way_out}")
        if value.dtype == ir.DataType.FLOAT16:
            raise InputError(f"transformers.js gives {value.name} in float32; leave it out of the option io")
