"""What transformers.js makes of a model's task and config, as far as that is known before the capture."""

from collections.abc import Iterator, Mapping
from typing import Any

from onnxpass.errors import InputError
from onnxpass.framework.export_folder import Pretrained, Tokenizer
from onnxpass.targets.transformers_js.model_types import RELEASE, has_model_type


def ignored_settings(generation: Mapping[str, Any]) -> list[str]:
    """Return the generation settings in force that transformers.js does not apply."""
    is_set = {
        "num_beams": (generation["num_beams"] or 1) > 1,
        "top_p": generation["do_sample"] and (generation["top_p"] or 1) < 1,
        "min_p": generation["do_sample"] and generation["min_p"],
    }
    return [name for name in is_set if is_set[name]]


def check_source(source: Pretrained) -> None:
    """Refuse a type of model, a dtype or a layout that transformers.js cannot load."""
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


def config_for(source: Pretrained) -> dict[str, Any]:
    """Return the model's `config.json`, with the entries that transformers.js needs otherwise."""
    return source.settings("config.json") | _class_settings(source) | _label_settings(source)


def _class_settings(source: Pretrained) -> dict[str, Any]:
    """Name a language model's class as such. By its first name, transformers.js would want several files."""
    names = source.settings("config.json").get("architectures") or []
    if source.task != "text-generation" or not names:
        return {}
    return {"architectures": [name.replace("ForConditionalGeneration", "ForCausalLM") for name in names]}


def _label_settings(source: Pretrained) -> dict[str, Any]:
    """Return the entries by which its pipelines score and name labels as those of transformers do."""
    if source.task in ("object-detection", "semantic-segmentation", "token-classification"):
        return {"id2label": {str(number): label for number, label in source.config["id2label"].items()}}
    if gives_one_score(source) and source.config.get("problem_type") != "regression":
        return {"problem_type": "multi_label_classification"}  # Else it takes the softmax of one number.
    return {}


def gives_one_score(source: Pretrained) -> bool:
    return source.task == "text-classification" and len(source.config["id2label"]) == 1


def unused_ports(source: Pretrained, tokenizer: Tokenizer | None) -> Iterator[str]:
    """Yield the inputs and outputs that the model is better off without."""
    yield "pixel_mask"  # Its own is all ones, and of another size than the image.
    if "modules.json" in source.files or (source.output / "modules.json").is_file():
        yield "pooler_output"  # sentence-transformers pools by itself.
    if tokenizer and "attention_mask" not in tokenizer.input_names and not source.generates:
        yield "attention_mask"  # It would give one, where the model was trained to see its padding.
    if source.config["model_type"] == "qwen3_5_text":
        yield "position_ids"  # It would give those of an image's three axes.
