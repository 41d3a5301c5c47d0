"""What `convert-precision` and `quantize` both need to know: which of a model's floats bear rounding."""
