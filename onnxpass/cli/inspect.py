"""`onnxpass inspect`: show a model's modules, inputs, outputs and functions."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from onnxpass.cli.verify import read_dim
from onnxpass.cli.view_flags import add_depth_flag, add_html_flag
from onnxpass.errors import InputError

if TYPE_CHECKING:
    import onnx_ir as ir


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", type=Path, metavar="MODEL", help="an ONNX file; its weights need not be there"
    )
    parser.add_argument("--function", metavar="NAME", help="print this function's body instead")
    parser.add_argument(
        "--dim",
        action="append",
        default=[],
        metavar="NAME=N",
        help="count multiply-adds with this size for a dynamic axis (repeatable; globs; default: verify's)",
    )
    add_depth_flag(parser)
    parser.add_argument(
        "--sort",
        type=str.lower,
        choices=("nodes", "weights", "params", "mult-adds"),
        help="put the largest modules first, by this column",
    )
    parser.add_argument("--json", action="store_true", help="print the same as JSON, with repeats unfolded")
    add_html_flag(parser)


def execute(args: argparse.Namespace) -> int:
    dims = dict(read_dim(item) for text in args.dim for item in text.split(","))
    if args.function is not None and args.html:
        raise InputError("the page of --html has every function's body; leave out --function")

    from onnxpass.inspection.summary import summarize
    from onnxpass.storage import load, missing_data
    from onnxpass.views.model import show_model
    from onnxpass.views.output import print_json, stdout

    model = load(args.model, check_data=False)
    if args.function is not None:
        _print_bodies(model, args.function, as_json=args.json)
        return 0
    summary = summarize(model, missing_data(model), dims)
    if args.json:
        print_json(summary)
    else:
        show_model(stdout(), args.model.name, summary, args.depth, args.sort)
    if args.html:
        from onnxpass.views.page.contents import model_page
        from onnxpass.views.page.writing import write_page

        write_page(args.html, model_page(args.model.name, summary, model), quietly=args.json)
    return 0


def _print_bodies(model: "ir.Model", name: str, *, as_json: bool) -> None:
    from onnxpass.graph.calls import calls_by_function
    from onnxpass.rewrite.functions.inlining import find_functions
    from onnxpass.views.functions import function_lines
    from onnxpass.views.output import plain, print_json

    calls = calls_by_function(model)
    bodies = {
        function: function_lines(function, calls[function]) for function in find_functions(model, [name])
    }
    if as_json:
        listed = [
            {"name": f.name, "domain": f.domain, "text": "\n".join(lines)} for f, lines in bodies.items()
        ]
        print_json({"functions": listed})
    else:
        print("\n\n".join("\n".join(plain(line).plain for line in lines) for lines in bodies.values()))
