"""Decoders: a cache that grows becomes one of a fixed length, with a position."""
