"""Learning studies over several seeds: python -m benchmarks.studies.NAME."""
