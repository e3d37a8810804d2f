"""The modules that code for ONNX Runtime imports by their full names."""
