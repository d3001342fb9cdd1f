"""The cells that only the zoo's tables have: patterns, agreement, and the time that matching takes."""

import re
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks import markdown
from benchmarks.measure import Race
from benchmarks.zoo.models import BY_TITLE
from jaxops.rewrite._optimize import rewritten

# The kinds that `optimize` also replaces, and that a model's count leaves out.
_FURTHER = re.compile("(?!depthwise).* convolution|edge .*")
# An array that rounding alone changes by this share of itself, such as the gradient of the keys' bias, is really zero.
_NOISE = 0.25
# A row fails beyond both of these. The first allows for a ReLU that rounding switches on in one form only.
_TOLERANCE, _SENSITIVITIES = 2e-2, 10


def patterns(race: Race) -> str:
    """As `explain` counts them, without the two programs that it compiles."""
    model, plans = BY_TITLE[race.title], []
    loss, *arguments = model.build()
    jax.eval_shape(lambda *arguments: plans.append(rewritten(loss, arguments, {}, always=False)[1]), *arguments)
    kinds = [verdict.pattern.kind for verdict in plans[0].verdicts() if verdict.reasons.now() is None]
    further = sum(bool(_FURTHER.fullmatch(kind)) for kind in kinds)
    return f"{len(kinds) - further} of {model.patterns}" + f" (+{further})" * bool(further)


def differences(actual: object, nudged: object, expected: object) -> tuple[float, float]:
    """How far `actual` and `nudged` are from `expected` in their worst arrays, each beside its largest element.

    An array that is only noise is measured beside the largest element of all. It raises if `actual` is too far off.
    """
    leaves = ([np.float64(x) for x in jax.tree.leaves(tree)] for tree in (actual, nudged, expected))
    rows = [[abs(x).max(initial=0) for x in (a - e, n - e, e)] for a, n, e in zip(*leaves, strict=True)]
    ours, own, largest = np.transpose(rows)
    scales = np.where(own >= _NOISE * largest, largest.max(), largest)
    difference, sensitivity = (ours / scales).max(), (own / scales).max()
    if not difference <= max(_TOLERANCE, _SENSITIVITIES * sensitivity):
        raise AssertionError(f"differs by {difference:.1e}, and rounding accounts for {sensitivity:.1e}")
    return difference, sensitivity


def agreement(race: Race) -> str:
    """The sensitivity is what happens to the original when each parameter moves by one rounding of its arithmetic."""
    ours, plain, (params, batch) = race.forms["ours", 0], race.forms["plain", 0], race.arrays["plain", 0]
    rng, eps = np.random.default_rng(0), float(jnp.finfo(BY_TITLE[race.title].size.dtype).eps)
    nudged = jax.tree.map(lambda x: np.asarray(x) * rng.choice(np.float32([1 - eps, 1 + eps]), x.shape), params)
    values, gradients = zip(ours(params, batch), plain(nudged, batch), plain(params, batch), strict=True)
    differences(*values)
    return "{:.0e} / {:.0e}".format(*differences(*gradients))


def _tracing(loss: Callable, *arguments: object) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    jax.eval_shape(loss, *arguments)
    return time.perf_counter() - start


def matching(race: Race) -> str:
    """The seconds that `optimize` adds to tracing the loss, with those for tracing the ops that it puts in."""
    loss, *arguments = BY_TITLE[race.title].build()
    after = min(_tracing(jaxops.optimize(loss), *arguments) for _ in range(3))
    return markdown.amount(after - min(_tracing(loss, *arguments) for _ in range(3)))
