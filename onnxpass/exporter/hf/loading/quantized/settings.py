"""Finding how a checkpoint is quantized, and refusing the settings that are not understood here."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from onnxpass.errors import InputError
from onnxpass.exporter.hf.loading.location import Location
from onnxpass.exporter.ignored_names import Ignored

GPTQ, AWQ, COMPRESSED, MXFP4 = "gptq", "awq", "compressed-tensors", "mxfp4"
_METHODS = (GPTQ, AWQ, COMPRESSED, MXFP4, "fp8", "fbgemm_fp8", "modelopt")
# Older tools describe their work in a file of their own.
_FILES = {"quantize_config.json": GPTQ, "quant_config.json": AWQ, "hf_quant_config.json": "modelopt"}
_OLDER_NAMES = {"w_bit": "bits", "q_group_size": "group_size", "checkpoint_format": "format"}
_COMPRESSED_FORMATS = """dense int-quantized float-quantized naive-quantized pack-quantized mixed-precision
    nvfp4-pack-quantized mxfp4-pack-quantized mxfp8-quantized""".split()
# For each method, the settings that choose a layout, and the choices that are read.
_CHOICES: dict[str, dict[str, Sequence[str]]] = {
    GPTQ: {"format": ("gptq", "gptq_v2"), "pack_dtype": ("int32",), "bits": ("2", "3", "4", "8")},
    AWQ: {"version": ("gemm",), "format": ("gemm",), "pack_dtype": ("int32",), "bits": ("4",)},
    COMPRESSED: {"format": _COMPRESSED_FORMATS},
    "fp8": {"expert_dtype": ("fp8",)},
    "modelopt": {"quant_algo": ("fp8", "fp8_per_channel_per_token", "nvfp4")},
}
_READ = """quant_method bits group_size format version pack_dtype dynamic config_groups weight_block_size
    quant_algo expert_dtype model_file_base_name""".split()
# The tensors themselves show these: which layers are quantized, in what order, and with which zero points.
_EVIDENT = """sym zero_point desc_act static_groups act_group_aware lm_head ignore ignored_layers
    exclude_modules modules_to_not_convert modules_to_convert modules_in_block_to_quantize
    block_name_to_quantize quantization_status fmt scale_fmt has_zero_point weight_per_tensor""".split()
_OF_ACTIVATIONS = """activation_scheme activation_scale_ub kv_cache_scheme kv_cache_quant_algo
    act_per_tensor""".split()
# How it was calibrated, by whom, and which kernels ran it.
_RECORDS = """meta producer method dataset tokenizer batch_size pad_token_id model_seqlen model_name_or_path
    damp_percent damp_auto_increment true_sequential mse module_name_preceding_first_block cache_block_outputs
    global_compression_ratio backend dequantize use_cuda_fp16 use_exllama disable_exllama exllama_config
    max_input_length do_fuse fuse_max_seq_len modules_to_fuse run_compressed pack_impl provider
    autoround_version""".split()


class Quantization(NamedTuple):
    """A checkpoint's quantization, by a method that is read here."""

    method: str
    settings: Mapping[str, Any]

    @property
    def weight_schemes(self) -> list[Mapping[str, Any]]:
        """The descriptions of the weights in `config_groups`."""
        return [group["weights"] for group in _groups(self.settings) if group.get("weights")]

    @property
    def needs_group_indices(self) -> bool:
        """Whether every weight has act-order, so that only its `g_idx` tells each input's group."""
        settings = self.settings
        if self.method == GPTQ:
            may_be_in_order = settings.get("static_groups") or settings.get("dynamic")
            return bool(settings.get("desc_act")) and not may_be_in_order
        orders = {str(scheme.get("actorder")).lower() for scheme in self.weight_schemes}
        return bool(orders) and orders <= {"group", "dynamic", "true"}

    @property
    def needs_zero_points(self) -> bool:
        """Whether every scheme in `config_groups` is asymmetric."""
        return {scheme.get("symmetric") for scheme in self.weight_schemes} == {False}

    @property
    def is_for_weights_only(self) -> bool:
        """Whether the method never has scales of activations, so that a further scale is something else."""
        return self.method in (GPTQ, AWQ, MXFP4)

    @property
    def has_quantized_activations(self) -> bool:
        is_in_groups = any(group.get("input_activations") for group in _groups(self.settings))
        return is_in_groups or not (self.is_for_weights_only or self.method == COMPRESSED)


