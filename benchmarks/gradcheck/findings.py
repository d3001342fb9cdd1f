"""The faults that the audit found in other libraries, each shown without the checker.

    python -m benchmarks.gradcheck.findings

A finding is a line of plain JAX beside the right value, which comes from a closed form or from mpmath. It explains a
failure only while its line, run on that very function, goes wrong in the same way and at the same order.
"""

import functools
import itertools
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import mpmath as mp
import optax
from jax.scipy import special

NAMES = {"jax": jax, "jnp": jnp, "optax": optax, "special": special, "grad": jax.grad, "array": jnp.array}
RTOL = 1e-3


@dataclass(frozen=True)
class Finding:
    """`line` has a `{}` for each of `names` in turn. At a kink, any slope within `spread` of `right` is valid."""

    names: str
    line: str
    right: float
    spread: float = 0

    @property
    def order(self) -> int:
        return self.line.count("grad(")

    def result(self, name: str) -> float | Exception:
        try:
            return float(eval(self.line.format(name), dict(NAMES)))
        except Exception as error:
            return error

    def fault(self, name: str) -> str | None:
        result = self.result(name)
        if isinstance(result, Exception):
            return "error"
        if not math.isfinite(result):
            return "nan"
        return "wrong" if abs(result - self.right) > self.spread + RTOL * (abs(self.right) or 1) else None


def _ctc(t):
    """The loss of label 1 over two frames, the first with logits [0, t] and the second with [0, 0]."""
    first, second = (1 / (1 + mp.exp(t)), 1 / (1 + mp.exp(-t))), (0.5, 0.5)
    return -mp.log(sum(first[i] * second[j] for i, j in itertools.product((0, 1), repeat=2) if i or j))


def _dice(t):
    """The generalized Dice loss of one pixel with logits [0, 0] and targets [t, 1], smoothed by 1."""
    weights = [1 / (target**2 + mp.mpf("1e-7")) for target in (t, 1)]
    losses = [1 - (target / 2 + 1) / (target / 2 + 1.25) for target in (t, 1)]
    return mp.fdot(weights, losses) / sum(weights)


def _gamma_share(a):
    return mp.gammainc(a, 0, 1, regularized=True)


