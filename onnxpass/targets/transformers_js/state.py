"""The names under which transformers.js keeps a decoder's state from one step to the next.

It starts only the inputs that it expects of the model's type, with zeros of their declared shapes, and then
hands each output back by its name. It never looks inside, so any layout will do.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxpass.errors import InputError
from onnxpass.graph.state import CONV_STATE, KEYS_AND_VALUES, RECURRENT_STATE, StatePiece

_MAMBA_HYBRIDS = ("falcon_h1", "granitemoehybrid", "nemotron_h")
# It reads these types' numbers of layers where their first configs had them.
_LAYER_COUNTS = {"exaone": "num_layers", "qwen2_vl": "num_hidden_layers"}
# What follows `past` and `present` in the name of each further kind of state, by the model's type.
_ENDINGS: Mapping[str, Mapping[str, str]] = {
    **{name: {CONV_STATE: "_conv.{}"} for name in ("lfm2", "lfm2_moe", "lfm3")},
    **{name: {CONV_STATE: "_conv.{}", RECURRENT_STATE: "_ssm.{}"} for name in _MAMBA_HYBRIDS},
    **{
        name: {CONV_STATE: "_conv.{}", RECURRENT_STATE: "_recurrent.{}"}
        for name in ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_next")
    },
    "olmo_hybrid": {
        CONV_STATE: "_conv.{}.query",
        f"{CONV_STATE}_1": "_conv.{}.key",
        f"{CONV_STATE}_2": "_conv.{}.value",
        RECURRENT_STATE: "_recurrent.{}",
    },
    "deepseek_v4": {
        "compressor_groups": "_compressor.{}.kv",
        "compressor_tail": "_compressor.{}.gate",
        "indexer_groups": "_indexer.{}.kv",
        "indexer_tail": "_indexer.{}.gate",
    },
}


def state_names(model_type: str, state: Sequence[StatePiece]) -> dict[str, str]:
    """Map the names of a causal model's state to those that transformers.js uses, other than keys and values.

    Raises:
        InputError: It keeps no state of some kind for this type of model.
    """
    if not any(piece.kind in KEYS_AND_VALUES for piece in state):
        raise InputError(
            "transformers.js counts the past tokens by a layer that keeps all their keys, and this model has "
            "none; leave out --window-cache, or use --target onnxruntime"
        )
    names = {}
    for piece in state:
        if piece.kind in KEYS_AND_VALUES:
            continue
        if piece.kind not in _ENDINGS.get(model_type, {}):
            way_out = "leave out --window-cache" if "window" in piece.kind else "use --target onnxruntime"
            raise InputError(f"transformers.js keeps no {piece.kind} for a {model_type}; {way_out}")
        ending = _ENDINGS[model_type][piece.kind].format(piece.layer)
        names[str(piece.input)] = f"past{ending}"
        names[str(piece.output)] = f"present{ending}"
    return names


def state_settings(config: Mapping[str, Any], state: Sequence[StatePiece]) -> dict[str, Any]:
    """Return the entries that `config.json` must have for transformers.js to expect this state."""
    if config.get("multi_query"):  # It would expect keys and values in one tensor.
        return {"multi_query": False}
    layer_count = 1 + max(piece.layer for piece in state)
    if config["model_type"] in _LAYER_COUNTS:
        return {_LAYER_COUNTS[config["model_type"]]: layer_count}
    if config["model_type"] not in _MAMBA_HYBRIDS:
        return {}
    recurring = {piece.layer for piece in state if piece.kind == RECURRENT_STATE}
    attending = {piece.layer for piece in state if piece.kind in KEYS_AND_VALUES}
    if recurring & attending:
        return {}
    # It knows only the older words for these kinds of layers.
    return {"layer_types": ["mamba" if layer in recurring else "attention" for layer in range(layer_count)]}
