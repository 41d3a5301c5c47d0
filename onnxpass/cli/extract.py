"""`onnxpass extract`."""

import argparse
import re
from pathlib import Path

from onnxpass.cli.storage_flags import add_storage_flags, storage_options
from onnxpass.errors import InputError
from onnxpass.storage.options import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="the ONNX file to read")
    for flag, dest, metavar, text in (
        (
            "--module",
            "modules",
            "PATHS",
            "such as model.layers.3 or layers.8..15; `onnxpass inspect` shows them",
        ),
        ("--from", "starts", "TENSORS", "cut before the readers of these tensors, which become inputs"),
        ("--to", "ends", "TENSORS", "cut after these tensors, which become the outputs"),
    ):
        parser.add_argument(
            flag, dest=dest, action="extend", type=_words, default=[], metavar=metavar, help=text
        )
    parser.add_argument("-o", "--output", metavar="OUT", help="default: MODEL with .PATH.onnx")
    add_storage_flags(parser)


def _words(text: str) -> list[str]:
    if (words := [word.strip() for word in text.split(",") if word.strip()]) or not text:
        return words or [""]  # The root's path is empty.
    raise argparse.ArgumentTypeError("give a name, or several with commas between them")


def execute(args: argparse.Namespace) -> int:
    if bool(args.modules) == bool(args.starts or args.ends):
        raise InputError("say what to extract, either with --module or with --from and --to")
    layout, chosen = storage_options(args), args.output and output_file(args.output)

    from onnxpass.passes.extract import extract, extract_between
    from onnxpass.storage import load, save
    from onnxpass.views.extract import show_extract
    from onnxpass.views.output import stderr, stdout
    from onnxpass.views.transfer import transfer_bar

    model = load(args.model)
    extracted = (
        extract(model, args.modules) if args.modules else extract_between(model, args.starts, args.ends)
    )
    edges = [*(f"from-{name}" for name in args.starts[:1]), *(f"to-{name}" for name in args.ends[:1])]
    paths = [module.path for module in extracted.modules] or edges
    # The path comes from the model, so it must not be able to name a folder.
    label = re.sub(r"[^\w.-]", "_", "-".join(dict.fromkeys([paths[0], paths[-1]])))[-100:] or "root"
    output: Path = chosen or args.model.parent / f"{args.model.stem}.{label}.onnx"
    if output.exists() and output.samefile(args.model):
        raise InputError(f"{output} is the input; choose another -o")
    with transfer_bar(stderr()) as progress:
        saved = save(extracted.model, output, progress=progress, **layout)
    show_extract(stdout(), extracted, saved)
    return 0
