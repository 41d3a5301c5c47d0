"""`onnxpass inspect`."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="an ONNX file; its weights need not be there"
    )
    parser.add_argument("--json", action="store_true", help="print the same as JSON, with repeats unfolded")


def execute(args: argparse.Namespace) -> int:
    from onnxpass.analysis.summary import summarize
    from onnxpass.storage import load, missing_data
    from onnxpass.views.model import show_model
    from onnxpass.views.output import print_json, stdout

    model = load(args.model, check_data=False)
    summary = summarize(model, missing_data(model))
    if args.json:
        print_json(summary)
    else:
        show_model(stdout(), args.model.name, summary)
    return 0
