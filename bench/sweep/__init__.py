"""Every operator that has a lowering, alone, beside ONNX Runtime and its floor of time."""
