"""The benchmark of the vision, graph and distance ops: `python -m benchmarks.vision`."""
