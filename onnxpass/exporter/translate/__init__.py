"""From PyTorch operators to ONNX nodes."""
