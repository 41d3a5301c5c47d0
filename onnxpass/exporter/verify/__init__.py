"""Checks of an export, against the ONNX checker and against PyTorch."""
