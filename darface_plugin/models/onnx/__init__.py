"""ONNX models: onnxruntime sessions, a trainable interpreter, and export."""
