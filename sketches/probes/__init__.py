"""Models that measure a toolkit release, for `python -m benchmarks.profile`."""
