"""The stand-in for onnxruntime's InferenceSession."""
