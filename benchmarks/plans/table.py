"""Lays the plans for a number of devices out as a table, prints it, and puts it into its page."""

import collections
import math
from collections.abc import Callable, Sequence

import jax

from benchmarks import markdown, report
from benchmarks.plans.case import LEVEL, Comparison, Planned
from benchmarks.plans.cases import CASES
from benchmarks.plans.plan import Plan, calls_cudnn, cudnn_or_dearest

PAGE = "accelerators.md"
# Each is given for jaxops and then for the best plain JAX.
_ONE_DEVICE = {
    "Temporaries, MB": lambda plan: f"{plan.temporaries / 1e6:,.0f}",
    "Launches": lambda plan: f"{plan.launches:,.0f}",
}
_SEVERAL = _ONE_DEVICE | {
    "Collectives": lambda plan: f"{plan.collectives:,.0f}",
    "Exchanged, MB": lambda plan: f"{plan.exchanged / 1e6:,.0f}",
}


def name(devices: int) -> str:
    return f"plans-{devices}"


def _pairs(devices: int) -> dict[str, Callable[[Plan], str]]:
    return _ONE_DEVICE if devices == 1 else _SEVERAL


def assumed(case: Planned, comparison: Comparison) -> list[str]:
    """The assumptions that bear on a comparison."""
    plans, (trips, branch, _) = [plan for plan in (comparison.ours, comparison.best) if plan], case.assumed
    taken = "cheapest" if branch is min else "dearest"
    if branch is cudnn_or_dearest and calls_cudnn(comparison.ours.steps):
        taken = "cuDNN's"
    notes = {"while": f"{trips:g} trip{'s' * (trips != 1)}", "conditional": f"{taken} branch"}
    return [note for code, note in notes.items() if any(plan.has(code) for plan in plans)]


def _notes(case: Planned, devices: int, comparison: Comparison) -> str:
    excesses = [f"OVER BUDGET: {excess}" for excess in comparison.excesses(case.budget_on(devices))]
    return "; ".join([*["value only"] * (case.gradients == ()), *assumed(case, comparison), *excesses]) or "-"


def _cells(case: Planned, devices: int, comparison: Comparison) -> list[str]:
    ours, rival, best = comparison
    pairs = (f"{cell(ours)} / {cell(best) if best else '-'}" for cell in _pairs(devices).values())
    ratio = markdown.ratio(ours.ms / best.ms if best else math.nan)
    return [markdown.amount(ours.ms), ratio, rival or "-", *pairs, _notes(case, devices, comparison)]


def _summaries(rows: dict[str, list[str]]) -> str:
    summary = markdown.summary("the best plain JAX", {title: cells[1] for title, cells in rows.items() if cells[1:]})
    lines = [summary, *(f"Failed: {title}." for title, cells in rows.items() if not cells[1:])]
    return "\n".join(f"- {line}" for line in lines if line)


def exceptions() -> str:
    """Each reason for a budget that is not level with plain JAX, and below it the cases that have one."""
    reasons = collections.defaultdict(list)
    for case in CASES:
        budgets = {devices: case.budget_on(devices) for devices in case.devices}
        for budget in dict.fromkeys(budget for budget in budgets.values() if budget.time > LEVEL):
            counts = [str(devices) for devices, own in budgets.items() if own == budget]
            where = f" on {' and '.join(counts)}" if len(counts) < len(budgets) else ""
            reasons[budget.reason].append(f"{case.title} ({budget.time:g}{where})")
    rows = (markdown.row(["; ".join(cases), reason]) for reason, cases in reasons.items())
    return "\n".join([markdown.head(["Work, and its budget", "Why"]), *rows])


def run(cases: Sequence[Planned], devices: int, *, write: bool, kernels: bool) -> bool:
    """Plan some cases. Return whether all could be planned, and keep to their budgets."""
    cards = "one H100" if devices == 1 else f"each of {devices} H100s"
    words = f"Planned by `python -m benchmarks.plans` for {cards}, with JAX {jax.__version__}. Nothing was timed."
    head = markdown.head(["Work", "Estimate, ms", "/ best JAX", "Best JAX", *_pairs(devices), "Notes"])
    print(f"\n## {name(devices)}\n\n{words}\n\n{head}", flush=True)
    rows, passed = {}, True
    for case in cases:
        try:
            comparison = case.compare(devices)
        except Exception as error:
            comparison, rows[case.title] = None, [markdown.failure(error)]
        else:
            rows[case.title] = _cells(case, devices, comparison)
        passed &= comparison is not None and not comparison.excesses(case.budget_on(devices))
        print(markdown.row([case.title, *rows[case.title]]), flush=True)
        if kernels and comparison:
            for form, plan in {"jaxops": comparison.ours, comparison.rival: comparison.best}.items():
                print(f"  {form}: {plan}\n{plan.kernels()}" if plan else "", flush=True)
    print(f"\n{_summaries(rows)}", flush=True)
    if write:
        titles = (case.title for case in CASES if devices in case.devices)
        report.publish(report.PAGES / PAGE, name(devices), words, head, dict.fromkeys(titles) | rows, _summaries)
        markdown.write(report.PAGES / PAGE, "plans-budgets", exceptions())
    return passed
