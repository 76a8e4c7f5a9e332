"""Which limits a node or a model breaks, and what it costs."""
