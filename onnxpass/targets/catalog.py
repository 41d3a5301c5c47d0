"""The built-in targets. Nothing here imports onnx, so that `--help` can list them at once."""

# For each name, the module and the class.
TARGETS = {
    "onnxruntime": "onnxpass.targets.onnxruntime:OnnxRuntime",
    "genai": "onnxpass.targets.genai.consumer:Genai",
    "tensorrt": "onnxpass.targets.tensorrt.consumer:TensorRT",
    "openvino": "onnxpass.targets.openvino:OpenVINO",
    "transformers.js": "onnxpass.targets.transformers_js.consumer:TransformersJs",
}
SHORT_NAMES = {"ort": "onnxruntime", "trt": "tensorrt"}
