"""Carrying map types, as in a scikit-learn classifier's output, through onnx-ir, which has none."""

from collections.abc import Iterator

import onnx

from onnxpass.storage.slots import ProtoParts

MARK = "onnxpass.map:"


def hide_maps(model: onnx.ModelProto, parts: ProtoParts) -> None:
    """Replace each map type by an opaque type whose domain spells the map, for `restore_maps` to undo."""
    for leaf in _leaf_types(model, parts):
        if leaf.HasField("map_type"):
            hidden = MARK + leaf.map_type.SerializeToString().hex()
            leaf.opaque_type.domain = hidden
            leaf.opaque_type.name = "map"


def restore_maps(model: onnx.ModelProto, parts: ProtoParts) -> None:
    for leaf in _leaf_types(model, parts):
        if (hidden := leaf.opaque_type.domain).startswith(MARK):
            leaf.map_type.ParseFromString(bytes.fromhex(hidden.removeprefix(MARK)))


def _leaf_types(model: onnx.ModelProto, parts: ProtoParts) -> Iterator[onnx.TypeProto]:
    """Yield every type that the model declares, unwrapped from its sequences and optionals."""
    types = [info.type for g in parts.graphs for info in (*g.input, *g.output, *g.value_info)]
    types += [info.type for function in model.functions for info in function.value_info]
    types += [held for _, attribute in parts.attributes for held in (attribute.tp, *attribute.type_protos)]
    for leaf in types:
        while (kind := leaf.WhichOneof("value")) in ("sequence_type", "optional_type"):
            leaf = getattr(leaf, kind).elem_type
        yield leaf
