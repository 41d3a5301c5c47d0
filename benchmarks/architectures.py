"""The sweep's architectures, each built from a tiny config with random weights."""

import copy
from typing import Any, NamedTuple

import torch
import transformers

# Wherever a config has one of these settings, it gets this value.
_SHRUNK = {
    name: value
    for value, names in {
        1: "first_k_dense_replace topk_group",
        2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_key_value_heads "
        "num_experts_per_tok n_group num_feedforward_networks",
        4: "num_attention_heads num_heads n_head n_heads encoder_attention_heads decoder_attention_heads "
        "num_experts num_local_experts n_routed_experts rotary_dim num_conv_pos_embedding_groups",
        6: "sliding_window",
        8: "head_dim d_kv patch_size num_mel_bins num_conv_pos_embeddings query_pre_attn_scalar",
        10: "num_queries num_detection_tokens",
        16: "embedding_size intra_bottleneck_size moe_intermediate_size",
        32: "hidden_size d_model n_embd dim word_embed_proj_dim pooler_hidden_size pooler_output_size "
        "projection_dim image_size encoder_hidden_dim",
        48: "intermediate_size ffn_dim d_ff hidden_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size "
        "shared_expert_intermediate_size",
        128: "vocab_size decoder_vocab_size",
    }.items()
    for name in names.split()
}
_TOKENS = {"pad_token_id": 1, "bos_token_id": 3, "eos_token_id": 2, "decoder_start_token_id": 3}


class Case(NamedTuple):
    """`bodies` is how many bodies blocks that print alike need, if the model runs them differently."""

    group: str
    auto_class: str
    settings: dict[str, Any]
    bodies: int = 1


def _part(model_type: str, **settings: Any) -> dict[str, Any]:
    return {"model_type": model_type, **settings}


def _cases(group: str, head: str, plain: str, **special: dict[str, Any]) -> dict[str, Case]:
    settings = {name: {} for name in plain.split()} | special
    return {name: Case(group, f"AutoModelFor{head}", settings[name]) for name in sorted(settings)}


_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 12,
}
_CONVOLUTIONS = {"conv_dim": [16] * 3, "conv_stride": [5, 4, 4], "conv_kernel": [10, 4, 4]}
_STAGES = {"hidden_sizes": [16, 32], "depths": [2, 2]}
_T5 = {"num_layers": 3, "num_decoder_layers": 3}
_PYRAMID = {"encoder_in_channels": [16, 24, 32], "decoder_in_channels": [32] * 3, "encoder_layers": 1}
_RESNET = {"hidden_sizes": [16, 16, 24, 32], "depths": [1, 1, 1, 1], "layer_type": "basic"}
_HGNET = {
    "stem_channels": [3, 8, 8],
    "stage_in_channels": [8, 16, 16, 24],
    "stage_mid_channels": [8] * 4,
    "stage_out_channels": [16, 16, 24, 32],
    "hidden_sizes": [16, 16, 24, 32],
    "stage_num_blocks": [1] * 4,
    "stage_numb_of_layers": [1] * 4,
}
_SIGLIP = _part("siglip_vision_model", vision_use_head=False)
_HYBRID_DEPTH = {"num_hidden_layers": 4}
_MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 8}
_DELTA = {
    **_HYBRID_DEPTH,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 12,
}
_VISION_TOKENS = {
    "image_token_id": 9,
    "video_token_id": 10,
    "vision_start_token_id": 11,
    "vision_end_token_id": 12,
}
_TOWER = {"depth": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
_MROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [2, 1, 1]}

