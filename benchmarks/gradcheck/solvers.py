"""Verdicts on iterative solvers with implicit rules, whose stopping tolerances suit float32.

    python -m benchmarks.gradcheck.solvers [--seeds 3] [--only REGEX]

Each solver is checked with its right rule, which must never fail, and with that rule scaled by a factor.
"""

import argparse
import collections
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.sparse import linalg

from benchmarks.gradcheck.cases import with_rule
from jaxops.gradcheck import check_gradients

SIZE = 8
TOLERANCES = (1e-6, 1e-5, 1e-4)
FACTORS = (1, 1.01, 1.1)
ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(SIZE, SIZE)))[0].astype(np.float32)
STIFF = (ROTATION * np.geomspace(1, 100, SIZE, dtype=np.float32)) @ ROTATION.T


def iterate(step, start, tolerance):
    """Applies `step` until it moves no element by more than the tolerance."""

    def moving(state):
        return (jnp.abs(state[1] - state[0]).max() > tolerance) & (state[2] < 1000)

    return lax.while_loop(moving, lambda s: (s[1], step(s[1]), s[2] + 1), (start, step(start), 0))[1]


def cubic(solve):
    """The root of `z**3 + z = a`, with its implicit rule."""
    return with_rule(solve, lambda a, grad: grad / (3 * solve(a) ** 2 + 1))


def newton_step(a, z):
    return z - (z**3 + z - a) / (3 * z**2 + 1)


def newton(tolerance):
    def solve(a):
        return lax.while_loop(lambda z: jnp.abs(z**3 + z - a).max() > tolerance, lambda z: newton_step(a, z), a)

    return cubic(solve)


def masked_newton(tolerance):
    def solve(a):
        def step(_, z):
            return jnp.where(jnp.abs(z**3 + z - a) < tolerance, z, newton_step(a, z))

        return lax.fori_loop(0, 30, step, a)

    return cubic(solve)


def halved(a, bracket):
    middle = sum(bracket) / 2
    below = middle**3 + middle < a
    return jnp.where(below, middle, bracket[0]), jnp.where(below, bracket[1], middle)


def bisection(tolerance):
    def solve(a):
        start = jnp.full_like(a, -3), jnp.full_like(a, 3)
        return lax.while_loop(lambda b: (b[1] - b[0]).max() > tolerance, lambda b: halved(a, b), start)[0]

    return cubic(solve)


def counted_bisection(tolerance):
    def solve(a):
        start = jnp.full_like(a, -3), jnp.full_like(a, 3)
        return lax.fori_loop(0, int(np.log2(6 / tolerance)) + 1, lambda _, b: halved(a, b), start)[0]

    return cubic(solve)


def equilibrium(tolerance):
    """A layer's fixed point, whose rule finds a fixed point too."""

    def layer(a, z):
        return jnp.tanh(0.9 * ROTATION @ z + 0.3 * a)

    def solve(a):
        return iterate(lambda z: layer(a, z), jnp.zeros_like(a), tolerance)

    def rule(a, grad):
        pullback = jax.vjp(layer, a, solve(a))[1]
        return pullback(iterate(lambda u: grad + pullback(u)[1], grad, tolerance))[0]

    return with_rule(solve, rule)


def conjugate_gradients(tolerance):
    return lambda a: linalg.cg(STIFF + jnp.diag(a**2), a, tol=tolerance)[0]


def sinkhorn(tolerance):
    """The cost of a transport plan with entropy, whose gradient is the plan."""

    def potentials(cost):
        def other(f, cost):
            return -jax.nn.logsumexp(f[:, None] - cost, 0) - np.log(cost.shape[1])

        f = iterate(lambda f: other(other(f, cost), cost.T), jnp.zeros(len(cost), cost.dtype), tolerance)
        return f, other(f, cost)

    def rule(a, grad):
        f, g = potentials(cost := 2 * a.reshape(2, -1))
        return 2 * grad * jnp.exp(f[:, None] + g - cost).ravel()

    return with_rule(lambda a: sum(p.mean() for p in potentials(2 * a.reshape(2, -1))), rule)


SOLVERS = {
    "Newton's method": newton,
    "the same, masked in a `fori_loop`": masked_newton,
    "bisection": bisection,
    "the same, with a fixed count": counted_bisection,
    "a fixed point, in the rule too": equilibrium,
    "JAX's conjugate gradients": conjugate_gradients,
    "Sinkhorn's iteration": sinkhorn,
}


def verdict(solver, tolerance, factor, seed, **options) -> str:
    f = solver(tolerance)
    f = f if factor == 1 else with_rule(f, lambda a, grad, f=f: factor * jax.vjp(f, a)[1](grad)[0])
    a = np.random.default_rng(seed).normal(size=SIZE).astype(np.float32)
    return check_gradients(f, a, seed=seed, **options).status


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", default="", help="check only the solvers whose names match")
    options = parser.parse_args()
    print("| Solver | Right | 1% off | 10% off |\n|---|---|---|---|")
    for title, solver in SOLVERS.items():
        if re.search(options.only, title):
            runs = [(tolerance, seed) for tolerance in TOLERANCES for seed in range(options.seeds)]
            counts = [collections.Counter(verdict(solver, t, k, seed) for t, seed in runs) for k in FACTORS]
            cells = [", ".join(f"{count} {status}" for status, count in found.most_common()) for found in counts]
            print(f"| {title} | {' | '.join(cells)} |", flush=True)
            jax.clear_caches()


if __name__ == "__main__":
    main()
