"""Export every architecture in `architectures.py`, form functions, and compare with PyTorch.

python -m benchmarks.sweep                 the cases that sweep.json lacks, and then the docs' table
python -m benchmarks.sweep llama t5        these cases, again
python -m benchmarks.sweep --again         all cases, again
python -m benchmarks.sweep --plain         the same for the column of torch.onnx.export
"""

import argparse
import collections
import contextlib
import gc
import io
import json
import logging
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

import onnxpass
from benchmarks.architectures import CASES, build
from onnxpass.errors import one_line
from onnxpass.exporter.hf.inputs import Maker
from onnxpass.exporter.hf.loading import load
from onnxpass.exporter.hf.plans import plan_for
from onnxpass.exporter.hf.report import Exported
from onnxpass.verifier.compare import compare
from onnxpass.verifier.runtime import Runtime

Result = dict[str, Any]

_RESULTS = Path(__file__).with_suffix(".json")
_PAGE = Path(__file__).parents[1] / "docs" / "sweep.md"
_HEADING = "## Results\n"


def export_case(model_type: str) -> Result:
    model = build(model_type)
    with tempfile.TemporaryDirectory() as folder:
        exported = onnxpass.export_pretrained(model, folder, passes="to-functions{select=auto}", verify=True)
        unshared = unshared_blocks(model, exported, CASES[model_type].bodies)
    functions = [function for part in exported.parts for function in part.functions]
    return {
        "passed": not unshared,
        "calls": sum(function.calls for function in functions),
        "bodies": len(functions),
        "error": max(output.max_abs_error for output in exported.verification.outputs),
        "remark": unshared or ("fixed image size" if exported.notes else ""),
    }


def unshared_blocks(model: Any, exported: Exported, most_bodies: int) -> str:
    """Why the model's repeated blocks do not share bodies, or nothing if they do.

    Repeated blocks are the items of one ModuleList that have submodules and print alike.
    """
    made = [
        [f for step in part.passes for f in getattr(step.report, "functions", ())] for part in exported.parts
    ]
    if not any(len(function.calls) > 1 for functions in made for function in functions):
        return "no function is called twice"
    trees = (onnxpass.module_tree(onnxpass.load(part.files[0])) for part in exported.parts)
    needed = {module.path for tree in trees for module in tree.walk()}  # LLaVA ignores its last vision layer.
    for paths in _repeated_blocks(model):
        bodies = [{p: f.name for f in functions for p in f.calls if p in paths} for functions in made]
        for path in sorted(needed.intersection(paths)):
            if not any(f"{path}.".startswith(f"{call}.") for fs in made for f in fs for call in f.calls):
                return f"{path} is not a function, nor inside one"
        if (count := max(len(set(called.values())) for called in bodies)) > most_bodies:
            return f"{paths[0]} and its like have {count} bodies"
    return ""


def _repeated_blocks(model: Any) -> list[list[str]]:
    """Those that the model calls. Some heads serve only in training."""
    called, groups = set(), collections.defaultdict(list)
    plan = plan_for(load(model))
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: called.add(module)):
        plan.expected(plan.sample(Maker(model), plan.trials[0]))
    for path, owner in model.named_modules():
        for index, block in enumerate(owner if isinstance(owner, torch.nn.ModuleList) else ()):
            if block in called and any(block.children()):
                groups[path, repr(block)].append(f"{path}.{index}")
    return [paths for paths in groups.values() if len(paths) > 1]


