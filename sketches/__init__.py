"""Small models, random draws and their judges, for the tests and the benchmarks alike."""
