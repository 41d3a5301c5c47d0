"""`onnxpass extract`."""

import argparse
import re
from pathlib import Path

from onnxpass.cli.storage_flags import add_storage_flags, storage_options
from onnxpass.errors import InputError
from onnxpass.storage.options import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the ONNX file to read")
    parser.add_argument(
        "--module",
        required=True,
        metavar="PATH",
        help="such as model.layers.3; `onnxpass inspect` shows them",
    )
    parser.add_argument("-o", "--output", metavar="OUT", help="default: MODEL with .PATH.onnx")
    add_storage_flags(parser)


def execute(args: argparse.Namespace) -> int:
    layout, chosen = storage_options(args), args.output and output_file(args.output)

    from onnxpass.outlining.extract import extract
    from onnxpass.storage import load, save
    from onnxpass.views.extract import show_extract
    from onnxpass.views.output import stderr, stdout
    from onnxpass.views.transfer import transfer_bar

    extracted = extract(load(args.model), args.module)
    # The path comes from the model, so it must not be able to name a folder.
    label = re.sub(r"[^\w.-]", "_", extracted.module.path)[-100:] or "root"
    output: Path = chosen or args.model.parent / f"{args.model.stem}.{label}.onnx"
    if output.exists() and output.samefile(args.model):
        raise InputError(f"{output} is the input; choose another -o")
    with transfer_bar(stderr()) as progress:
        saved = save(extracted.model, output, progress=progress, **layout)
    show_extract(stdout(), extracted, saved)
    return 0