CASES = {
    **_cases(
        "causal language",
        "CausalLM",
        "bloom cohere falcon gemma gemma2 gpt2 gpt_neox gptj granite llama mistral mixtral mpt olmo2 opt phi "
        "phi3 qwen2 qwen2_moe qwen3 qwen3_moe stablelm starcoder2",
        bamba={**_MAMBA2, **_HYBRID_DEPTH, "attn_layer_indices": [1, 3]},
        gemma3n_text={
            **_HYBRID_DEPTH,
            "layer_types": _ALTERNATING["layer_types"] * 2,
            "num_kv_shared_layers": 2,
            "vocab_size_per_layer_input": 128,
            "hidden_size_per_layer_input": 8,
            "laurel_rank": 8,
            "activation_sparsity_pattern": [0.0] * 4,
        },
        lfm2={**_HYBRID_DEPTH, "layer_types": ["conv", "full_attention"] * 2},
        mamba={"state_size": 8, "intermediate_size": 64},
        mamba2={"state_size": 8, "head_dim": 16, "n_groups": 2, "chunk_size": 8},
        qwen3_5_text=_DELTA,
        deepseek_v3={**_LATENT, "num_hidden_layers": 3, "num_key_value_heads": 4},
        gemma3_text=_ALTERNATING,
        gpt_bigcode={"num_key_value_heads": None},
        gpt_neo={
            "attention_types": [[["global", "local"], 1]],
            "window_size": 6,
            "max_position_embeddings": 64,
        },
        smollm3={"num_hidden_layers": 3, "no_rope_layer_interval": 3},
    ),
    **_cases(
        "text encoder",
        "MaskedLM",
        "albert bert distilbert electra mobilebert mpnet roberta xlm-roberta",
        modernbert={"num_hidden_layers": 4, "local_attention": 6, "cls_token_id": 3, "sep_token_id": 2},
        **{"deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8}},
    ),
    **_cases(
        "image",
        "ImageClassification",
        "dinov2 vit",
        deit={"architectures": ["DeiTForImageClassification"]},
        beit={"use_relative_position_bias": True},
        convnext={**_STAGES, "num_stages": 2, "patch_size": 4},
        mobilenet_v2={"depth_multiplier": 0.25},
        resnet={**_STAGES, "depths": [3, 3]},
        segformer={
            **_STAGES,
            "num_encoder_blocks": 2,
            "sr_ratios": [4, 1],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "num_attention_heads": [1, 2],
            "mlp_ratios": [2, 2],
        },
        swin={"embed_dim": 16, "depths": [4], "num_heads": [2], "window_size": 4, "patch_size": 4},
    ),
    **_cases(
        "image",
        "ZeroShotImageClassification",
        "",
        clip={"text_config": _part("clip_text_model"), "vision_config": _part("clip_vision_model")},
        siglip={
            "text_config": _part("siglip_text_model", projection_size=32),
            "vision_config": _part("siglip_vision_model"),
        },
    ),
    **_cases(
        "audio",
        "CTC",
        "",
        hubert=_CONVOLUTIONS,
        wav2vec2={**_CONVOLUTIONS, "feat_extract_norm": "layer", "do_stable_layer_norm": True},
        wavlm={**_CONVOLUTIONS, "num_hidden_layers": 3},
    ),
    **_cases("audio", "AudioClassification", "", **{"audio-spectrogram-transformer": {"max_length": 40}}),
    **_cases("encoder-decoder", "Seq2SeqLM", "bart m2m_100 marian pegasus", mt5=_T5, t5=_T5),
    **_cases("encoder-decoder", "SpeechSeq2Seq", "", whisper={"max_source_positions": 20}),
    **_cases(
        "detection",
        "ObjectDetection",
        "",
        d_fine={**_PYRAMID, "backbone_config": _part("hgnet_v2", **_HGNET, out_indices=[2, 3, 4])},
        detr={"backbone_config": _part("resnet", **_RESNET, out_indices=[4])},
        rt_detr={**_PYRAMID, "backbone_config": _part("rt_detr_resnet", **_RESNET, out_indices=[2, 3, 4])},
        yolos={"image_size": [32, 48]},
    ),
    **_cases(
        "vision-language",
        "ImageTextToText",
        "",
        gemma3={
            "text_config": _part("gemma3_text", **_ALTERNATING),
            "vision_config": _SIGLIP,
            "mm_tokens_per_image": 4,
            "image_token_index": 128,
        },
        idefics3={
            "text_config": _part("llama"),
            "vision_config": _part("idefics3_vision"),
            "image_token_id": 9,
        },
        internvl={
            "text_config": _part("qwen2"),
            "vision_config": _part("internvl_vision", image_size=[32, 32], patch_size=[8, 8]),
            "image_token_id": 9,
        },
        llava={
            "text_config": _part("llama"),
            "vision_config": _part("clip_vision_model", num_hidden_layers=3),
            "image_token_index": 9,
        },
        mistral3={"text_config": _part("mistral"), "vision_config": _part("pixtral"), "image_token_index": 9},
        paligemma={"text_config": _part("gemma"), "vision_config": _SIGLIP, "image_token_index": 9},
        qwen2_5_vl={
            "text_config": _part("qwen2_5_vl_text", rope_parameters=_MROPE),
            "vision_config": _part(
                "qwen2_5_vl_vision", depth=2, out_hidden_size=32, window_size=32, fullatt_block_indexes=[1]
            ),
            **_VISION_TOKENS,
        },
        qwen3_5={
            "text_config": _part("qwen3_5_text", **_DELTA, rope_parameters=_MROPE),
            "vision_config": _part("qwen3_5_vision", **_TOWER),
            **_VISION_TOKENS,
        },
        qwen3_vl={
            "text_config": _part("qwen3_vl_text", num_hidden_layers=3, rope_parameters=_MROPE),
            "vision_config": _part("qwen3_vl_vision", **_TOWER, deepstack_visual_indexes=[0, 1]),
            **_VISION_TOKENS,
        },
    ),
}
# Every other Swin block shifts its windows, and some SmolLM3 layers have no rotary embedding.
CASES |= {name: CASES[name]._replace(bodies=2) for name in ("smollm3", "swin")}


def tiny_config(model_type: str, **settings: Any) -> Any:
    return transformers.AutoConfig.for_model(**_shrunk({"model_type": model_type, **settings}))


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    kind = transformers.CONFIG_MAPPING[settings["model_type"]]
    names = {name for name in dir(kind) if not isinstance(getattr(kind, name, None), property)}
    names |= kind.__dataclass_fields__.keys()
    tiny = {name: value for name, value in (_SHRUNK | _TOKENS).items() if name in names}
    tiny |= copy.deepcopy(settings)
    return {name: _shrunk(value) if name.endswith("_config") else value for name, value in tiny.items()}


def build(model_type: str, **settings: Any) -> Any:
    case = CASES[model_type]
    torch.manual_seed(0)
    config = tiny_config(model_type, **case.settings | settings)
    return randomized(getattr(transformers, case.auto_class).from_config(config))


@torch.no_grad()
def randomized(model: Any) -> Any:
    """Give every weight and statistic a value at which a mistake shows in the outputs.

    transformers starts matrices near 0, biases at 0 and statistics at 0 and 1, which hides most mistakes.
    """
    for name, tensor in model.state_dict(keep_vars=True).items():
        if not tensor.is_floating_point() or name.endswith((".up", "n_points_scale", "project")):
            continue
        if tensor.ndim > 1:
            is_experts = tensor.ndim == 3 and "experts" in name
            tensor.normal_(std=(tensor.shape[-1] if is_experts else tensor[0].numel()) ** -0.5)
        elif name.endswith(("bias", "running_mean")):
            tensor.normal_(std=0.2)
        else:
            tensor.uniform_(0.5, 1.5)
    return model.eval()
