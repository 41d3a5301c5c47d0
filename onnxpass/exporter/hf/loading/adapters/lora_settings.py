"""The settings of a LoRA adapter that are understood without peft, and the modules that they select."""

import math
import re
from collections.abc import Mapping
from typing import Any

_APPLIED = """peft_type task_type base_model_name_or_path revision auto_mapping r lora_alpha rank_pattern
    alpha_pattern use_rslora use_dora lora_bias bias modules_to_save target_modules exclude_modules
    layers_to_transform layers_pattern init_lora_weights""".split()
# These concern training or loading, or only qualify a setting that is refused. peft itself takes
# `fan_in_fan_out` from each module's class.
_WITHOUT_EFFECT = """lora_dropout inference_mode peft_version runtime_config fan_in_fan_out eva_config
    megatron_core qalora_group_size""".split()
# The other ways to initialize an adapter change the base model's weights, and peft repeats that on loading.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


class NeedsPeft(Exception):
    """Only peft can merge this adapter. The message says what about it."""


class LoraSettings:
    """The contents of a LoRA's `adapter_config.json`. Paths are those of the base model's modules.

    Raises:
        NeedsPeft: It is another kind of adapter, or a setting is in use that is not implemented here.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        kind = settings.get("peft_type")
        if kind != "LORA":
            raise NeedsPeft(f"is of the kind {kind}")
        init = settings.get("init_lora_weights", True)
        if init not in _INITS_THAT_KEEP_THE_BASE:
            raise NeedsPeft(f"has init_lora_weights={init}")
        unknown = settings.keys() - {*_APPLIED, *_WITHOUT_EFFECT}
        if in_use := sorted(name for name in unknown if is_in_use(settings[name])):
            raise NeedsPeft(f"uses {in_use[0]}")
        self.has_magnitudes = bool(settings.get("use_dora"))
        self.has_bias = bool(settings.get("lora_bias"))

    def rank(self, path: str) -> int:
        return int(self._by_pattern("rank_pattern", path, self._settings.get("r", _DEFAULT_RANK)))

    def scale(self, path: str) -> float:
        """Return the factor of the module's update."""
        alpha = self._by_pattern("alpha_pattern", path, self._settings.get("lora_alpha", _DEFAULT_ALPHA))
        return alpha / (math.sqrt(self.rank(path)) if self._settings.get("use_rslora") else self.rank(path))

    def _by_pattern(self, name: str, path: str, default: float) -> float:
        """Return the number of the first pattern that matches the path's last words."""
        patterns = (self._settings.get(name) or {}).items()
        return next((number for key, number in patterns if re.fullmatch(rf"(.*\.)?({key})", path)), default)

    @property
    def lists_targets(self) -> bool:
        """Whether the targets are spelled out, and not left to peft's defaults for the model."""
        return self._settings.get("target_modules") not in (None, "all-linear")

    def targets(self, path: str) -> bool:
        """Whether the settings give this module an update."""
        if _selects(self._settings.get("exclude_modules"), path) or is_in_saved_module(self._settings, path):
            return False
        if not self.lists_targets:
            return True
        targets = self._settings["target_modules"]
        is_limited = not isinstance(targets, str) and path not in targets
        return _selects(targets, path) and (not is_limited or self._is_in_chosen_layer(path))

    def _is_in_chosen_layer(self, path: str) -> bool:
        chosen = self._settings.get("layers_to_transform")
        if chosen in (None, []):
            return True
        containers = self._settings.get("layers_pattern") or r"[^.]*"
        names = [containers] if isinstance(containers, str) else containers
        matches = filter(None, (re.search(rf"(?:^|\.){name}\.(?P<layer>\d+)\.", path) for name in names))
        match = next(matches, None)
        return match is not None and int(match["layer"]) in ([chosen] if isinstance(chosen, int) else chosen)


def is_in_saved_module(settings: Mapping[str, Any], path: str) -> bool:
    """Whether the path is in a module of which an adapter of any kind holds a whole copy."""
    return any(f".{name}." in f".{path}." for name in settings.get("modules_to_save") or ())


def is_in_use(value: Any) -> bool:
    """Whether a setting is anything but off or empty."""
    return value is not False and value not in (None, [], {}, "")


def _selects(modules: str | list[str] | None, path: str) -> bool:
    """Match as peft does: a text is a pattern for the whole path, and a list holds last words."""
    if isinstance(modules, str):
        return bool(re.fullmatch(modules, path))
    return any(f".{path}".endswith(f".{name}") for name in modules or ())
