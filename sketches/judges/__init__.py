"""What a result must satisfy, for the tests and the benchmarks alike."""
