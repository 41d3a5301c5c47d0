"""`onnxpass diff`: show what differs between two models, without running them."""

import argparse

from onnxpass.cli.view_flags import add_html_flag


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exit status: 0 if nothing differs, 1 if something does, 2 for bad usage or input."
    parser.add_argument("first", metavar="A.onnx", help="the reference")
    parser.add_argument("second", metavar="B.onnx", help="the model to compare with it")
    parser.add_argument("--json", action="store_true", help="print the same as JSON, with repeats unfolded")
    add_html_flag(parser)


def execute(args: argparse.Namespace) -> int:
    from onnxpass.inspection.diff.api import diff
    from onnxpass.views.diff import show_diff
    from onnxpass.views.output import print_json, stdout

    result = diff(args.first, args.second)
    if args.json:
        print_json(result)
    else:
        show_diff(stdout(), result)
    if args.html:
        from onnxpass.views.page.contents import diff_page
        from onnxpass.views.page.writing import write_page

        write_page(args.html, diff_page(args.first, args.second, result), quietly=args.json)
    return 1 if result else 0
