"""The folder that transformers.js loads: its files' names, its data files, and its `config.json`."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxpass.errors import InputError
from onnxpass.framework.export_folder import ExportFolder, Pretrained, as_json
from onnxpass.graph.state import recorded_state
from onnxpass.graph.weights import stored_bytes
from onnxpass.targets.transformers_js import usage
from onnxpass.targets.transformers_js.model_types import RELEASE, has_model_type
from onnxpass.targets.transformers_js.ports import check_inputs, check_names, data_inputs
from onnxpass.targets.transformers_js.preprocessing import has_chat_template, processor_files, tokenizer_files
from onnxpass.targets.transformers_js.state import state_names, state_settings
from onnxpass.targets.transformers_js.weight_types import PASSES, PREFERENCES, SUFFIXES, weight_type

_CONFIG = "config.json"
_SETTINGS = "transformers.js_config"
# Our own entry there: each type's digest, by which a later export knows if it is of the same model.
_DIGESTS = "onnxpass_digests"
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
        _check_source(source)
        self._config = source.settings(_CONFIG) | _class_settings(source)
        self._files = tokenizer_files(source) | processor_files(source)
        # What the methods learn for the later ones.
        self._needed_names: dict[str, Mapping[str, str]] = {}
        self._inputs: set[str | None] = set()
        self._outputs: set[str | None] = set()
        self._parts: Sequence[str] = ()
        self._digests: dict[str, object] = {}
        self._new_types: list[str] = []
        self.merges_decoders = source.generates and bool(source.config.get("is_encoder_decoder"))
        self.left_out = tuple(_unused_ports(source))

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
        way_out = "use --target onnxruntime"
        if self.source.task == "image-text-to-text":
            way_out = "export the language model alone, with --task text-generation"
        check_names(ports, self._needed_names[name])
        check_inputs(name, model, way_out)
        self._inputs.update(value.name for value in data_inputs(model))
        self._outputs.update(value.name for value in model.graph.outputs)
        if self.source.generates and (ignored := _ignored_settings(self.source.generation)):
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
        current = digest()
        self._digests = _entry(self._earlier_settings(), _DIGESTS) | dict.fromkeys(self._new_types, current)
        if stale := [kind for kind in self._types() if self._digests.get(kind) != current]:
            file = self.source.output / _path(self._parts[0], stale[0])
            problem = f"{file} may be of another model, which a page could load by mistake"
            self.source.refuse(
                ["other-types"], problem, f"delete the files of {', '.join(stale)}, add them to --types"
            )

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
        types = self._types()
        current = [kind for kind in types if self._digests.get(kind) == self._digests[self._new_types[0]]]
        defaults = {device: next(k for k in best if k in current) for device, best in PREFERENCES.items()}
        earlier = self._earlier_settings()
        devices = _entry(earlier, "device_config")
        devices["webgpu"] = _entry(devices, "webgpu") | {"dtype": defaults["webgpu"]}
        models = (self.source.output / _path(name, kind) for kind in types for name in self._parts)
        settings = earlier | {
            "dtype": defaults["wasm"],
            "device_config": devices,
            "use_external_data_format": {model.name: _count_data_files(model) for model in models},
            _DIGESTS: self._digests,
        }
        return {**self.source.files, **self._files, _CONFIG: as_json(self._config | {_SETTINGS: settings})}

    def usage(self) -> Sequence[str]:
        return usage.usage(self._use(), self._types(), self._new_types)

    def _use(self) -> str:
        """Return what the model is for, as `usage.py` names it."""
        task = self.source.task
        if "sentence_embedding" in self._outputs:
            return usage.SENTENCES
        if task == "feature-extraction" and self._inputs == {"pixel_values"}:
            return usage.IMAGE_FEATURES
        if task == "feature-extraction" and (
            "pixel_values" in self._inputs or "input_ids" not in self._inputs
        ):
            return "model"
        if task == "text-generation" and has_chat_template(self.source, self._files):
            return usage.CHAT
        return "image-to-text" if task == "image-text-to-text" and self.merges_decoders else task

    def _types(self) -> list[str]:
        """Return the types of which the folder holds every part."""
        output = self.source.output
        return [
            kind for kind in SUFFIXES if all((output / _path(name, kind)).is_file() for name in self._parts)
        ]

    def _earlier_settings(self) -> dict[str, Any]:
        return _entry(self.source.earlier_settings(_CONFIG), _SETTINGS)


def _entry(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the object under a key of settings that a user may have edited, or else an empty one."""
    return dict(found) if isinstance(found := settings.get(key), dict) else {}


def _ignored_settings(generation: Mapping[str, Any]) -> list[str]:
    """Return the generation settings in force that transformers.js does not apply."""
    is_set = {
        "num_beams": (generation["num_beams"] or 1) > 1,
        "top_p": generation["do_sample"] and (generation["top_p"] or 1) < 1,
        "min_p": generation["do_sample"] and generation["min_p"],
    }
    return [name for name in is_set if is_set[name]]


def _check_source(source: Pretrained) -> None:
    model_type = source.config["model_type"]
    if not has_model_type(source.task, model_type):
        problem = f"transformers.js {RELEASE} has no such type of model for {source.task}"
        source.refuse([model_type], problem, "use --target onnxruntime")
    if source.dtype != "float32":
        raise InputError(
            "transformers.js computes its inputs in float32; use --dtype float32 --precision float16"
        )
    layout = source.layout
    if layout["share_data"] or layout["data_format"] == "safetensors" or layout["data_suffix"] == ".data":
        raise InputError(
            "transformers.js fetches only its own data files, which end in _data; "
            "leave out --share-data, --data-format and --data-suffix"
        )


def _class_settings(source: Pretrained) -> dict[str, Any]:
    """Name a language model's class as such. By its first name, transformers.js would want several files."""
    names = source.settings(_CONFIG).get("architectures") or []
    if source.task != "text-generation" or not names:
        return {}
    return {"architectures": [name.replace("ForConditionalGeneration", "ForCausalLM") for name in names]}


def _unused_ports(source: Pretrained) -> Iterator[str]:
    yield "pixel_mask"  # Its own is all ones, and of another size than the image.
    if "modules.json" in source.files or (source.output / "modules.json").is_file():
        yield "pooler_output"  # sentence-transformers pools by itself.
    if source.config["model_type"] == "qwen3_5_text":
        yield "position_ids"  # It would give those of an image's three axes.


def _path(name: str, kind: str) -> str:
    return f"{_SUBFOLDER}/{name}{SUFFIXES[kind]}.onnx"


def _count_data_files(model: Path) -> int:
    endings = (f"_data_{number}" if number else "_data" for number in itertools.count())
    files = (model.with_name(model.name + ending) for ending in endings)
    return len(list(itertools.takewhile(Path.is_file, files)))
