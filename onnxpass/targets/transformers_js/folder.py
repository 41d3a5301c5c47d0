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
from onnxpass.targets.transformers_js.preprocessing import has_chat_template, processor_files, tokenizer_files
from onnxpass.targets.transformers_js.state import state_names, state_settings
from onnxpass.targets.transformers_js.weight_types import PASSES, PREFERENCES, SUFFIXES, weight_type

_CONFIG = "config.json"
_SETTINGS = "transformers.js_config"
# Our own entry there, by which a later export knows whether the folder's types are of the same model.
_DIGEST = "onnxpass_weights_digest"
_SUBFOLDER = "onnx"
# A browser holds each file in one buffer, and copies a graph's file twice more than it does a data file.
_MOST_EMBEDDED_BYTES = 1 << 28
_SHARD_BYTES = 1 << 29
# The inputs that it gives a decoder, besides the state, and those that it gives any other part.
_DECODER_INPUTS = """attention_mask encoder_attention_mask encoder_hidden_states input_ids inputs_embeds
    num_logits_to_keep position_ids""".split()
_ENCODER_INPUTS = """attention_mask grid_thw image_grid_thw input_features input_ids input_values
    pixel_attention_mask pixel_values token_type_ids""".split()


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
        self._inputs: set[str | None] = set()
        self._outputs: set[str | None] = set()
        self._names: dict[str, Mapping[str, str]] = {}
        self._parts: Sequence[str] = ()
        self._digest = ""
        self.merges_decoders = source.generates and bool(source.config.get("is_encoder_decoder"))
        self.left_out = tuple(_unused_ports(source))

    def last_passes(self, name: str, model: ir.Model) -> Iterator[str]:
        state = recorded_state(model) or []
        self._names[name] = {}
        if state and not self.merges_decoders:
            self._config |= state_settings(self.source.config, state)
            self._names[name] = state_names(self._model_type, state)
        if name == "vision_encoder" and self._model_type == "qwen2_vl":
            self._names[name] = {"image_grid_thw": "grid_thw"}
        if pairs := ",".join(f"{old}={new}" for old, new in self._names[name].items()):
            yield f"rename{{{pairs}}}"
        # The stack traces would publish local paths, and each visitor would download them.
        yield "strip-metadata{keep_scopes=true}"

    def finish(self, name: str, model: ir.Model, ports: Mapping[str, ir.Value]) -> Iterator[str]:
        state = {piece.input for piece in recorded_state(model) or ()}
        inputs = [value for value in model.graph.inputs if value.name not in state]
        self._inputs.update(value.name for value in inputs)
        self._outputs.update(value.name for value in model.graph.outputs)
        if halves := [value.name for value in inputs if value.dtype == ir.DataType.FLOAT16]:
            raise InputError(f"transformers.js gives {halves[0]} in float32; leave it out of the option io")
        for first, value in ports.items():
            if value.name != self._names[name].get(first, first):
                raise InputError(f"transformers.js finds {first} by its name; leave it out of --rename")
        given = _DECODER_INPUTS if state else _ENCODER_INPUTS
        if others := [value.name for value in inputs if value.name not in given]:
            way_out = "use --target onnxruntime"
            if self.source.task == "image-text-to-text":
                way_out = "export the language model alone, with --task text-generation"
            raise InputError(f"transformers.js never gives {name}.onnx its {others[0]}; {way_out}")
        if (
            any(not (piece.input and piece.output) for piece in recorded_state(model) or ())
            and not self.merges_decoders
        ):
            raise InputError(
                "transformers.js needs the whole state, some of which a pass has removed; keep it"
            )
        if state and (self.source.generation.get("num_beams") or 1) > 1:
            yield "transformers.js has no beam search, so its texts will differ from those of transformers"

    def model_paths(self, models: Mapping[str, ir.Model]) -> Mapping[str, str]:
        self._parts = list(models)
        return {name: _path(name, weight_type(models.values())) for name in models}

    def prepare(self, files: Mapping[str, ir.Model], weights_digest: Callable[[], str]) -> None:
        """Refuse to change a checkpoint's settings, and to mix two models in the folder."""
        if not self.source.files and self._config != self.source.settings(_CONFIG):
            raise InputError(
                f"transformers.js needs another {_CONFIG} than this checkpoint's; choose another output"
            )
        self._digest = weights_digest()
        paths = (_path(name, kind) for kind in SUFFIXES for name in self._parts)
        kept = [path for path in paths if path not in files and (self.source.output / path).is_file()]
        if kept and self._earlier_settings().get(_DIGEST) != self._digest:
            problem = f"{self.source.output / kept[0]} may be of other weights, and could be loaded unasked"
            self.source.refuse(["other-types"], problem, "delete it, write its type too")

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
        defaults = {
            device: next(kind for kind in best if kind in types) for device, best in PREFERENCES.items()
        }
        models = (self.source.output / _path(name, kind) for kind in types for name in self._parts)
        settings = self._earlier_settings() | {
            "dtype": defaults["wasm"],
            "device_config": {"webgpu": {"dtype": defaults["webgpu"]}},
            "use_external_data_format": {model.name: _count_data_files(model) for model in models},
            _DIGEST: self._digest,
        }
        return {**self.source.files, **self._files, _CONFIG: as_json(self._config | {_SETTINGS: settings})}

    def usage(self) -> Sequence[str]:
        return usage.usage(self._use(), self._types())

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
        settings = self.source.earlier_settings(_CONFIG).get(_SETTINGS)
        return settings if isinstance(settings, dict) else {}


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
