"""What Optimum imports from `onnxruntime.transformers` to run a model, if that is not installed."""
