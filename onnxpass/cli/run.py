"""`onnxpass run`."""

import argparse
import contextlib
import dataclasses
import re
import shlex
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from onnxpass.cli.pass_flags import add_pass_flags, build_pipeline, calibration_hooks
from onnxpass.cli.storage_flags import add_storage_flags, storage_options
from onnxpass.cli.verify import add_verify_flags, settings_if_verifying
from onnxpass.errors import InputError, PassError
from onnxpass.storage.options import output_file

if TYPE_CHECKING:
    from onnxpass.pipeline.hooks import Trail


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
    output, layout = _output_path(args), storage_options(args)

    from onnxpass.gc_pause import collection_paused
    from onnxpass.graph.walking import count_nodes
    from onnxpass.pipeline.hooks import Dump, FoldedModules, SharedWeights, Trail
    from onnxpass.pipeline.runner import Hook, run
    from onnxpass.pipeline.verifying import Unverified, Verifier
    from onnxpass.storage import load, save
    from onnxpass.views.output import print_json, stderr, stdout
    from onnxpass.views.run import RunSummary, show_run
    from onnxpass.views.steps import Spinner
    from onnxpass.views.transfer import transfer_bar

    spinner, trail, saved = Spinner(stderr()), Trail(), None
    # What a user's pass prints must not land in the JSON.
    with collection_paused(), contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        pipeline = build_pipeline(args)
        measures = bool(pipeline.declared_goal().precision)
        verifying = settings_if_verifying(args, wanted=args.verify or args.verify_each, measures=measures)
        with spinner.showing(f"reading {args.model}"):
            model = load(args.model)
        verifier = Verifier(model, verifying, args.model, after_each=args.verify_each) if verifying else None
        nodes_before = count_nodes(model)
        warnings: tuple[str, ...] = ()
        calibrators = calibration_hooks(args, pipeline, of_parts=False)
        dump = args.dump_after and Dump(args.dump_after)
        held = SharedWeights() if args.share_data else None
        hooks: list[Hook | None] = [
            held,
            FoldedModules(pipeline),
            *calibrators,
            trail,
            dump,
            verifier,
            spinner,
        ]
        try:
            with spinner.showing("starting"):
                warnings = run(pipeline, model, [hook for hook in hooks if hook]).report.warnings
            if verifier:
                with spinner.showing("verifying"):
                    if not verifier.finish(model):
                        raise Unverified
        except PassError as error:
            raise PassError(
                f"{error}; nothing was written; to reproduce: {_reproducer(args, trail)}"
            ) from error
        except Unverified:
            pass  # The summary tells, and nothing is saved.
        else:
            if not args.dry_run:
                with transfer_bar(stderr()) as progress:
                    saved = save(model, output, progress=progress, **layout)

    if args.load and not trail.steps:
        warnings += ("no pass ran: --load only makes passes known; name one with -p",)
    seconds = time.perf_counter() - start
    summary = RunSummary.of(args.model, model, nodes_before, trail.steps, warnings, verifier, saved, seconds)
    if (texts := [step.text for step in trail.steps]) != trail.texts:
        note = f"the same file, without a runtime: {shlex.join(['-p', ','.join(texts)])}"
        summary = dataclasses.replace(summary, notes=(*summary.notes, note))
    if args.json:
        print_json(summary)
    else:
        show_run(stdout(), summary)
    return 0 if summary.verification is None else summary.verification.exit_status


def _output_path(args: argparse.Namespace) -> Path:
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
    loads = [word for path in args.load for word in ("--load", str(path))]
    return shlex.join(
        ["onnxpass", "run", str(args.model), *loads, "-p", ",".join(trail.texts), "--dry-run", "-v"]
    )
