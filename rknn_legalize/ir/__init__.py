"""The graph that rules read and build, and what ONNX says of its operators."""
