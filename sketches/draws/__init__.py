"""Seeded random models, for property tests and benchmarks."""
