"""The files that an export writes beside its ONNX models."""
