"""The folder that transformers.js loads: its files' names, its data files, and its `config.json`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.export_folder import DIGESTS, ExportFolder, Pretrained, as_json
from onnxpass.graph.state import recorded_state
from onnxpass.graph.weights import stored_bytes
from onnxpass.targets.transformers_js import usage
from onnxpass.targets.transformers_js.ports import (
    check_inputs,
    check_names,
    data_inputs,
    limit_positions,
    reject_padding,
)
from onnxpass.targets.transformers_js.preprocessing import load_tokenizer, processor_files, tokenizer_files
from onnxpass.targets.transformers_js.settings import (
    check_source,
    config_for,
    gives_one_score,
    ignored_settings,
    unused_ports,
)
from onnxpass.targets.transformers_js.state import state_names, state_settings
from onnxpass.targets.transformers_js.weight_types import PASSES, PREFERENCES, SUFFIXES, weight_type

_CONFIG = "config.json"
_SETTINGS = "transformers.js_config"
_SUBFOLDER = "onnx"
# A browser holds each file in one buffer, and copies a graph's file twice more than it does a data file.
_MOST_EMBEDDED_BYTES = 1 << 28
_SHARD_BYTES = 1 << 29


class TransformersJsFolder(ExportFolder):
    """Holds each type of the model in `onnx/`, and tells transformers.js of them in `config.json`."""

    types = PASSES
    counts_logits = True
    most_data_files = 100
    largest_data_file = 2_000_000_000

    def __init__(self, source: Pretrained) -> None:
        super().__init__(source)
        self._model_type = source.config["model_type"]
        check_source(source)
        self._config = config_for(source)
        self._tokenizer = load_tokenizer(source)
        self._files = processor_files(source)
        if self._tokenizer is not None:
            self._files |= tokenizer_files(source, self._tokenizer)
        # What the methods learn for the later ones.
        self._needed_names: dict[str, Mapping[str, str]] = {}
        self._inputs: set[str | None] = set()
        self._outputs: set[str | None] = set()
        self._parts: Sequence[str] = ()
        self._digests: dict[str, object] = {}
        self._new_types: list[str] = []
        self.merges_decoders = source.generates and bool(source.config.get("is_encoder_decoder"))
        self._is_vision_language = source.task == "image-text-to-text" and not self.merges_decoders
        self.verified_sizes = {"batch_size": 1} if self._is_vision_language else {}
        self.left_out = tuple(unused_ports(source, self._tokenizer))

    def start(self, name: str, model: ir.Model) -> None:
        if self._is_vision_language and recorded_state(model):
            limit_positions(model)
            reject_padding(model)

    def last_passes(self, name: str, model: ir.Model) -> Iterator[str]:
        state = recorded_state(model) or []
        names = {}
        if state and not self.merges_decoders:
            self._config |= state_settings(self.source.config, state)
            names = state_names(self._model_type, state)
        if name == "vision_encoder" and self._model_type == "qwen2_vl":
            names = {"image_grid_thw": "grid_thw"}
        # The user may drop an encoder's further outputs.
        needed = (*model.graph.inputs, *(model.graph.outputs if state else model.graph.outputs[:1]))
        self._needed_names[name] = {str(v.name): names.get(str(v.name), str(v.name)) for v in needed}
        if pairs := ",".join(f"{old}={new}" for old, new in names.items()):
            yield f"rename{{{pairs}}}"
        # The stack traces would publish local paths, and each visitor would download them.
        yield "strip-metadata{keep_scopes=true}"

    def finish(self, name: str, model: ir.Model, ports: Mapping[str, ir.Value]) -> Iterator[str]:
        check_names(ports, self._needed_names[name])
        check_inputs(name, model)
        self._inputs.update(value.name for value in data_inputs(model))
        self._outputs.update(value.name for value in model.graph.outputs)
        if self.source.generates and (ignored := ignored_settings(self.source.generation)):
            yield f"transformers.js ignores {' and '.join(ignored)}, so it generates other texts"
        if self.source.holds_checkpoint:
            yield f"the checkpoint's {', '.join([_CONFIG, *self._files])} gain what transformers.js needs"

    def model_paths(self, models: Mapping[str, ir.Model]) -> Mapping[str, str]:
        self._parts = list(models)
        self._new_types.append(weight_type(models.values()))
        return {name: _path(name, self._new_types[-1]) for name in models}

    def prepare(self, files: Mapping[str, ir.Model], digest: Callable[[], str]) -> None:
        """Refuse to change a checkpoint's settings, and to mix two models in the folder."""
        if self.source.holds_checkpoint and self._config != self.source.settings(_CONFIG):
            raise InputError(
                f"transformers.js needs another {_CONFIG} than this checkpoint's; choose another output"
            )
        earlier = _entry(self.source.earlier_settings(_CONFIG), DIGESTS)
        self._digests = earlier | dict.fromkeys(files, digest())
        if stale := [kind for kind in self._types() if not self._is_current(kind)]:
            file = self.source.output / _path(self._parts[0], stale[0])
            problem = f"{file} may be of another model, which a page could load by mistake"
            way_out = f"either delete the files of {', '.join(stale)} or add them to --types"
            self.source.refuse(["other-types"], problem, way_out)

    def save_options(self, model: ir.Model) -> Mapping[str, Any]:
        layout = self.source.layout
        is_large = stored_bytes(model) > _MOST_EMBEDDED_BYTES and not layout["embed_data"]
        if not (is_large or self.source.wants_data_files):
            return layout
        return {
            **layout,
            "data_suffix": "_data",
            "max_shard_size": layout["max_shard_size"] or _SHARD_BYTES,
        }

    def side_files(self, saved: Mapping[str, Sequence[Path]]) -> Mapping[str, bytes]:
        current = list(filter(self._is_current, self._types()))
        defaults = {device: next(k for k in best if k in current) for device, best in PREFERENCES.items()}
        earlier = self._earlier_settings()
        devices = _entry(earlier, "device_config")
        devices["webgpu"] = _entry(devices, "webgpu") | {"dtype": defaults["webgpu"]}
        counts = {graph.name: len(data) for graph, *data in saved.values()}
        settings = earlier | {
            "dtype": defaults["wasm"],
            "device_config": devices,
            "use_external_data_format": _entry(earlier, "use_external_data_format") | counts,
        }
        config = self._config | {_SETTINGS: settings, DIGESTS: self._digests}
        return {**self.source.files, **self._files, _CONFIG: as_json(config)}

    def usage(self) -> Sequence[str]:
        return usage.usage(self._use(), self._types(), self._new_types)

    def _use(self) -> str:
        """Return what the model is for, as `usage.py` names it."""
        task = self.source.task
        if "sentence_embedding" in self._outputs:
            return usage.SENTENCES
        if gives_one_score(self.source):
            return usage.SCORE
        if task == "feature-extraction" and self._inputs == {"pixel_values"}:
            return usage.IMAGE_FEATURES
        is_text = "input_ids" in self._inputs and "pixel_values" not in self._inputs
        if task == "feature-extraction" and not is_text:
            return "model"
        if task == "text-generation" and self._tokenizer and self._tokenizer.chat_template:
            return usage.CHAT
        return "image-to-text" if task == "image-text-to-text" and self.merges_decoders else task

    def _types(self) -> list[str]:
        """Return the types of which the folder holds every part."""
        output = self.source.output
        return [
            kind for kind in SUFFIXES if all((output / _path(name, kind)).is_file() for name in self._parts)
        ]

    def _is_current(self, kind: str) -> bool:
        """Whether the folder's files of this type are of the model that is being exported."""
        current = self._digests[_path(self._parts[0], self._new_types[0])]
        return all(self._digests.get(_path(name, kind)) == current for name in self._parts)

    def _earlier_settings(self) -> dict[str, Any]:
        return _entry(self.source.earlier_settings(_CONFIG), _SETTINGS)


def _entry(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the object under a key of settings that a user may have edited, or else an empty one."""
    return dict(found) if isinstance(found := settings.get(key), dict) else {}


def _path(name: str, kind: str) -> str:
    return f"{_SUBFOLDER}/{name}{SUFFIXES[kind]}.onnx"
