"""`onnxpass passes`: list the passes and their options."""

import argparse

from onnxpass.cli.pass_flags import add_load_flag, load_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="show this pass's options in full")
    add_load_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the same as JSON")


def execute(args: argparse.Namespace) -> int:
    from onnxpass.pipeline.summaries import describe_all, describe_pass
    from onnxpass.views.output import print_json, stdout
    from onnxpass.views.passes import show_pass, show_passes

    load_files(args)
    passes = [describe_pass(args.name)] if args.name else describe_all()
    if args.json:
        print_json({"passes": passes})
    elif args.name:
        show_pass(stdout(), passes[0])
    else:
        show_passes(stdout(), passes)
    return 0
