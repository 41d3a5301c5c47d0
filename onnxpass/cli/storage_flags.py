"""The flags that say how a model's weights are stored."""

import argparse
import dataclasses
from typing import Any

from onnxpass.storage.options import (
    DATA_FORMATS,
    DATA_SUFFIXES,
    DEFAULT_SIZE_THRESHOLD,
    SaveOptions,
    optional_size,
)


def add_storage_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("weights", "By default the output keeps the input's kind of layout.")
    group.add_argument("--external-data", action="store_true", help="write the weights to OUT.data")
    group.add_argument("--embed-data", action="store_true", help="write one file (up to 2 GiB)")
    group.add_argument(
        "--share-data", action="store_true", help="write only the graph, and point it at the input's data"
    )
    group.add_argument(
        "--size-threshold",
        metavar="SIZE",
        help=f"keep smaller tensors in the graph (default: {DEFAULT_SIZE_THRESHOLD} bytes)",
    )
    group.add_argument("--max-shard-size", metavar="SIZE", help="split the data into files, such as 2GB each")
    group.add_argument(
        "--data-format", type=str.lower, choices=DATA_FORMATS, help="the format of the data files"
    )
    group.add_argument(
        "--data-suffix",
        type=str.lower,
        choices=DATA_SUFFIXES,
        help="_data is the name that Optimum and transformers.js fetch",
    )
    group.add_argument("--dedupe-weights", action="store_true", help="store equal weights once")


def storage_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the keywords for `save`, refusing flags that contradict each other."""
    options = SaveOptions(
        external_data=args.external_data,
        embed_data=args.embed_data,
        share_data=args.share_data,
        size_threshold=optional_size(args.size_threshold),
        max_shard_size=optional_size(args.max_shard_size),
        data_format=args.data_format,
        dedupe_weights=args.dedupe_weights,
        data_suffix=args.data_suffix,
    )
    return dataclasses.asdict(options)
