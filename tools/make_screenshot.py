"""Run the README's command on a pretend terminal, and draw what it prints as docs/run.svg."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

DOCS = Path(__file__).parents[1] / "docs"
ARGUMENTS = "run llama.onnx --to-functions Attention --verify"
COLUMNS = 88


def main():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(DOCS.parent / "fixtures" / "llama.onnx", folder)
        printed = subprocess.run(
            [sys.executable, "-m", "onnxpass", *ARGUMENTS.split()],
            cwd=folder,
            env=os.environ | {"FORCE_COLOR": "1", "TERM": "xterm-256color", "COLUMNS": str(COLUMNS)},
            capture_output=True,
            text=True,
            check=True,
        ).stdout
    console = Console(record=True, width=COLUMNS, force_terminal=True)
    console.print(Text(f"$ onnxpass {ARGUMENTS}\n", "bold"))
    console.print(Text.from_ansi(printed.rstrip()))
    picture = console.export_svg(title="onnxpass", unique_id="run")
    without_web_fonts = re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.DOTALL)
    (DOCS / "run.svg").write_text(without_web_fonts, encoding="utf-8")


if __name__ == "__main__":
    main()
