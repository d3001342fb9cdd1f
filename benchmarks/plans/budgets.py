"""What the ops and the steps may plan, where that is not `Budget()`, and what their plans assume. All go by title."""

from benchmarks.plans.case import Budget
from benchmarks.plans.plan import Assumptions

BUDGETS: dict[str, Budget | dict[int, Budget]] = {}

ASSUMED: dict[str, Assumptions] = {}
