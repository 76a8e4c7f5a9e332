"""The rewrites, grouped by subject. Installed as rknn_legalize.passes."""
