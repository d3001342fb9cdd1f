"""The benchmark of the language ops: `python -m benchmarks.language`."""
