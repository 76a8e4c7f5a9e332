"""Parts for the host as C, for a board that has no room for onnxruntime."""
