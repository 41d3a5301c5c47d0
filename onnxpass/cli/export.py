"""`onnxpass export`: export a Hugging Face model to a folder of ONNX files."""

import argparse
import atexit
import contextlib
import gc
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from onnxpass.cli.pass_flags import (
    add_pass_flags,
    build_pipeline,
    calibration_of,
    check_calibration_flags,
    flags_for_measuring,
    with_activations,
)
from onnxpass.cli.storage_flags import add_storage_flags, storage_options
from onnxpass.cli.verify import add_verify_flags, settings_if_verifying
from onnxpass.errors import InputError
from onnxpass.gc_pause import collection_paused

if TYPE_CHECKING:
    from onnxpass.pipeline.runner import Pipeline


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="the hub id or folder of a checkpoint or an adapter")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="the folder to write")
    parser.add_argument("--task", help="such as text-generation (default: from the model's class)")
    parser.add_argument("--dtype", metavar="TYPE", help="float32 (the default), float16 or bfloat16")
    parser.add_argument("--revision", metavar="NAME", help="the branch, tag or commit of a hub id")
    parser.add_argument("--subfolder", metavar="PATH", help="where the checkpoint is inside MODEL")
    parser.add_argument("--base", metavar="MODEL", help="an adapter's base model (default: the one it names)")
    parser.add_argument("--opset", type=int, metavar="N", help="the ONNX opset (default: PyTorch's)")
    parser.add_argument("--trust-remote-code", action="store_true", help="let the model's Python files run")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="NAMES",
        help="weights or settings that may be left out, as a refusal names them",
    )
    parser.add_argument(
        "--types",
        default="",
        metavar="NAMES",
        help="with --target transformers.js: write several of fp32, fp16, q8, q4 and q4f16 from one capture",
    )
    parser.add_argument("--no-optimize", action="store_true", help="run only the passes that are named")
    parser.add_argument(
        "--merge-decoders", action="store_true", help="store an encoder-decoder's decoder once, in one file"
    )
    parser.add_argument(
        "--dense-experts", action="store_true", help="run all experts, so that no shape depends on data"
    )
    parser.add_argument(
        "--window-cache", action="store_true", help="keep only the window of a sliding layer's cache"
    )
    parser.add_argument(
        "--last-logits",
        action=argparse.BooleanOptionalAction,
        help="give logits only for each row's last unmasked token (default: for --target genai)",
    )
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    add_pass_flags(parser, without="--opset")
    add_storage_flags(parser)
    parser.add_argument("--verify", action="store_true", help="write only if the results are PyTorch's")
    add_verify_flags(parser)


def execute(args: argparse.Namespace) -> int:
    layout = storage_options(args)

    from onnxpass.pipeline.runner import Pipeline
    from onnxpass.views.export import progress, show_export
    from onnxpass.views.output import as_json, print_json, stderr, stdout

    console = stderr()
    console.file = sys.stderr  # The real one, while the libraries' is redirected.
    with progress(console) as (announce, advance), _quiet_libraries(verbose=args.verbose) as warned:
        pipeline, types = _pipelines(args)
        every_pass = Pipeline(*types.values()) if types else pipeline
        check_calibration_flags(args, every_pass)
        verifying = settings_if_verifying(
            args, wanted=args.verify, used=flags_for_measuring(args, every_pass)
        )
        announce(f"loading {args.model}")

        with _slow_imports():
            from onnxpass.exporter.hf.api import ExportJob
            from onnxpass.exporter.hf.loading.source import load

        job = ExportJob(
            output=args.output,
            opset=args.opset,
            pipeline=pipeline,
            types=types,
            activations=args.activations,
            calibration=calibration_of(args, every_pass, advance),
            optimize=not args.no_optimize,
            merge_decoders=args.merge_decoders,
            dense_experts=args.dense_experts,
            window_cache=args.window_cache,
            last_logits=args.last_logits,
            verify=verifying,
            layout=layout,
            announce=announce,
        )
        source = load(
            args.model,
            args.task,
            args.dtype,
            trust_remote_code=args.trust_remote_code,
            revision=args.revision,
            subfolder=args.subfolder,
            base=args.base,
            keeps_dtype=job.shares_data,
            ignore=args.ignore,
        )
        exported = job.run(source)

    if args.json:
        print_json(as_json(exported) | {"warnings": warned})
    else:
        show_export(stdout(), exported, warned)
    return 0 if exported.verification is None else exported.verification.exit_status


def _pipelines(args: argparse.Namespace) -> "tuple[Pipeline, dict[str, Pipeline]]":
    """Return the pipeline of the flags, and one for each of `--types`."""
    from onnxpass.pipeline.weight_types import for_each_type

    pipeline = build_pipeline(args)
    types = for_each_type(pipeline, args.types)
    if not (types and args.activations):
        return with_activations(pipeline, args.activations), types
    int8 = {name: own for name, own in types.items() if own.declared_goal().may_use_integers}
    if not int8:
        raise InputError("--activations does nothing without int8 weights; add their type to --types")
    return pipeline, types | {name: with_activations(own, args.activations) for name, own in int8.items()}


@contextlib.contextmanager
def _slow_imports() -> Iterator[None]:
    """Exempt what the block imports from garbage collection. Scanning torch's objects takes seconds."""
    with collection_paused():
        modules = len(sys.modules)
        yield
        if len(sys.modules) > modules:
            gc.freeze()
            atexit.register(gc.freeze)


@contextlib.contextmanager
def _quiet_libraries(*, verbose: bool) -> Iterator[list[str]]:
    """Hide the libraries' logs, warnings and prints unless `verbose`. Yield a list that gets our warnings."""
    with _slow_imports():
        from onnxpass.exporter.messages import ExportWarning

    ours: list[str] = []
    show = warnings.showwarning

    def collect(message: Warning | str, category: type[Warning], *place: object) -> None:
        if issubclass(category, ExportWarning):
            ours.extend({str(message)}.difference(ours))
        else:
            show(message, category, *place)  # type: ignore[arg-type]

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.showwarning = collect  # type: ignore[assignment]
        warnings.simplefilter("always", ExportWarning)
        if not verbose:
            stack.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.CRITICAL)
            stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        yield ours
