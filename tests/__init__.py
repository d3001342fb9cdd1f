"""The tests. The benchmarks also import the records of the ops from here."""
