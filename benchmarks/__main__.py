"""Run the benchmarks beside their peers, and print the table that docs/benchmarks.md holds."""

import argparse
import importlib
import logging
from pathlib import Path

from benchmarks.common import table

FIXTURE = Path(__file__).parent.parent / "fixtures" / "llama.raw.onnx"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "llamas", nargs="*", type=Path, default=[FIXTURE], help="exports made with optimize=False"
    )
    parser.add_argument(
        "--only", default="functions,optimize,storage,export,stress", help="default: %(default)s"
    )
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = []
    for name in args.only.split(","):
        module = importlib.import_module(f"benchmarks.{name}")
        rows += module.rows(args.llamas) if name in ("functions", "optimize") else module.rows()
    print(table(rows))


if __name__ == "__main__":
    main()
