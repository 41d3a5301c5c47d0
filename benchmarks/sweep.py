"""Export every architecture in `architectures.py`, form functions, and compare with PyTorch.

python -m benchmarks.sweep                 the cases that sweep.json lacks, and then the docs' table
python -m benchmarks.sweep llama t5        these cases, again
python -m benchmarks.sweep --again         all cases, again
python -m benchmarks.sweep --plain         the same for the column of torch.onnx.export
python -m benchmarks.sweep --fused         the same for the column of --fuse
python -m benchmarks.sweep --tensorrt      the same for the column of TensorRT's parser
python -m benchmarks.sweep --openvino      the same for the column of OpenVINO

With `--keep DIR` the exports stay in DIR/MODEL_TYPE, and the last three take those that they find there.
The exit status is 1 if a case fails that sweep.json had as passing.
"""

import argparse
import collections
import contextlib
import functools
import gc
import io
import json
import logging
import multiprocessing
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
import transformers

import onnxpass
from benchmarks import consumers
from benchmarks.architectures import CASES, build
from onnxpass.errors import one_line
from onnxpass.exporter.hf.capture.input_specs import HEIGHT, InputFactory
from onnxpass.exporter.hf.capture.parts import ExportPlan
from onnxpass.exporter.hf.capture.plans import plan_for
from onnxpass.exporter.hf.exported import Exported
from onnxpass.exporter.hf.loading.source import load
from onnxpass.exporter.hf.verification import ExportVerifier
from onnxpass.measure.compare import compare
from onnxpass.measure.run.runtime import Runtime
from onnxpass.measure.settings import Settings

Result = dict[str, Any]

_RESULTS = Path(__file__).with_suffix(".json")
_PAGE = Path(__file__).parents[1] / "docs" / "reference" / "sweep.md"
_HEADING = "## Results\n"
_MOST_ERROR = 1e-3


def export_case(model_type: str, keep: Path | None = None) -> Result:
    model = build(model_type)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(checkpoint := Path(folder, "checkpoint"))
        output, passes = Path(keep or folder, model_type), "to-functions{select=auto}"
        exported = onnxpass.export_pretrained(checkpoint, output, passes=passes, verify=True)
        fault = _misplaced_weight(checkpoint) or unshared_blocks(model, exported, CASES[model_type].bodies)
    functions = [function for part in exported.parts for function in part.functions]
    return {
        "passed": not fault,
        "calls": sum(function.calls for function in functions),
        "bodies": len(functions),
        "error": max(output.max_abs_error for output in exported.verification.outputs),
        "on_disk": exported.weights == "on disk" and not any("in memory" in n for n in exported.notes),
        "copied": sum(part.copied_blocks for part in exported.parts),
        "remark": fault or ("fixed image size" if any("fixed size" in n for n in exported.notes) else ""),
    }


def _misplaced_weight(checkpoint: Path) -> str:
    """Both sides of --verify read the same recipes, so those are held to transformers' own loading."""
    ours = load(checkpoint).model
    theirs = type(ours).from_pretrained(checkpoint)
    new, old = ({**m.state_dict(), **dict(m.named_buffers())} for m in (ours, theirs))
    return next((f"{name} is not as loaded" for name in old if not torch.equal(new[name], old[name])), "")


@contextlib.contextmanager
def _exported(model_type: str, keep: Path | None) -> Iterator[tuple[ExportPlan, dict[str, ir.Model], Path]]:
    """How to drive the case, its parts with functions, and a folder for what is made of them."""
    model = build(model_type, attn_implementation="eager")
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(checkpoint := Path(folder, "checkpoint"))  # Marian saves no position table.
        model = type(model).from_pretrained(checkpoint, attn_implementation="eager")
        output = Path(keep or folder, model_type)
        if not any(output.glob("*.onnx")):
            onnxpass.export_pretrained(model, output, passes="to-functions{select=auto}")
        parts = {path.stem: onnxpass.load(path) for path in sorted(output.glob("*.onnx"))}
        plan = plan_for(load(model))
        if not any(HEIGHT in (value.shape or ()) for part in parts.values() for value in part.graph.inputs):
            plan = plan.with_fixed_image_size()
        yield plan, parts, Path(folder)


