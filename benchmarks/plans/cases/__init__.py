"""The one list of planned cases."""

import dataclasses

from benchmarks.plans.budgets import ASSUMED, BUDGETS
from benchmarks.plans.cases import experts, heads, hybrid, language, linear_attention, mamba, ops, steps, zoo

CASES = tuple(
    dataclasses.replace(
        case, budget=BUDGETS.get(case.title, case.budget), assumed=ASSUMED.get(case.title, case.assumed)
    )
    for module in (steps, hybrid, zoo, language, heads, experts, mamba, linear_attention, ops)
    for case in module.cases()
)
