"""`onnxpass verify`: compare two models. Its flags also serve `--verify` of the other commands."""

import argparse
import dataclasses
import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from onnxpass.cli.view_flags import add_html_flag
from onnxpass.errors import InputError
from onnxpass.measure.settings import Settings

if TYPE_CHECKING:
    from onnxpass.measure.inputs.data import Data


def add_run_flags(parser: argparse.ArgumentParser, title: str, description: str) -> "argparse._ArgumentGroup":
    """Add the flags that say on what inputs, and with what provider, a model runs. Return their group."""
    group = parser.add_argument_group(title, description)
    group.add_argument(
        "--inputs",
        metavar="PATH",
        help="an .npz file of arrays named like the inputs, or other calibration data",
    )
    group.add_argument(
        "--dim",
        action="append",
        default=[],
        metavar="NAME=N",
        help="an input axis's size (repeatable; globs)",
    )
    group.add_argument("--seed", type=int, default=0, metavar="N", help="of the made inputs (default: 0)")
    group.add_argument("--provider", metavar="NAME", help="onnxruntime's execution provider (default: cpu)")
    group.add_argument(
        "--custom-ops", action="append", default=[], metavar="LIB", help="a library of ops for onnxruntime"
    )
    return group


def add_verify_flags(parser: argparse.ArgumentParser) -> None:
    group = add_run_flags(parser, "verification", "Without --inputs, inputs are made at two sizes.")
    group.add_argument("--rtol", type=float, metavar="X", help="relative tolerance (default: by type)")
    group.add_argument(
        "--atol", type=float, metavar="X", help="absolute tolerance (default: rtol times a typical element)"
    )
    group.add_argument(
        "--max-error",
        type=float,
        metavar="X",
        help="for a lossy model: each output's relative error (default: by pass)",
    )
    group.add_argument(
        "--max-kl", type=float, metavar="X", help="for a lossy model: the KL divergence of logits"
    )
    group.add_argument("--by-module", action="store_true", help="show the error that each module adds")
    group.add_argument(
        "--outputs", action="append", default=[], metavar="NAMES", help="compare only these outputs"
    )


def verify_settings(args: argparse.Namespace) -> Settings:
    given = {field.name: getattr(args, field.name, None) for field in dataclasses.fields(Settings)}
    given["dims"] = dict(read_dim(item) for text in args.dim for item in text.split(",")) or None
    given["outputs"] = [name.strip() for text in args.outputs for name in text.split(",")] or None
    return Settings(**given | {"custom_ops": tuple(args.custom_ops)})  # type: ignore[arg-type]


def settings_if_verifying(
    args: argparse.Namespace, *, wanted: bool, used: Collection[str]
) -> Settings | None:
    """Return the settings if verification is `wanted`, and else refuse all but the `used` ones."""
    settings = verify_settings(args)
    if not wanted and settings != Settings(**{name: getattr(settings, name) for name in used}):
        raise InputError("the verification flags do nothing without --verify; add it")
    return settings if wanted else None


def data_reader(model: Path) -> Callable[[str], "Data"]:
    """Return what reads data for a model's file: arrays, or else through the processor in its folder."""

    @functools.cache
    def read(path: str) -> "Data":
        from onnxpass.measure.inputs.data import holds_arrays, read_arrays

        if holds_arrays(path):
            return read_arrays(path)
        from onnxpass.exporter.raw_data import Preprocessor

        return Preprocessor.beside(model).read(path)

    return read


def with_read_inputs(settings: Settings, read: Callable[[str], "Data"]) -> Settings:
    """Return the settings with the samples that `--inputs` names, unless that is one file of arrays."""
    from onnxpass.measure.inputs.raw import is_raw

    path = settings.inputs
    return (
        dataclasses.replace(settings, inputs=read(path))
        if isinstance(path, str) and is_raw(path)
        else settings
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exit status: 0 if the models are equal, 1 if they differ, 2 if that could not be verified."
    )
    parser.add_argument("first", metavar="A.onnx", help="the reference")
    parser.add_argument("second", metavar="B.onnx", help="the model to compare with it")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_html_flag(parser, "; implies --by-module")
    add_verify_flags(parser)


def execute(args: argparse.Namespace) -> int:
    from onnxpass.measure import Baseline
    from onnxpass.views.output import print_json, stdout
    from onnxpass.views.verification import show_verification

    args.by_module |= args.html is not None
    settings = with_read_inputs(verify_settings(args), data_reader(Path(args.first)))
    verification = Baseline(args.first, settings).check(args.second)
    if args.json:
        print_json(verification)
    else:
        show_verification(stdout(), verification)
    if args.html:
        from onnxpass.views.page.contents import verification_page
        from onnxpass.views.page.writing import write_page

        write_page(args.html, verification_page(args.first, args.second, verification), quietly=args.json)
    return verification.exit_status


def read_dim(text: str) -> tuple[str, int]:
    """Parse the `NAME=N` of a `--dim`."""
    name, _, size = (part.strip() for part in text.rpartition("="))
    if not (name and size.isdecimal() and len(size) < 19):
        raise InputError(f"--dim takes a name and a size, such as batch=2, not {text!r}")
    return name, int(size)