def _adapted(parts: dict[str, ir.Model], passes: str, folder: Path) -> tuple[dict[str, Path], list[str]]:
    """The file of each part after the passes, and the warnings of the last."""
    paths, warned = {name: folder / f"{name}.onnx" for name in parts}, []
    for name, part in parts.items():
        warned += onnxpass.Pipeline(passes)(part).report.steps[-1].report.warnings
        onnxpass.save(part, paths[name])
    return paths, warned


def tensorrt_case(model_type: str, keep: Path | None = None) -> Result:
    """Give the parts, after the README's flags, to TensorRT's parser."""
    with _exported(model_type, keep) as (_, parts, folder):
        paths, warned = _adapted(parts, consumers.TENSORRT, folder)
        rejection = next(filter(None, map(consumers.rejection_by_tensorrt, paths.values())), "")
    if rejection and warned:
        return {"remark": f"warned: {warned[0].partition(':')[0]}"}
    return {"passed": not rejection, "remark": rejection and f"rejected: {rejection}"}


def openvino_case(model_type: str, keep: Path | None = None) -> Result:
    """Run the fused parts in OpenVINO, and compare them with PyTorch."""
    with _exported(model_type, keep) as (plan, parts, folder):
        paths, _ = _adapted(parts, consumers.OPENVINO, folder)
        try:
            error = consumers.error_in_openvino(plan, paths)
        except RuntimeError as failure:
            return {"remark": f"fails: {consumers.last_words(failure)}"}
    return {"passed": error < _MOST_ERROR, "remark": "" if error < _MOST_ERROR else f"off by {error:.0e}"}


@torch.no_grad()
def fuse_case(model_type: str, keep: Path | None = None) -> Result:
    """Fuse the exported parts, and compare them with PyTorch again."""
    with _exported(model_type, keep) as (plan, parts, _):
        reports = [onnxpass.passes.Fuse()(part).report for part in parts.values()]
        verifier = ExportVerifier(Settings())
        verification = verifier.check(plan, verifier.samples(plan), parts)
    left = [entry for report in reports for entry in report.skipped if entry.kind == "attention"]
    fused = sum(report.fused.get("attention", 0) for report in reports)
    return {
        "passed": bool(verification),
        "fused": fused,
        "attentions": fused + sum(entry.count for entry in left),
        "remark": verification.reason or "; ".join(dict.fromkeys(entry.reason for entry in left)),
    }


def unshared_blocks(model: Any, exported: Exported, most_bodies: int) -> str:
    """Why the model's repeated blocks do not share bodies, or nothing if they do.

    Repeated blocks are the items of one ModuleList that have submodules and print alike. A bare Sequential
    is none, since `auto` passes over mere containers.
    """
    made = [
        [f for step in part.passes for f in getattr(step.report, "functions", ())] for part in exported.parts
    ]
    if not any(len(function.calls) > 1 for functions in made for function in functions):
        return "no function is called twice"
    trees = (onnxpass.module_tree(onnxpass.load(part.files[0])) for part in exported.parts)
    called = {call for functions in made for function in functions for call in function.calls}
    # LLaVA ignores its last vision layer, and a block that only calls functions needs none of its own.
    needed = {
        module.path
        for tree in trees
        for module in tree.walk()
        if module.own_nodes or not called.issuperset(child.path for child in module.children)
    }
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
        plan.expected(plan.sample(InputFactory(model), plan.trials[0]))
    for path, owner in model.named_modules():
        for index, block in enumerate(owner if isinstance(owner, torch.nn.ModuleList) else ()):
            if block in called and any(block.children()) and type(block) is not torch.nn.Sequential:
                groups[path, repr(block)].append(f"{path}.{index}")
    return [paths for paths in groups.values() if len(paths) > 1]


@torch.no_grad()
def export_plainly(model_type: str) -> Result:
    """The easiest useful call: the whole model with no cache, dynamic wherever our two trials differ."""
    model = build(model_type)
    plan = plan_for(load(model))
    small, large = (plan.sample(InputFactory(model), sizes) for sizes in plan.trials)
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


