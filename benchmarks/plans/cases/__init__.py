"""The one list of planned cases."""

from benchmarks.plans.cases import ops, steps

CASES = tuple(case for module in (steps, ops) for case in module.cases())
