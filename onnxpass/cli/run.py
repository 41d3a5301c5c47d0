"""`onnxpass run`: load a model, run passes on it, verify it if asked, and save it."""

import argparse
import contextlib
import dataclasses
import re
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from onnxpass.cli.pass_flags import (
    add_pass_flags,
    build_pipeline,
    calibration_of,
    check_calibration_flags,
    flags_for_measuring,
    with_activations,
)
from onnxpass.cli.storage_flags import add_storage_flags, storage_options
from onnxpass.cli.verify import add_verify_flags, data_reader, settings_if_verifying, with_read_inputs
from onnxpass.errors import InputError, PassError
from onnxpass.storage.options import output_file

if TYPE_CHECKING:
    import onnx_ir as ir

    from onnxpass.measure.calibrate.observing import Calibration
    from onnxpass.measure.settings import Settings
    from onnxpass.pipeline.hooks import Trail
    from onnxpass.pipeline.runner import Pipeline
    from onnxpass.pipeline.verifying import Verifier
    from onnxpass.views.run import RunSummary
    from onnxpass.views.steps import Spinner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s MODEL [-o OUT] [passes] [weights] [--verify]"
    parser.add_argument("model", type=Path, metavar="MODEL", help="the ONNX file to read")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("-o", "--output", metavar="OUT", help="default: MODEL with .out.onnx")
    where.add_argument("--in-place", action="store_true", help="replace MODEL, all at once or not at all")
    parser.add_argument(
        "--dry-run", action="store_true", help="run the passes and report, but write no model"
    )
    parser.add_argument("--dump-after", type=Path, metavar="DIR", help="also save the model after each pass")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    add_pass_flags(parser)
    add_storage_flags(parser)
    parser.add_argument("--verify", action="store_true", help="write only if onnxruntime gives equal results")
    parser.add_argument(
        "--verify-each", action="store_true", help="verify after every pass, and name the culprit"
    )
    add_verify_flags(parser)


def execute(args: argparse.Namespace) -> int:
    start = time.perf_counter()
    output = _output_path(args)
    layout = storage_options(args)

    from onnxpass.gc_pause import collection_paused
    from onnxpass.graph.walking import count_nodes
    from onnxpass.pipeline.hooks import Trail
    from onnxpass.pipeline.verifying import Verifier
    from onnxpass.storage import load, save
    from onnxpass.views.output import stderr
    from onnxpass.views.run import RunSummary
    from onnxpass.views.save_progress import save_progress
    from onnxpass.views.steps import Spinner

    spinner = Spinner(stderr())
    trail = Trail()
    saved = None
    # What a user's pass prints must not land in the JSON.
    with collection_paused(), contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        pipeline = with_activations(build_pipeline(args), args.activations)
        check_calibration_flags(args, pipeline)
        verifying, calibration = _measuring(args, pipeline, spinner)
        with spinner.showing(f"reading {args.model}"):
            model = load(args.model)
        verifier = Verifier(model, verifying, args.model, after_each=args.verify_each) if verifying else None
        nodes_before = count_nodes(model)
        may_save, warnings = _rewrite(args, pipeline, model, trail, calibration, verifier, spinner)
        if may_save and not args.dry_run:
            with save_progress(stderr()) as progress:
                saved = save(model, output, progress=progress, **layout)

    if args.load and not trail.steps:
        warnings += ("no pass ran: --load only makes passes known; name one with -p",)
    seconds = time.perf_counter() - start
    summary = RunSummary.of(args.model, model, nodes_before, trail.steps, warnings, verifier, saved, seconds)
    has_data = any(getattr(s.report, "held_back", None) for s in trail.steps)
    _report(summary, trail, has_data=has_data, as_json=args.json)
    return 0 if summary.verification is None else summary.verification.exit_status


def _measuring(
    args: argparse.Namespace, pipeline: "Pipeline", spinner: "Spinner"
) -> tuple["Settings | None", "Calibration | None"]:
    """Return the settings of verifying and of calibrating. Data that cannot be read is refused now."""
    read = data_reader(args.model)
    wanted = args.verify or args.verify_each
    verifying = settings_if_verifying(args, wanted=wanted, used=flags_for_measuring(args, pipeline))
    calibration = calibration_of(args, pipeline, spinner.progress)
    if calibration is not None:
        settings = with_read_inputs(calibration.settings, read)
        calibration = dataclasses.replace(calibration, settings=settings, read=read)
        if args.calibration_data is not None:
            with spinner.showing(f"reading {args.calibration_data}"):
                calibration.read_data()
    return verifying and with_read_inputs(verifying, read), calibration


def _rewrite(
    args: argparse.Namespace,
    pipeline: "Pipeline",
    model: "ir.Model",
    trail: "Trail",
    calibration: "Calibration | None",
    verifier: "Verifier | None",
    spinner: "Spinner",
) -> tuple[bool, tuple[str, ...]]:
    """Run the passes and the verifier. Return whether the model may be saved, and the warnings."""
    from onnxpass.pipeline.hooks import Calibrator, Dump, FoldedModules, SharedWeights
    from onnxpass.pipeline.runner import Hook, run
    from onnxpass.pipeline.verifying import Unverified

    hooks: list[Hook | None] = [
        SharedWeights() if args.share_data else None,
        FoldedModules(pipeline),
        Calibrator(calibration) if calibration else None,
        trail,
        Dump(args.dump_after) if args.dump_after else None,
        verifier,
        spinner,
    ]
    warnings: tuple[str, ...] = ()
    try:
        with spinner.showing("starting"):
            warnings = run(pipeline, model, [hook for hook in hooks if hook]).report.warnings
        if verifier is None:
            return True, warnings
        with spinner.showing("verifying"):
            return bool(verifier.finish(model)), warnings
    except PassError as error:
        raise PassError(f"{error}; nothing was written; to reproduce: {_reproducer(args, trail)}") from error
    except Unverified:
        return False, warnings  # The summary says which pass it was.


def _report(summary: "RunSummary", trail: "Trail", *, has_data: bool, as_json: bool) -> None:
    """Print the summary. If passes measured the model, add the pipeline text that has what they found."""
    from onnxpass.views.output import print_json, stdout
    from onnxpass.views.run import show_run

    texts = [step.text for step in trail.steps]
    if texts != trail.texts:
        how = "with the same data and no search" if has_data else "without a runtime"
        note = f"the same file, {how}: {shlex.join(['-p', ','.join(texts)])}"
        summary = dataclasses.replace(summary, notes=(*summary.notes, note))
    if as_json:
        print_json(summary)
    else:
        show_run(stdout(), summary)


def _output_path(args: argparse.Namespace) -> Path:
    """Return the file to write, refusing to overwrite the input without `--in-place`."""
    model: Path = args.model
    if (
        args.dump_after
        and model.resolve().parent == args.dump_after.resolve()
        and re.match(r"\d+-", model.name)
    ):
        raise InputError(f"a dump could replace {model}; give --dump-after another folder")
    if args.in_place:
        return model
    output = output_file(args.output or model.parent / f"{model.stem}.out.onnx")
    if output.exists() and model.exists() and output.samefile(model):
        raise InputError(f"{output} is the input; pass --in-place to replace it, or choose another -o")
    return output


def _reproducer(args: argparse.Namespace, trail: "Trail") -> str:
    """Return a command line that runs the passes again, up to the one that failed."""
    loads = [word for path in args.load for word in ("--load", str(path))]
    return shlex.join(
        ["onnxpass", "run", str(args.model), *loads, "-p", ",".join(trail.texts), "--dry-run", "-v"]
    )
