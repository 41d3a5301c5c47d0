"""The `strip-metadata` pass. An exporter's stack traces leak paths, and are most of a small model's file."""

import dataclasses
from collections.abc import Collection, Iterator, MutableMapping
from typing import Annotated, Any

import onnx_ir as ir

from onnxpass.framework.base import Pass, Report, Result
from onnxpass.graph.scopes import CLASSES, MODULE_CALL, PATHS
from onnxpass.graph.walking import PINNED, all_graphs, values_of

_EXPORTER_PREFIX = "pkg."


@dataclasses.dataclass(frozen=True, kw_only=True)
class StripMetadataReport(Report):
    entries_removed: int
    bytes_removed: int


class StripMetadata(Pass, built_in=True):
    """Remove the metadata and doc strings inside the model. The model's own entries stay, for applications.

    Example:
        passes.StripMetadata(keep_scopes=True)(model)
    """

    keep_scopes: Annotated[bool, "keep each node's module, which to-functions needs"] = False

    def call(self, model: ir.Model) -> Result[StripMetadataReport]:
        kept = (PINNED, PATHS, CLASSES, MODULE_CALL) if self.keep_scopes else (PINNED,)
        own = [key for key in model.metadata_props if not key.startswith(_EXPORTER_PREFIX)]
        removed = _drop_entries(model.metadata_props, own)
        for owner in _owners(model):
            removed += _strip(owner, kept)
        size = sum(len(text.encode(errors="replace")) for text in removed)
        report = StripMetadataReport(entries_removed=len(removed), bytes_removed=size)
        return Result(model, bool(removed), report)


def _owners(model: ir.Model) -> Iterator[Any]:
    """Yield everything inside the model that has a doc string. A function's is stored on its graph."""
    for function in model.functions.values():
        yield from _attribute_owners(function.attributes.values())
    for graph in all_graphs(model):
        yield graph
        for value in values_of(graph):
            yield value
            if value.const_value is not None:
                yield value.const_value
        for node in graph:
            yield node
            yield from _attribute_owners(node.attributes.values())


def _attribute_owners(attributes: Collection[ir.Attr]) -> Iterator[Any]:
    for attribute in attributes:
        yield attribute
        if attribute.value is not None and attribute.type == ir.AttributeType.TENSOR:
            yield attribute.value
        elif attribute.value is not None and attribute.type == ir.AttributeType.TENSORS:
            yield from attribute.value


def _strip(owner: Any, kept: Collection[str]) -> list[str]:
    """Remove the owner's doc string and its metadata except `kept`, and return the removed texts."""
    removed = [owner.doc_string] if owner.doc_string else []
    if isinstance(owner, ir.serde.TensorProtoTensor):  # It is written from its proto.
        owner.raw.ClearField("doc_string")
        owner.raw.ClearField("metadata_props")
    elif removed:
        owner.doc_string = None
    return removed + _drop_entries(getattr(owner, "metadata_props", {}), kept)


def _drop_entries(metadata: MutableMapping[str, str], kept: Collection[str]) -> list[str]:
    """Remove the entries except `kept`, and return each one's key and value as one text."""
    return [key + metadata.pop(key) for key in list(metadata) if key not in kept]
