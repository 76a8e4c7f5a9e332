"""Where a model is cut: parts for the host, and outputs of their own."""
