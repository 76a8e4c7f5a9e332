"""The board's own runtime library, run with no board."""