def take_quantization(config: Any, location: Location, ignored: Ignored) -> Quantization | None:
    """Return the quantization if it is read here, and take it out of the config.

    One that only transformers knows stays in the config.

    Raises:
        InputError: Nobody knows the method, or it is a variant that is not read.
    """
    owners = [config, config.get_text_config(decoder=True)]
    declared = next(filter(None, map(_settings_in, owners)), {})
    beside = _settings_beside(location)
    method = str((declared or beside).get("quant_method", "")).lower()
    is_bitsandbytes = declared.get("load_in_4bit") or declared.get("load_in_8bit")
    is_for_transformers = declared and method not in _METHODS and method in AUTO_QUANTIZATION_CONFIG_MAPPING
    if not (declared or beside) or is_bitsandbytes or is_for_transformers:
        return None
    for owner in owners:
        vars(owner).pop("quantization_config", None)
    if method not in _METHODS:
        ignored.refuse_others(
            ["quantization_config"],
            f"{location.name} is quantized by a method that transformers does not know "
            f"({method or 'unnamed'})",
            "export the checkpoint that it was made from",
        )
        return None
    for file_settings in (declared, beside):
        _check_names_agree(file_settings, location.name)
    given = [*beside.items(), *declared.items()] if beside.get("quant_method") == method else declared.items()
    settings = {_OLDER_NAMES.get(name, name): value for name, value in given if value is not None}
    quantization = Quantization(method, settings or beside)
    _check(quantization, location.name, ignored)
    return quantization


def _check_names_agree(settings: Mapping[str, Any], name: str) -> None:
    """Refuse a setting that has another value under its older name, since tools differ in which they read."""
    for older, newer in _OLDER_NAMES.items():
        if len({str(settings[key]).lower() for key in (older, newer) if settings.get(key) is not None}) > 1:
            raise InputError(
                f"{name} is quantized with both {older}={settings[older]} and {newer}={settings[newer]}; "
                "remove the wrong one from its settings"
            )


def _settings_in(config: Any) -> dict[str, Any]:
    settings = getattr(config, "quantization_config", None) or {}
    items = (settings if isinstance(settings, Mapping) else settings.to_dict()).items()
    return {name: value.value if isinstance(value, enum.Enum) else value for name, value in items}


def _settings_beside(location: Location) -> dict[str, Any]:
    for file, method in _FILES.items():
        if settings := location.read_json(file):
            return {"quant_method": method, **settings.get("quantization", settings)}
    return {}


def _groups(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, Mapping)]


def _check(quantization: Quantization, name: str, ignored: Ignored) -> None:
    method, settings = quantization
    if variant := next(_unread_variants(quantization), None):
        raise InputError(
            f"{name} is quantized by {method} with {variant}, which cannot be read; export the checkpoint "
            "that it was made from"
        )
    unknown = settings.keys() - {*_READ, *_EVIDENT, *_OF_ACTIVATIONS, *_RECORDS}
    if (settings.get("sparsity_config") or {}).get("format") == "dense":  # Its zeros are stored.
        unknown.remove("sparsity_config")
    ignored.refuse_others(
        (key for key in unknown if settings[key]),
        f"{name} has settings of {method} that are not understood, and may change what it computes",
        "export the checkpoint that it was made from",
    )


def _unread_variants(quantization: Quantization) -> Iterator[str]:
    method, settings = quantization
    for owner in (settings, *_groups(settings)):
        for name, choices in _CHOICES.get(method, {}).items():
            value = owner.get(name)
            if value is not None and str(value).lower() not in choices:
                yield f"{name}={value}"
    if method == AWQ and settings.get("backend") == "llm-awq":
        yield "backend=llm-awq"
    for scheme in quantization.weight_schemes:
        if str(scheme.get("type", "int")).lower() not in ("int", "float"):
            yield f"weights of the type {scheme['type']}"
        yield from (name for name in ("sub_block_structure", "scale_block_structure") if scheme.get(name))
