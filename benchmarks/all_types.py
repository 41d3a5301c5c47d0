"""Export every model type that transformers has a class of for one of our tasks, and say why any is refused.

python -m benchmarks.all_types                      the types that have no result yet
python -m benchmarks.all_types mamba rwkv           these types, again
python -m benchmarks.all_types --task fill-mask     only the types of this task

Each type is tried for the first task that it has a class for. The results are kept in the file that
`--results` names, so that a run can be stopped and continued, and are printed as a table at the end.
"""

import argparse
import collections
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import onnxpass
from benchmarks import sweep
from benchmarks.architectures import CASES, randomized, tiny_config
from onnxpass.errors import one_line
from onnxpass.exporter.hf.loading import tasks

_MOST_PARAMETERS = 20_000_000
_LAYERS = 4
# Sizes that the usual tiny config leaves as they are, and that models of a few kinds need shrunk too.
_MORE_SIZES = {
    name: size
    for size, names in {
        1: "n_groups mamba_n_groups n_shared_experts attn_layer_offset",
        2: "linear_num_key_heads moe_topk moe_k attn_layer_period",
        4: "linear_num_value_heads linear_num_heads mamba_n_heads mamba_num_heads moe_num_experts",
        8: "state_size mamba_d_state ssm_state_size qk_rope_head_dim qk_nope_head_dim v_head_dim kv_channels "
        "linear_head_dim linear_key_head_dim linear_value_head_dim index_head_dim chunk_size "
        "mamba_chunk_size",
        16: "kv_lora_rank q_lora_rank mamba_d_head mamba_head_dim",
        32: "out_hidden_size emb_dim",
        64: "mamba_d_ssm",
    }.items()
    for name in names.split()
}


def task_by_model_type() -> dict[str, tasks.Task]:
    """Return each model type that an Auto class of one of our tasks loads, with the first such task."""
    found = {}
    for model_type in transformers.CONFIG_MAPPING.keys():  # noqa: SIM118  It cannot be iterated itself.
        if own := tasks.tasks_of(argparse.Namespace(model_type=model_type)):
            found[model_type] = own[0]
    return dict(sorted(found.items()))


def _settings_to_try(model_type: str) -> Iterator[dict[str, Any]]:
    """Yield the sweep's own settings for the type, if it has any, and then ones derived from its defaults."""
    if model_type in CASES:
        yield CASES[model_type].settings
    derived = _derived_settings(transformers.CONFIG_MAPPING[model_type]())
    yield derived
    yield derived | {"num_key_value_heads": 4}  # Latent attention groups no heads.
    yield {}


def _derived_settings(config: Any) -> dict[str, Any]:
    """Return settings that shrink this default config and its parts, and keep each kind of layer."""
    defaults = config.to_dict()
    settings: dict[str, Any] = {
        n: size for n, size in _MORE_SIZES.items() if isinstance(defaults.get(n), int)
    }
    for name, value in defaults.items():
        part = getattr(config, name, None)
        if name.endswith("_config") and getattr(part, "model_type", None) in transformers.CONFIG_MAPPING:
            settings[name] = {"model_type": part.model_type, **_derived_settings(part)}
        elif isinstance(value, list) and len(value) == defaults.get("num_hidden_layers"):
            kinds = [entry for index, entry in enumerate(value) if entry not in value[:index]]
            settings |= {name: (kinds * _LAYERS)[:_LAYERS], "num_hidden_layers": _LAYERS}
        elif isinstance(value, list | tuple):
            settings[name] = value  # It has an entry for each stage, and is not to become one number.
    return settings


def build_tiny(model_type: str, task: tasks.Task, **given: Any) -> Any:
    """Return a tiny model with random weights. Raises `LookupError` if no config that we derive gives one."""
    problems = []
    try:
        candidates = list(_settings_to_try(model_type))
    except Exception as error:  # A config may have no defaults, or need a package.
        raise LookupError(one_line(error, 150)) from error
    for settings in candidates:
        try:
            config = tiny_config(model_type, **settings | given)
            loader = getattr(transformers, tasks.auto_class(task, config))
            with torch.device("meta"):
                size = loader.from_config(config).num_parameters()
            if size <= _MOST_PARAMETERS:
                torch.manual_seed(0)
                return randomized(loader.from_config(config))
            problems.append(f"it still has {size:,} parameters")
        except Exception as error:  # The model's own code may fail in any way.
            problems.append(one_line(error, 150))
    raise LookupError(problems[0])


def try_type(model_type: str) -> sweep.Result:
    """Return the type's task, its verdict, and the cause unless that is "right"."""
    task = task_by_model_type()[model_type]
    verdict, remark = _export(model_type, task)
    return {"task": task.name, "verdict": verdict, "remark": remark}


def _export(model_type: str, task: tasks.Task) -> tuple[str, str]:
    try:
        model = build_tiny(model_type, task)
    except LookupError as error:
        return "not built", str(error)
    with tempfile.TemporaryDirectory() as folder:
        try:
            onnxpass.export_pretrained(
                model, folder, task=task.name, passes="to-functions{auto}", verify=True
            )
        except onnxpass.VerificationError as error:
            return "not verified", one_line(error, 300)
        except (onnxpass.ExportError, onnxpass.InputError) as error:
            return "refused", one_line(error, 300)
    return "right", ""


def table(results: dict[str, sweep.Result]) -> str:
    """Return the count of each verdict, and a row for each type that is not right."""
    counts = collections.Counter(result["verdict"] for result in results.values())
    lines = [", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()), ""]
    lines += ["| Model type | Task | Verdict | Cause |", "|---|---|---|---|"]
    for name, result in sorted(results.items()):
        if result["verdict"] != "right":
            cause = result["remark"].replace("|", "\\|")
            lines.append(f"| `{name}` | {result['task']} | {result['verdict']} | {cause} |")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--task", choices=[task.name for task in tasks.TASKS])
    parser.add_argument("--results", type=Path, default=Path("all_types.json"), help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=300, help="the time limit of one type")
    args = parser.parse_args()
    known = task_by_model_type()
    if unknown := [name for name in args.model_types if name not in known]:
        parser.error(f"transformers has no model of the type {unknown[0]!r} for any of our tasks")
    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    missing = [name for name, task in known.items() if name not in results and args.task in (None, task.name)]
    sweep.warm_up()
    for name in args.model_types or missing:
        crashed = {"task": known[name].name, "verdict": "crashed"}
        results[name] = crashed | sweep.in_own_process(try_type, name, args.seconds)
        print(f"{name}: {results[name]['verdict']}", flush=True)
        args.results.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    print(f"\n{len(results)} of {len(known)} types tried: {table(results)}")


if __name__ == "__main__":
    main()
