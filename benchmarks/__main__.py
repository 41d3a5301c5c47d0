"""Run the benchmarks beside their peers, and print the table that docs/reference/benchmarks.md holds."""

import argparse
import importlib
import logging
from pathlib import Path

from benchmarks.common import table

FIXTURE = Path(__file__).parent.parent / "fixtures" / "llama.raw.onnx"
ON_LLAMAS = ("functions", "discovery", "optimize", "command", "fusion", "rolling")
GROUPS = (
    *ON_LLAMAS,
    "storage",
    "precision",
    "lossy_models",
    "serving",
    "hybrid",
    "experts",
    "long_prompt",
    "export",
    "large_export",
    "looking",
    "web",
    "stress",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "llamas", nargs="*", type=Path, default=[FIXTURE], help="exports made with optimize=False"
    )
    parser.add_argument("--only", default=",".join(GROUPS), help="default: %(default)s")
    parser.add_argument("--huge", metavar="SIZE", help="also rewrite a model of this size, such as 25GiB")
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = []
    for name in args.only.split(","):
        module = importlib.import_module(f"benchmarks.{name}")
        rows += module.rows(args.llamas) if name in ON_LLAMAS else module.rows()
        rows += module.rows(args.huge, repeats=1) if name == "storage" and args.huge else []
    print(table(rows))


if __name__ == "__main__":
    main()
