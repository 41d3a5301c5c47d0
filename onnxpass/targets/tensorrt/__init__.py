"""What TensorRT's ONNX parser misreads or rejects. The tests hold these facts to TensorRT-RTX's parser."""
