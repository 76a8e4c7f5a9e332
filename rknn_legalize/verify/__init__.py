"""Shows in onnxruntime that the result computes what the original does."""
