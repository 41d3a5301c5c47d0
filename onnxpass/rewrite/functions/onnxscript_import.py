"""Importing onnxscript functions into a model."""

from typing import Any

import onnx_ir as ir


def add_script_function(model: ir.Model, script: Any) -> list[ir.Function]:
    """Add an onnxscript function after those that it calls, and return the ones that the model lacked.

    They keep the opset that they were written in.
    """
    added = []
    for each in (*script.function_ir.get_called_functions().values(), script):
        function = ir.serde.deserialize_function(each.to_function_proto())
        if model.functions.setdefault(function.identifier(), function) is function:
            added.append(function)
    return added


def import_domains(model: ir.Model, function: ir.Function) -> None:
    """Make the model import the function's domain, and those that the function uses."""
    for domain, version in {function.domain: 1, **function.opset_imports}.items():
        model.opset_imports.setdefault(domain, version)
