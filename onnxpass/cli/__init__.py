"""The `onnxpass` command. Each subcommand imports what it needs when it runs, so `--help` is instant."""

import argparse
import contextlib
import importlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TextIO

from onnxpass.errors import InputError, OnnxPassError, did_you_mean, one_line

_COMMANDS = {
    "run": "rewrite a model with passes, or only repack its weights",
    "inspect": "show a model's modules, inputs, outputs and functions",
    "profile": "time each module in onnxruntime",
    "diff": "show what differs between two models, without running them",
    "verify": "compare two models in onnxruntime, and find where they first differ",
    "extract": "write some modules, or the part between tensors, as a model",
    "export": "export a Hugging Face model",
    "passes": "list the passes and their options",
}
_STATUSES = "exit status: 0 done; 1 a pass failed or results differ; 2 bad usage or input"
_INTERRUPTED = 130
_TERMINATED = 143


class _Terminated(KeyboardInterrupt):
    """SIGTERM, raised so that temporary files are removed as after Ctrl-C."""


class _Parser(argparse.ArgumentParser):
    """An argument parser that raises InputError, so that bad usage is reported like any other bad input."""

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("onnxpass", version("onnxpass"))
        parser.exit()


class _Pipe:
    """A stream that ignores a closed pipe, as after `| head`, so that the command still finishes."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, action: Callable[..., object], *arguments: str) -> None:
        try:
            action(*arguments)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or those of the process, and return its exit status."""
    with (
        contextlib.redirect_stdout(_Pipe(sys.stdout)),
        contextlib.redirect_stderr(_Pipe(sys.stderr)),
        _raising_on_sigterm(),
    ):
        return _execute(argv)


@contextlib.contextmanager
def _raising_on_sigterm() -> Iterator[None]:
    """Turn the first SIGTERM into an exception, unless the calling program handles that signal itself."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return

    def terminate(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A second one would cut the cleanup short.
        raise _Terminated

    signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _execute(argv: Sequence[str] | None) -> int:
    verbose = False
    try:
        args = _parse(sys.argv[1:] if argv is None else argv)
        verbose = args.verbose
        logging.getLogger("onnx_ir").setLevel(logging.WARNING if verbose else logging.CRITICAL)
        status: int = args.execute(args)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        _complain("interrupted")
        return _TERMINATED if isinstance(interrupt, _Terminated) else _INTERRUPTED
    except Exception as error:  # A bug is reported too, as "unexpected".
        if verbose:
            logging.exception("the traceback follows")
        if isinstance(error, OnnxPassError):
            _complain(str(error))
        else:
            _complain(f"unexpected {type(error).__name__}: {one_line(error)}; -v shows where")
        return 2 if isinstance(error, InputError) else 1
    return status


def build_parser() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the top parser, and each subcommand's parser by name."""
    parser = _Parser(prog="onnxpass", description="Rewrite ONNX models after export.", epilog=_STATUSES)
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands: dict[str, argparse.ArgumentParser] = {}
    for name, summary in _COMMANDS.items():
        module = importlib.import_module(f"{__name__}.{name}")
        commands[name] = command = subparsers.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=_STATUSES,
            allow_abbrev=False,
        )
        module.add_arguments(command)
        command.add_argument(
            "-v", "--verbose", action="store_true", help="show libraries' logs and tracebacks"
        )
        command.set_defaults(execute=module.execute)
    return parser, commands


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser, commands = build_parser()
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        flags = [flag for action in commands[args.command]._actions for flag in action.option_strings]
        hint = did_you_mean(unknown[0], flags) if unknown[0].startswith("-") else ""
        raise InputError(
            f"unrecognized argument {unknown[0]!r}{hint or f'; see `onnxpass {args.command} --help`'}"
        )
    return args


def _complain(message: str) -> None:
    from onnxpass.views.output import show_line, stderr

    show_line(stderr(), "error", "bold red", message)
