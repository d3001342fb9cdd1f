"""Keeps the replacements that pay. One that costs time is kept only if the function as a whole is then no slower."""

import importlib.util

import jax
import jax.numpy as jnp
from jax import lax

from jaxops._core.backend import ByBackend
from jaxops.rewrite import _costs
from jaxops.rewrite._plan import Plan

# The share of the time of a function's products that may be spent on saving memory. On a CPU, so little is lost in the
# noise. An accelerator would show it, so there only what other replacements gain may be spent.
_SPARE = ByBackend(cpu=0.04, accelerator=0.0)


def keep_what_pays(plan: Plan) -> None:
    matches = {verdict: verdict.match for verdict in plan.verdicts() if verdict.match and verdict.is_used}
    products = _costs.of_products(plan.nodes())

    def reasons(kind: str) -> list[str | None]:
        unpaid = {verdict: getattr(match.unpaid, kind) for verdict, match in matches.items()}
        costs = {x: getattr(match.cost, kind) * _costs.runs(x.pattern.node) for x, match in matches.items()}
        gained = -sum(cost for verdict, cost in costs.items() if not unpaid[verdict])
        spare = getattr(_SPARE, kind) * getattr(products, kind) + gained
        # The largest arrays come first, and those that are alike share their fate.
        for size in sorted({verdict.pattern.node.size for verdict in matches}, reverse=True):
            alike = [x for x in matches if x.pattern.node.size == size and unpaid[x] and costs[x] > 0]
            if (cost := sum(costs[verdict] for verdict in alike)) <= spare:
                spare -= cost
                unpaid |= dict.fromkeys(alike)
        return list(unpaid.values())

    is_settled = bool(matches) and _is_settled()
    for verdict, *own in zip(matches, reasons("cpu"), reasons("accelerator"), strict=True):
        verdict.reasons, verdict.is_settled = ByBackend(*own), is_settled


def _is_settled() -> bool:
    """Whether the call will run on the default device. If not, both forms of a pattern are staged.

    It does if it is not being compiled, or if JAX has nothing with which to compile for an accelerator.
    """
    is_cpu_only = jax.default_backend() == "cpu" and not any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    return is_cpu_only or not isinstance(lax.iota(jnp.int32, 1), jax.core.Tracer)
