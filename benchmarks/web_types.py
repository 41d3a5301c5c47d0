"""Export a tiny model of each type that transformers.js has, and compare it in Chromium with PyTorch.

python -m benchmarks.web_types                 all types, each for the first of its tasks
python -m benchmarks.web_types llama lfm2      these types
"""

import argparse
import logging
import tempfile
import warnings
from pathlib import Path

import transformers

import onnxpass
from benchmarks.all_types import build_tiny
from benchmarks.architectures import CASES, tiny_config
from onnxpass.errors import OnnxPassError, one_line
from onnxpass.exporter.hf.loading import tasks
from onnxpass.targets.transformers_js.model_types import has_model_type
from tests.web.judging import browser_error
from tests.web.serving import DEVICES, BrowserError, Web, web_page

# The share of the results' spread. The software adapter's sines and cosines have only 11 bits.
_MOST_ERROR = 0.003
_QWEN_VL = CASES["qwen2_5_vl"].settings
_SETTINGS = {
    "glm_moe_dsa": {"num_key_value_heads": 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_hidden_layers": 4},
    "qwen2_vl": _QWEN_VL
    | {
        "text_config": _QWEN_VL["text_config"] | {"model_type": "qwen2_vl_text"},
        "vision_config": {"model_type": "qwen2_vl_vision", "depth": 2, "embed_dim": 32},
    },
    "qwen3_5_moe": {"image_token_id": 9, "vision_start_token_id": 11},
    "smolvlm": {"image_token_id": 9},
    "vision-encoder-decoder": {
        "encoder": tiny_config("vit").to_dict(),
        "decoder": tiny_config("trocr", is_decoder=True, add_cross_attention=True).to_dict(),
    },
    "youtu": {"num_key_value_heads": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def task_by_model_type() -> dict[str, tasks.Task]:
    """Return each type that both libraries have for a task with a head, with the first such task."""
    found = {}
    for model_type in sorted(transformers.CONFIG_MAPPING.keys()):
        own = tasks.tasks_of(argparse.Namespace(model_type=model_type))
        if shared := [
            task for task in own if task is not tasks.TASKS[-1] and has_model_type(task.name, model_type)
        ]:
            found[model_type] = shared[0]
    return found


def try_type(web: Web, model_type: str, task: tasks.Task, devices: list[str]) -> str:
    """Return the verdict on each device, or why the type did not get that far."""
    try:
        model = build_tiny(model_type, task, **_SETTINGS.get(model_type, {}))
    except LookupError as error:
        return f"no tiny model: {error}"
    with tempfile.TemporaryDirectory() as folder:
        try:
            passes = "to-functions{auto},fuse,target{transformers.js}"
            onnxpass.export_pretrained(model, folder, task=task.name, passes=passes)
        except OnnxPassError as error:
            return f"refused: {one_line(error, 200)}"
        verdicts = []
        for device in devices:
            try:
                error = browser_error(web, model, Path(folder), task.name, device=device)
                verdicts.append(f"{device} {'right' if error < _MOST_ERROR else 'WRONG'} ({error:.0e})")
            except BrowserError as failure:
                verdicts.append(f"{device} FAILS: {one_line(failure, 400)}")
    return ", ".join(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.web_types", description=__doc__)
    parser.add_argument("types", nargs="*")
    parser.add_argument("--devices", default=",".join(DEVICES), help="default: %(default)s")
    args = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    known = task_by_model_type()
    with web_page() as web:
        for model_type in args.types or known:
            verdict = try_type(web, model_type, known[model_type], args.devices.split(","))
            print(f"{model_type} ({known[model_type].name}): {verdict}", flush=True)


if __name__ == "__main__":
    main()
