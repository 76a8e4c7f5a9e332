"""Small models for the tests and the benchmarks: `sketch.py` writes them."""
