"""Running a model in onnxruntime, whole or in pieces."""