def warm_up() -> None:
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
    def column(tool: str) -> dict[str, Result]:
        return {name: results.get(name, {}).get(tool, {"remark": "not run"}) for name in CASES}

    ours, plain, fused, tensorrt, openvino = map(
        column, ("onnxpass", "plain", "fused", "tensorrt", "openvino")
    )
    passed = {name for name, result in ours.items() if result.get("passed")}
    on_disk = {name for name in passed if ours[name].get("on_disk")}
    copied = {name for name in passed if ours[name].get("copied")}
    causal = {name for name, case in CASES.items() if case.group == "causal language"}
    right = [result for result in fused.values() if result.get("passed")]
    lines = [
        f"{len(passed)} of {len(CASES)} pass. The weights stay on disk for {len(on_disk)}, and blocks are "
        f"copied for {len(copied)}; of the {len(causal)} causal models, {len(on_disk & causal)} and "
        f"{len(copied & causal)}.",
        f"After `--fuse`, {len(right)} still have PyTorch's numbers, with {sum(r['fused'] for r in right)} "
        f"of their {sum(r['attentions'] for r in right)} attentions fused.",
        f"TensorRT's parser takes {_count_passed(tensorrt)}, and OpenVINO gives PyTorch's numbers for "
        f"{_count_passed(openvino)}.",
        f"The plain export is right for {sum(r['remark'].startswith('right') for r in plain.values())}.\n",
        "| Group | Model type | Passed | On disk | Copied | Calls | Bodies | Max error | Remark "
        "| Attention fused | TensorRT | OpenVINO | Plain export |",
        "|---|---|---|---|--:|--:|--:|--:|---|---|---|---|---|",
    ]
    for name, case in CASES.items():
        result = ours[name]
        cells = [
            case.group,
            f"`{name}`",
            "yes" if name in passed else "**no**" if "onnxpass" in results.get(name, {}) else "",
            "yes" if result.get("on_disk") else "no" if "on_disk" in result else "",
        ]
        cells += [result.get(key, "") for key in ("copied", "calls", "bodies")]
        cells += [f"{result['error']:.0e}" if "error" in result else "", result["remark"]]
        cells += [_fused_cell(fused[name]), *(c[name]["remark"] or "yes" for c in (tensorrt, openvino))]
        cells += [plain[name]["remark"]]
        lines.append("| " + " | ".join(str(cell).replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines)


def _count_passed(results: dict[str, Result]) -> str:
    tried = [result for result in results.values() if result["remark"] != "not run"]
    return f"{sum(bool(result.get('passed')) for result in tried)} of {len(tried)}"


def _fused_cell(result: Result) -> str:
    if not result.get("passed"):
        return f"**{result['remark']}**"
    count = f"{result['fused']} of {result['attentions']}" if result["attentions"] else "has none"
    return ": ".join(filter(None, (count, result["remark"])))


def _read(path: Path) -> dict[str, dict[str, Result]]:
    return json.loads(path.read_text()) if path.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--again", action="store_true", help="also run the cases that have a result")
    columns = parser.add_mutually_exclusive_group()
    for tool, text in (
        ("plain", "run torch.onnx.export, and not onnxpass"),
        ("fused", "run --fuse on the exports"),
        ("tensorrt", "give the exports to TensorRT's parser"),
        ("openvino", "run the exports in OpenVINO"),
    ):
        columns.add_argument(f"--{tool}", dest="tool", action="store_const", const=tool, help=text)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="where the exports stay")
    parser.add_argument("--seconds", type=float, default=300, help="the time limit of one case")
    args = parser.parse_args()
    if unknown := [name for name in args.model_types if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}")
    tool = args.tool or "onnxpass"
    cases = {
        "onnxpass": export_case,
        "fused": fuse_case,
        "tensorrt": tensorrt_case,
        "openvino": openvino_case,
    }
    work = functools.partial(cases[tool], keep=args.keep) if tool in cases else export_plainly
    warm_up()
    regressed = []
    for name in args.model_types or CASES:
        if args.model_types or args.again or tool not in _read(_RESULTS).get(name, {}):
            start = time.perf_counter()
            result = in_own_process(work, name, args.seconds)
            print(f"{name} ({time.perf_counter() - start:.0f} s): {result}", flush=True)
            results = _read(_RESULTS)
            earlier = results.setdefault(name, {}).get(tool, {})
            if earlier.get("passed") and not result.get("passed"):
                regressed.append(name)
            results[name][tool] = result
            _RESULTS.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    introduction = _PAGE.read_text().partition(_HEADING)[0]
    _PAGE.write_text(f"{introduction}{_HEADING}\n{table(_read(_RESULTS))}\n")
    if regressed:
        raise SystemExit(f"these cases passed before, and fail now: {', '.join(regressed)}")


if __name__ == "__main__":
    main()
