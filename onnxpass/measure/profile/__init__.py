"""Measuring the time that each module takes in onnxruntime."""