FINDINGS = [
    Finding("special.spence", "grad({})(1.5)", math.log(1.5) / (1 - 1.5)),
    Finding("special.poch", "grad({})(0.0, 2.0)", 1),  # z (z + 1)
    Finding("jax.nn.logsumexp", "grad(lambda b: {}(jnp.zeros(2), b=array([b, 1])))(0.0)", 1),  # log(b + 1)
    Finding("special.bessel_jn", "grad(lambda x: {}(x, v=2)[0])(5.0)", -mp.besselj(1, 5)),
    Finding("special.i0", "grad({})(0.0)", 0),  # an even function
    Finding("jnp.ldexp", "grad({})(0.0, 3)", 8),
    Finding("special.boxcox", "grad({}, 1)(2.0, 0.0)", math.log(2) ** 2 / 2),
    Finding("special.boxcox1p", "grad({}, 1)(1.0, 0.0)", math.log(2) ** 2 / 2),
    Finding("special.hyp1f1", "grad({})(0.0, 1.0, 1.0)", mp.diff(lambda a: mp.hyp1f1(a, 1, 1), 0)),
    Finding("special.hyp1f1", "grad({}, 2)(0.0, 0.0, 0.5)", 0),  # it returns 1 for every x
    Finding("special.hyp2f1", "grad({})(0.0, 1.0, 1.0, 0.5)", math.log(2)),  # (1 - x)**-a
    Finding("jnp.vander", "grad(lambda x: {}(array([x]), 2).sum())(0.0)", 1),  # x + 1
    Finding("jnp.power jnp.pow jnp.float_power", "grad({})(0.0, 0.0)", 0),  # x**0 is 1 everywhere
    Finding("jnp.clip", "grad(lambda t: {}(t, -t, t))(0.0)", 1),  # t, since the upper bound wins
    Finding("jnp.intersect1d", "grad(lambda t: {}(jnp.full(3, t), jnp.full(3, t), size=3)[2])(0.0)", 1),  # t
    Finding(
        "special.sph_harm_y",
        "grad(lambda t: {}(array([2]), array([0]), array([t]), array([0.0]), n_max=2)[0].real)(0.0)",
        0,  # even in t
    ),
    Finding("jnp.linalg.norm jnp.linalg.vector_norm", "grad({})(jnp.zeros(2))[0]", 0, spread=1),
    Finding("jnp.linalg.matrix_norm", "grad({})(jnp.zeros((2, 2)))[0, 0]", 0, spread=1),
    Finding("jnp.std jnp.nanstd", "grad({})(jnp.ones(2))[0]", 0, spread=0.5),
    Finding("jnp.linalg.qr", "grad(lambda t: {}(array([[1, t], [0, 0]]))[1][0, 1])(1.0)", 1),  # R is the matrix
    Finding("jnp.linalg.qr", "grad(lambda t: {}(array([[2, t], [3, 3]]))[0][0, 1])(2.0)", 0),  # Q ignores t
    Finding("jnp.linalg.lstsq", "grad(lambda t: {}(t * jnp.eye(2), jnp.ones(2))[0][0])(1.0)", -1),  # 1 / t
    Finding("jnp.polyfit", "grad(lambda t: {}(jnp.full(3, t), jnp.ones(3), 1)[0])(1.0)", -0.5),  # 1 / (2 t)
    Finding("jax.nn.standardize", "grad(lambda t: {}(array([t, 30.3, 30.3]))[0])(30.3)", 2 / 3 / math.sqrt(1e-5)),
    Finding("jnp.hypot", "grad(grad({}), 1)(1.0, 1.0)", -(2**-1.5)),
    Finding("jnp.i0", "grad(grad({}))(0.0)", 0.5),
    Finding("jnp.kaiser", "grad(grad(lambda beta: {}(3, beta)[0]))(0.0)", -0.5),  # 1 / i0(beta)
    Finding("special.betaln", "grad(grad({}), 1)(2.0, 2.0)", -mp.psi(1, 4)),
    Finding("special.beta", "grad(grad({}), 1)(2.0, 2.0)", mp.diff(mp.beta, (2, 2), (1, 1))),
    Finding("special.fresnel", "grad(grad(lambda x: {}(x)[1]))(1.0)", -math.pi),  # the slope of cos(pi x**2 / 2)
    Finding("jnp.corrcoef", "grad(grad(lambda t: {}(array([-1, 0, 1]), array([-1, t, 1]))[0, 1]))(0.0)", -1 / 3),
    Finding(
        "optax.losses.ctc_loss optax.losses.ctc_loss_with_forward_probs",
        "grad(grad(lambda t: jax.tree.leaves({}(array([[[0, t], [0, 0]]]), jnp.zeros((1, 2)), array([[1]]), "
        "jnp.zeros((1, 1))))[0][0]))(0.0)",
        mp.diff(_ctc, 0, 2),
    ),
    Finding(
        "optax.losses.multiclass_generalized_dice_loss",
        "grad(grad(lambda t: {}(jnp.zeros((1, 1, 2)), array([[[t, 1]]]))))(0.0)",
        mp.diff(_dice, 0, 2),
    ),
    Finding("special.exp1", "grad(grad({}))(1.0)", 2 / math.e),
    Finding("special.expn", "grad(grad(lambda x: {}(2, x)))(1.0)", 1 / math.e),
    Finding("special.gammainc", "grad(grad({}))(2.0, 1.0)", mp.diff(_gamma_share, 2, 2)),
    Finding("special.gammaincc", "grad(grad({}))(2.0, 1.0)", -mp.diff(_gamma_share, 2, 2)),
    Finding("special.hyp1f1", "grad(grad({}))(1.0, 2.0, 0.5)", mp.diff(lambda a: mp.hyp1f1(a, 2, 0.5), 1, 2)),
    Finding("special.hyp2f1", "grad(grad({}))(1.0, 1.0, 3.0, 0.5)", mp.diff(lambda a: mp.hyp2f1(a, 1, 3, 0.5), 1, 2)),
    Finding("jnp.linalg.eigvals", "grad(grad(lambda t: {}(array([[t]]))[0].real))(1.0)", 0),
    Finding("jnp.roots", "grad(grad(lambda t: {}(array([1, t]), strip_zeros=False)[0].real))(1.0)", 0),
]


@functools.cache
def explains(name: str, check: str, pattern: str | None) -> bool:
    order, fault = 1 + (check == "second order"), pattern if pattern in ("nan", "error") else "wrong"
    return any(name in each.names.split() and each.order == order and each.fault(name) == fault for each in FINDINGS)


def table() -> str:
    """The findings that still hold."""
    rows = ["| Line | Gives | Right | Likewise |", "|---|---|---|---|"]
    for finding in FINDINGS:
        if names := [name for name in finding.names.split() if finding.fault(name)]:
            result, right = finding.result(names[0]), float(finding.right)
            gives = type(result).__name__ if isinstance(result, Exception) else f"{result + 0.0:.4g}"
            valid = f"{right - finding.spread:g} to {right + finding.spread:g}" if finding.spread else f"{right:.4g}"
            others = ", ".join(f"`{name.rpartition('.')[2]}`" for name in names[1:])
            rows.append(f"| `{finding.line.format(names[0])}` | {gives} | {valid} | {others} |")
    return "\n".join(rows)


if __name__ == "__main__":
    print(table())
