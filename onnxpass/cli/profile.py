"""`onnxpass profile`: time each module in onnxruntime."""

import argparse
from pathlib import Path

from onnxpass.cli.verify import add_run_flags, data_reader, read_dim, with_read_inputs
from onnxpass.cli.view_flags import add_depth_flag, add_html_flag
from onnxpass.measure.settings import Settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an ONNX file")
    parser.add_argument("second", nargs="?", metavar="OTHER", help="another, to show beside it")
    add_depth_flag(parser)
    parser.add_argument("--json", action="store_true", help="print the same as JSON, with repeats unfolded")
    add_html_flag(parser)
    group = add_run_flags(parser, "running", "Without --inputs, inputs are made as for `verify`.")
    group.add_argument("--threads", type=int, metavar="N", help="within an op (default: one for each core)")
    group.add_argument(
        "--runs", type=int, metavar="N", help="timed runs (default: a second's worth, 5 to 50)"
    )


def execute(args: argparse.Namespace) -> int:
    dims = dict(read_dim(item) for text in args.dim for item in text.split(","))

    from onnxpass.measure.profile.api import profile
    from onnxpass.views.output import print_json, stdout
    from onnxpass.views.profile import show_profile

    result = profile(
        args.model,
        args.second,
        inputs=with_read_inputs(Settings(inputs=args.inputs), data_reader(Path(args.model))).inputs,
        dims=dims,
        seed=args.seed,
        provider=args.provider,
        custom_ops=args.custom_ops,
        threads=args.threads,
        runs=args.runs,
    )
    names = [name for name in (args.model, args.second) if name is not None]
    if args.json:
        print_json(result)
    else:
        show_profile(stdout(), names, result, args.depth)
    if args.html:
        from onnxpass.views.page.contents import profile_page
        from onnxpass.views.page.writing import write_page

        write_page(args.html, profile_page(names, result), quietly=args.json)
    return 0
