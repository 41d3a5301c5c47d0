"""The flags that say which passes run. Each is short for a piece of pipeline text."""

import argparse
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxpass.cli.verify import verify_settings
from onnxpass.errors import InputError
from onnxpass.passes.catalog import CATALOG, TOPICS

if TYPE_CHECKING:
    from onnxpass.pipeline.hooks import Calibrator
    from onnxpass.pipeline.runner import Pipeline

_TEXT = "-p"


class _AddPass(argparse.Action):
    """Collects pass flags in the order given, as pairs of the pass's name (or `-p`) and its argument."""

    def __call__(
        self, _: argparse.ArgumentParser, args: argparse.Namespace, value: Any, __: Any = None
    ) -> None:
        args.passes = [*args.passes, (self.const, value if self.nargs is None else None)]


def add_pass_flags(parser: argparse.ArgumentParser, *, without: str = "") -> None:
    """Add the catalog's flags, `-p`, `--calibrate` and `--load`. The flag `without` is left out."""
    common: dict[str, Any] = {"action": _AddPass, "dest": "passes", "default": []}
    for topic, entries in TOPICS.items():
        group = parser.add_argument_group(f"passes for {topic}")
        for name, entry in entries.items():
            if entry.flag and (flag := entry.flag_for(name)) != without:
                nargs = None if entry.argument else 0
                group.add_argument(
                    flag, const=name, nargs=nargs, metavar=entry.argument, help=entry.flag, **common
                )
    group = parser.add_argument_group(
        "pipelines", "Passes run in the order given. `onnxpass passes` lists them all, with their options."
    )
    text_help = "passes as text, such as 'to-functions{select=auto,share=exact}', or @FILE"
    group.add_argument(_TEXT, "--pipeline", const=_TEXT, metavar="TEXT", help=text_help, **common)
    calibrate_help = (
        "with --precision: fail unless the model can be run to measure its ranges, or do not run it "
        "(default: run it if that is possible)"
    )
    group.add_argument("--calibrate", action=argparse.BooleanOptionalAction, help=calibrate_help)
    add_load_flag(group)


def add_load_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--load",
        type=Path,
        action="append",
        default=[],
        metavar="FILE.py",
        help="run a file that defines passes or targets",
    )


def load_files(args: argparse.Namespace) -> None:
    from onnxpass.pipeline.user_files import load_passes

    for path in args.load:
        load_passes(path)


def _lateness(name: str) -> tuple[bool, bool]:
    from onnxpass.framework.base import traits_of
    from onnxpass.pipeline import registry

    traits = None if name == _TEXT else traits_of(registry.find(name))
    return (traits.runs_last, traits.runs_late) if traits else (False, False)


def build_pipeline(args: argparse.Namespace) -> "Pipeline":
    from onnxpass.pipeline import registry
    from onnxpass.pipeline.runner import Pipeline
    from onnxpass.pipeline.text import PipelineText
    from onnxpass.pipeline.user_files import read_pipeline_file

    load_files(args)
    steps: list[object] = []
    # What a consumer needs must hold of the final model, wherever its flag stands.
    flags = sorted(args.passes, key=lambda flag: _lateness(flag[0]))
    for name, adjacent in itertools.groupby(flags, key=lambda flag: flag[0]):
        values = [value for _, value in adjacent]
        if name == _TEXT:
            steps += (
                PipelineText(read_pipeline_file(Path(v[1:])), v[1:]) if v.startswith("@") else v
                for v in values
            )
            continue
        make: Any = registry.find(name)
        entry = CATALOG[name]
        if len(values) > 1 and entry.argument and not entry.takes_lists:
            raise InputError(f"{entry.flag_for(name)} is given twice; run once for each")
        try:
            steps += [make(",".join(values))] if entry.argument else [make() for _ in values]
        except InputError as error:
            raise InputError(f"{entry.flag_for(name)}: {error}") from error
    pipeline = Pipeline(steps)
    if args.calibrate is not None and not pipeline.declared_goal().precision:
        flag = "--calibrate" if args.calibrate else "--no-calibrate"
        raise InputError(f"{flag} does nothing without --precision; add --precision float16")
    return pipeline


def calibration_hooks(
    args: argparse.Namespace, pipeline: "Pipeline", *, of_parts: bool
) -> list["Calibrator"]:
    """Return the hook that hands `--inputs` and the like to the passes that measure, if there are any."""
    from onnxpass.pipeline.hooks import Calibrator

    if not pipeline.declared_goal().precision:
        return []
    return [Calibrator(verify_settings(args), wanted=args.calibrate, of_parts=of_parts)]
