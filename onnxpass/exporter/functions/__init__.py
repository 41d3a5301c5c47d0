"""Modules as ONNX functions, with the signatures of their `forward`."""
