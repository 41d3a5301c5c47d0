"""onnxruntime-genai: the folder from which it generates what transformers' `generate` does."""
