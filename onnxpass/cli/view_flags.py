"""The flags that say how a module tree is shown: `--depth` and `--html`."""

import argparse
from pathlib import Path


def add_depth_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--depth", type=_depth, metavar="N", help="print only N levels of modules")


def add_html_flag(parser: argparse.ArgumentParser, remark: str = "") -> None:
    parser.add_argument(
        "--html", type=_page_path, metavar="FILE", help=f"also write a page to look at{remark}"
    )


def _depth(text: str) -> int:
    if not (text.isdecimal() and len(text) < 10):
        raise argparse.ArgumentTypeError(f"give a number of levels, such as 3, not {text!r}")
    return int(text)


def _page_path(text: str) -> Path:
    """Refuse before any work a path that cannot be written, or that may be a model's."""
    path = Path(text)
    try:
        is_usable = path.parent.is_dir() and not path.is_dir()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot write {text!r}: {error.strerror}") from error
    if not is_usable:
        raise argparse.ArgumentTypeError(f"give a file in a folder that exists, not {text!r}")
    if path.exists() and path.suffix.lower() not in (".html", ".htm"):
        raise argparse.ArgumentTypeError(f"{text!r} would be overwritten; give a name that ends in .html")
    return path