@torch.no_grad()
def export_plainly(model_type: str) -> Result:
    """The easiest useful call: the whole model with no cache, dynamic wherever our two trials differ."""
    model = build(model_type)
    plan = plan_for(load(model))
    small, large = (plan.sample(Maker(model), sizes) for sizes in plan.trials)
    for module in model.modules():  # T5's decoder has a config of its own.
        if hasattr(module, "config"):
            module.config.use_cache = False
    shapes = {
        name: {
            axis: torch.export.Dim.AUTO
            for axis, size in enumerate(x.shape)
            if size != small[name].shape[axis]
        }
        for name, x in large.items()
    }
    try:
        program = torch.onnx.export(model, kwargs=large, dynamic_shapes=shapes, dynamo=True, verbose=False)
    except Exception as error:
        return {"remark": f"fails ({type(error.__cause__ or error).__name__})"}
    names = [value.name for value in program.model.graph.inputs]
    for sample, when in ((large, ""), (small, " at another size")):
        try:
            (results,) = Runtime().run(program.model, [{name: sample[name].numpy() for name in names}])
        except onnxpass.InputError:
            return {"remark": f"does not run{when}"}
        expected, actual = model(**sample)[0].numpy(), next(iter(results.values()))
        if "position_ids" in sample or plan.source.task.name == "text-generation":
            expected, actual = (
                logits[sample["attention_mask"].bool().numpy()] for logits in (expected, actual)
            )
        if not compare(expected, actual, rtol=1e-3).close:
            return {"remark": f"wrong{when}"}
    return {"remark": f"right, {len(program.model.graph):,} nodes"}


def in_own_process(work: Callable[[str], Result], model_type: str, seconds: float) -> Result:
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(work, model_type, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(seconds) else {"remark": f"took over {seconds:.0f} s"}
    except EOFError:
        return {"remark": "the process died"}
    finally:
        process.kill()
        process.join()


def _report(work: Callable[[str], Result], model_type: str, sender: Any) -> None:
    with contextlib.redirect_stderr(io.StringIO()):
        try:
            sender.send(work(model_type))
        except Exception as error:
            sender.send(
                {"remark": one_line(error).replace(str(Path(transformers.__file__).parents[1]), "...")}
            )


def _warm_up() -> None:
    """Pay once, before the forks, for the imports and tables that a first export needs."""
    torch.set_num_threads(1)
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    model, example = build("llama").model.layers[0].mlp, (torch.ones(2, 32),)
    torch.onnx.export(model, example, dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False)
    onnxpass.export(model, example, dynamic_shapes=({0: "batch"},))
    gc.collect()
    gc.freeze()


def table(results: dict[str, dict[str, Result]]) -> str:
    passed = sum(bool(results.get(name, {}).get("onnxpass", {}).get("passed")) for name in CASES)
    plain = [
        result["plain"]["remark"].startswith("right") for result in results.values() if "plain" in result
    ]
    share = "" if len(plain) == len(CASES) else f" of the {len(plain)} that it was run on"
    lines = [
        f"{passed} of {len(CASES)} pass. The plain export is right for {sum(plain)}{share}.\n",
        "| Group | Model type | Passed | Calls | Bodies | Max error | Remark | Plain export |",
        "|---|---|---|--:|--:|--:|---|---|",
    ]
    for name, case in CASES.items():
        ours, theirs = (
            results.get(name, {}).get(tool, {"remark": "not run"}) for tool in ("onnxpass", "plain")
        )
        numbers = [ours["calls"], ours["bodies"], f"{ours['error']:.0e}"] if "error" in ours else [""] * 3
        cells = [case.group, f"`{name}`", "yes" if ours.get("passed") else "**no**", *numbers]
        cells += [result["remark"].replace("|", "\\|") for result in (ours, theirs)]
        lines.append(f"| {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _read(path: Path) -> dict[str, dict[str, Result]]:
    return json.loads(path.read_text()) if path.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--again", action="store_true", help="also run the cases that have a result")
    parser.add_argument("--plain", action="store_true", help="run torch.onnx.export, and not onnxpass")
    parser.add_argument("--seconds", type=float, default=300, help="the time limit of one case")
    args = parser.parse_args()
    if unknown := [name for name in args.model_types if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}")
    tool, work = ("plain", export_plainly) if args.plain else ("onnxpass", export_case)
    _warm_up()
    for name in args.model_types or CASES:
        if args.model_types or args.again or tool not in _read(_RESULTS).get(name, {}):
            start = time.perf_counter()
            result = in_own_process(work, name, args.seconds)
            print(f"{name} ({time.perf_counter() - start:.0f} s): {result}", flush=True)
            results = _read(_RESULTS)
            results.setdefault(name, {})[tool] = result
            _RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    introduction = _PAGE.read_text().partition(_HEADING)[0]
    _PAGE.write_text(f"{introduction}{_HEADING}\n{table(_read(_RESULTS))}\n")


if __name__ == "__main__":
    main()
