"""Writing the output folder: the ONNX files, the config and the tokenizer, and what the target adds."""
