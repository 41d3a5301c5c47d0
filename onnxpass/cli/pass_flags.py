"""The flags that say which passes run. Each is short for a piece of pipeline text."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxpass.cli.verify import verify_settings
from onnxpass.errors import InputError
from onnxpass.passes.catalog import CATALOG, TOPICS

if TYPE_CHECKING:
    from onnxpass.measure.calibrate.observing import Calibration
    from onnxpass.pipeline.runner import Pipeline

_TEXT = "-p"


class _AddPass(argparse.Action):
    """Collects pass flags in the order given, as pairs of the pass's name (or `-p`) and its argument."""

    def __call__(
        self, _: argparse.ArgumentParser, args: argparse.Namespace, value: Any, __: Any = None
    ) -> None:
        args.passes = [*args.passes, (self.const, value if self.nargs is None else None)]


def add_pass_flags(parser: argparse.ArgumentParser, *, without: str = "") -> None:
    """Add the catalog's flags, `-p`, `--load` and those of calibration. The flag `without` is left out."""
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
    add_load_flag(group)
    _add_calibration_flags(parser)


def _add_calibration_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "calibration", "With data, --max-error keeps the worst modules in floats until it is met."
    )
    group.add_argument(
        "--activations",
        metavar="TYPE",
        help="with --quantize: int8 or fp8, which need data, dynamic, or none",
    )
    data_help = "real samples: .npz files, or text, JSON Lines, images or WAV files for the model's processor"
    group.add_argument("--calibration-data", metavar="PATH", help=data_help)
    calibrate_help = (
        "with --quantize and no data: let a language model sample its own text. With --precision: fail "
        "unless the model can be run to measure its ranges, or do not run it (default: run it if possible)"
    )
    group.add_argument("--calibrate", action=argparse.BooleanOptionalAction, help=calibrate_help)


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
    return Pipeline(steps)


def check_calibration_flags(args: argparse.Namespace, pipeline: "Pipeline") -> None:
    """Refuse the flags of calibration that contradict each other, or that no pass would read."""
    goal = pipeline.declared_goal()
    if args.calibrate is False and args.calibration_data is not None:
        raise InputError("--no-calibrate contradicts --calibration-data; keep one")
    if args.calibrate is False and not goal.precision:
        raise InputError("--no-calibrate does nothing without --precision; add --precision float16")
    if (args.calibrate or args.calibration_data is not None) and not goal.calibrates:
        flag = "--calibrate" if args.calibrate else "--calibration-data"
        raise InputError(f"{flag} does nothing without --precision or --quantize; add one")


def _passes_with(pipeline: "Pipeline", option: str) -> list[Any]:
    from onnxpass.framework.base import Pass
    from onnxpass.framework.options import options_of

    return [step for step in pipeline.passes if isinstance(step, Pass) and option in options_of(type(step))]


def with_activations(pipeline: "Pipeline", kind: str | None) -> "Pipeline":
    """Set the option `activations` of the passes that have it, if a kind is given."""
    from onnxpass.pipeline.runner import Pipeline

    if not kind:
        return pipeline
    takers = _passes_with(pipeline, "activations")
    if not takers:
        raise InputError("--activations does nothing without --quantize; add --quantize int8")
    steps: Sequence[Any] = pipeline.passes
    return Pipeline(dataclasses.replace(step, activations=kind) if step in takers else step for step in steps)


def calibration_of(
    args: argparse.Namespace, pipeline: "Pipeline", progress: Callable[[str, float], None]
) -> "Calibration | None":
    """Return what the flags say about measuring, if any pass measures."""
    if not pipeline.declared_goal().calibrates:
        return None
    from onnxpass.measure.calibrate.observing import Calibration

    settings = verify_settings(args)
    return Calibration(settings, args.calibrate, data=args.calibration_data, progress=progress)


def flags_for_measuring(args: argparse.Namespace, pipeline: "Pipeline") -> set[str]:
    """Return the verification's settings that the passes read too."""
    goal = pipeline.declared_goal()
    used = set()
    if goal.precision and args.calibrate is not False:
        used |= {"inputs", "dims", "seed", "custom_ops"}
    has_data = args.calibrate or args.calibration_data is not None or goal.data is not None
    if has_data and _passes_with(pipeline, "max_error"):
        used |= {"max_error", "max_kl", "seed", "custom_ops"}
    return used
