"""Where ONNX Runtime defines these classes."""

from graphexec import InferenceSession, IOBinding, OrtValue

__all__ = ["IOBinding", "InferenceSession", "OrtValue"]
