"""The attributes that mark a call as a plugin: an op that the consumer gets from the user's own library."""

import onnx_ir as ir

NAMESPACE = "plugin_namespace"
VERSION = "plugin_version"


def is_plugin(function: ir.Function) -> bool:
    """Whether the function is only the fallback body of a plugin."""
    return NAMESPACE in function.attributes
