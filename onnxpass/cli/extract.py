"""`onnxpass extract`: write some modules, or the part between tensors, as a model."""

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
        ("--from", "starts", "TENSORS", "cut before the consumers of these tensors, which become inputs"),
        ("--to", "ends", "TENSORS", "cut after these tensors, which become the outputs"),
    ):
        parser.add_argument(
            flag, dest=dest, action="extend", type=_names, default=[], metavar=metavar, help=text
        )
    parser.add_argument("-o", "--output", metavar="OUT", help="default: MODEL with .PATH.onnx")
    add_storage_flags(parser)


def _names(text: str) -> list[str]:
    """Split a flag's value at its commas. An empty value is the root module's path."""
    if not text:
        return [""]
    names = [word.strip() for word in text.split(",") if word.strip()]
    if not names:
        raise argparse.ArgumentTypeError("give a name, or several with commas between them")
    return names


def _default_output(args: argparse.Namespace, paths: list[str]) -> Path:
    """Name the output after the first and the last extracted module, or else after the tensors."""
    model: Path = args.model
    edges = [*(f"from-{name}" for name in args.starts[:1]), *(f"to-{name}" for name in args.ends[:1])]
    words = paths or edges
    # The words come from the model, so they must not be able to name a folder.
    label = re.sub(r"[^\w.-]", "_", "-".join(dict.fromkeys([words[0], words[-1]])))[-100:] or "root"
    return model.parent / f"{model.stem}.{label}.onnx"


def execute(args: argparse.Namespace) -> int:
    if bool(args.modules) == bool(args.starts or args.ends):
        raise InputError("say what to extract, either with --module or with --from and --to")
    layout = storage_options(args)
    chosen = args.output and output_file(args.output)

    from onnxpass.passes.extract import extract, extract_between
    from onnxpass.storage import load, save
    from onnxpass.views.extract import show_extract
    from onnxpass.views.output import stderr, stdout
    from onnxpass.views.save_progress import save_progress

    model = load(args.model)
    extracted = (
        extract(model, args.modules) if args.modules else extract_between(model, args.starts, args.ends)
    )
    output: Path = chosen or _default_output(args, [module.path for module in extracted.modules])
    if output.exists() and output.samefile(args.model):
        raise InputError(f"{output} is the input; choose another -o")
    with save_progress(stderr()) as progress:
        saved = save(extracted.model, output, progress=progress, **layout)
    show_extract(stdout(), extracted, saved)
    return 0
