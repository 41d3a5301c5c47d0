"""Writing a model."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir


@dataclasses.dataclass(frozen=True)
class Saved:
    files: tuple[Path, ...]
    bytes_written: int
    notes: tuple[str, ...] = ()


def save(
    model: ir.Model,
    path: str | os.PathLike[str],
    *,
    external_data: bool = False,
    embed_data: bool = False,
    share_data: bool = False,
    size_threshold: int | str | None = None,
    max_shard_size: int | str | None = None,
    data_format: str | None = None,
    dedupe_weights: bool = False,
    progress: Callable[[int, int], None] | None = None,
) -> Saved:
    out = Path(path)
    out.parent.mkdir(parents=True, exist_ok=True)
    external = external_data or any(
        isinstance(v.const_value, ir.ExternalTensor) for v in model.graph.initializers.values()
    )
    ir.save(model, out, format="protobuf", external_data=out.name + ".data" if external else None)
    files = (out, out.with_name(out.name + ".data")) if external else (out,)
    return Saved(files, sum(file.stat().st_size for file in files))
