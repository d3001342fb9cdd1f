"""Rules with planted bugs, and correct functions that are awkward to check. The test suite runs them too."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Draw = Callable[[np.random.Generator], Any]


@dataclass(frozen=True)
class Case:
    """A function of one pytree, and how to draw that. `pattern` is the diagnosis that a planted bug should get."""

    name: str
    f: Callable[[Any], Any]
    draw: Draw
    pattern: str | None = None
    options: dict[str, Any] = field(default_factory=dict)

    def argument(self, seed: int) -> Any:
        return self.draw(np.random.default_rng(seed))


@dataclass(frozen=True)
class Call:
    """A function for the audit, how to draw its arguments, and the checker's options beyond probes and second order."""

    name: str
    f: Callable[..., Any]
    draw: Draw
    options: dict[str, Any] = field(default_factory=dict)


def with_rule(f, backward, forward=None):
    """`f` with `backward(x, grad)` as its `custom_vjp` rule."""
    wrapped = jax.custom_vjp(lambda x: f(x))
    wrapped.defvjp(lambda x: ((forward or f)(x), x), lambda x, grad: (backward(x, grad),))
    return wrapped


def normal(*shape, scale=1.0, mean=0.0, dtype=jnp.float32) -> Draw:
    return lambda rng: jnp.asarray((mean + scale * rng.normal(size=shape)).astype(dtype))


def uniform(low, high, *shape, dtype=jnp.float32) -> Draw:
    return lambda rng: jnp.asarray(rng.uniform(low, high, shape).astype(dtype))


def decades(low, high, size) -> Draw:
    return lambda rng: jnp.asarray((10 ** np.linspace(low, high, size) * rng.uniform(1, 2, size)).astype(np.float32))


def among(values, *shape) -> Draw:
    """Every one of `values`, repeated in a random order."""
    return lambda rng: jnp.asarray(rng.permutation(np.resize(np.float32(values), np.prod(shape))).reshape(shape))


def complex_normal(rng):
    return jnp.asarray((rng.normal(size=5) + 1j * rng.normal(size=5)).astype(np.complex64))


def network(inputs, hidden, outputs) -> Draw:
    shapes = {"w1": (inputs, hidden), "b1": (hidden,), "w2": (hidden, outputs), "b2": (outputs,)}
    return lambda rng: {name: normal(*shape, scale=shape[0] ** -0.5)(rng) for name, shape in shapes.items()}


def network_loss(params, activation=jax.nn.relu, batch=32):
    data = np.random.default_rng(0).normal(size=(batch, params["w1"].shape[0])).astype(np.float32)
    logits = activation(data @ params["w1"] + params["b1"]) @ params["w2"] + params["b2"]
    return -jax.nn.log_softmax(logits)[np.arange(batch), np.arange(batch) % logits.shape[1]].mean()


MATRIX = np.random.default_rng(0).normal(size=(6, 6)).astype(np.float32)
IDS = np.array([0, 0, 1, 1, 2, 2, 2, 3], np.int32)


def _sin(backward):
    return with_rule(jnp.sin, backward)


def _segment_sum(x):
    return jax.ops.segment_sum(x, IDS, 4)


def _recurrence(step):
    return lambda x: jax.lax.scan(lambda h, a: (step(0.5 * h + a), h), jnp.zeros((), jnp.float32), x)


def _count_in_place(x, grad):
    return jax.lax.fori_loop(0, 600, lambda _, total: total + grad, jnp.zeros_like(x))


def _softmax_rule(x, grad):
    p = jax.nn.softmax(x)
    return p * (grad - p @ grad)


def _gelu_rule(x, grad):
    c = (2 / np.pi) ** 0.5
    t = jnp.tanh(c * (x + 0.044715 * x**3))
    return grad * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * c * (1 + 3 * 0.044715 * x**2))


def _fixed_point(a):
    def body(state):
        return state[1], jnp.tanh(0.5 * state[1] + a)

    start = (jnp.ones_like(a), jnp.zeros_like(a))
    return jax.lax.while_loop(lambda state: jnp.abs(state[0] - state[1]).max() > 1e-6, body, start)[1]


def _implicit_rule(a, grad):
    slope = 1 - _fixed_point(a) ** 2
    return grad * slope / (1 - 0.5 * slope)


def _host_sin(x):
    return jax.pure_callback(np.sin, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def _dropout(x):
    return x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape) * jax.random.normal(jax.random.key(1), x.shape)


def _log_sigmoid_loss(x):
    return jnp.log(1 + jnp.exp(-x))


def _shared(mask):
    return mask / mask.sum()


PROBE = {"probe": True}

BUGS = [
    Case("factor of 2", _sin(lambda x, g: 2 * g * jnp.cos(x)), normal(8), "factor"),
    Case("factor of 1.001", _sin(lambda x, g: 1.001 * g * jnp.cos(x)), normal(8), "factor"),
    Case("wrong sign", _sin(lambda x, g: -g * jnp.cos(x)), normal(8), "sign"),
    Case(
        "n for n - 1 in a variance",
        with_rule(lambda x: x.var(ddof=1), lambda x, g: 2 * g * (x - x.mean()) / x.size),
        normal(200),
        "factor",
    ),
    Case(
        "one of 1,000 off by 1%",
        _sin(lambda x, g: (g * jnp.cos(x)).at[617].multiply(1.01)),
        normal(1000),
        "one element",
    ),
    Case(
        "one of 5,000 off by 1%, in a sum",
        with_rule(lambda x: jnp.exp(x).sum(), lambda x, g: (g * jnp.exp(x)).at[4321].multiply(1.01)),
        normal(5000),
        "one element",
    ),
    Case("last element dropped", _sin(lambda x, g: (g * jnp.cos(x)).at[-1].set(0)), normal(50), "one element"),
    Case(
        "1% in the smallest of 12 decades",
        with_rule(jnp.square, lambda x, g: (2 * x * g).at[0].multiply(1.01)),
        decades(-6, 6, 13),
        "one element",
    ),
    Case("wrong segment", with_rule(_segment_sum, lambda x, g: g[(IDS + 1) % 4]), normal(8), "misrouted"),
    Case(
        "permutation not inverted",
        with_rule(lambda x: jnp.roll(x, 1), lambda x, g: jnp.roll(g, 1)),
        normal(8),
        "misrouted",
    ),
    Case("matrix not transposed", with_rule(lambda x: MATRIX @ x, lambda x, g: MATRIX @ g), normal(6)),
    Case("cumsum not reversed", with_rule(jnp.cumsum, lambda x, g: jnp.cumsum(g)), normal(8)),
    Case(
        "duplicate indices overwrite",
        with_rule(lambda x: x[IDS], lambda x, g: jnp.zeros_like(x).at[IDS].set(g)),
        normal(4),
    ),
    Case(
        "softmax without its cross terms",
        with_rule(jax.nn.softmax, lambda x, g: g * jax.nn.softmax(x) * (1 - jax.nn.softmax(x))),
        normal(8),
    ),
    Case("cotangent ignored", with_rule(lambda x: jnp.sin(x).sum(), lambda x, g: jnp.cos(x)), normal(8), "nonlinear"),
    Case(
        "cotangent's sign lost",
        with_rule(lambda x: jnp.sin(x).sum(), lambda x, g: jnp.abs(g) * jnp.cos(x)),
        normal(8),
        "nonlinear",
    ),
    Case("cotangent clipped at 10", _sin(lambda x, g: jnp.clip(g, -10, 10) * jnp.cos(x)), normal(8), "nonlinear"),
    Case("zero for 1e-6 sin", with_rule(lambda x: 1e-6 * jnp.sin(x), lambda x, g: 0 * g), normal(8), "zero"),
    Case("zero for float16 sin", _sin(lambda x, g: 0 * g), normal(8, dtype=jnp.float16), "zero"),
    Case("zero for the identity at 1e4", with_rule(lambda x: x, lambda x, g: 0 * g), normal(8, mean=1e4), "zero"),
    Case("10% in bfloat16", _sin(lambda x, g: 1.1 * g * jnp.cos(x)), normal(8, dtype=jnp.bfloat16), "factor"),
    Case("stray stop_gradient", lambda x: x * jax.lax.stop_gradient(jnp.tanh(x)), normal(8)),
    Case("ripple left out", with_rule(lambda x: x + 1e-6 * jnp.sin(1e5 * x), lambda x, g: g), normal(8)),
    Case("wrong on the negative side", with_rule(jax.nn.leaky_relu, lambda x, g: g * (x > 0)), normal(40)),
    Case("conjugate", with_rule(jnp.square, lambda z, g: 2 * g * z.conj()), complex_normal),
    Case("1% inside a scan", _recurrence(with_rule(jnp.tanh, lambda x, g: 1.01 * g / jnp.cosh(x) ** 2)), normal(8)),
    Case(
        "1% inside a network",
        lambda p: network_loss(p, with_rule(jax.nn.relu, lambda x, g: 1.01 * g * (x > 0))),
        network(10, 16, 4),
        "factor",
    ),
    Case("1% behind a callback", with_rule(_host_sin, lambda x, g: 1.01 * g * jnp.cos(x)), normal(8), "factor"),
    Case(
        "whole gradient to each tie", with_rule(jnp.max, lambda x, g: g * (x == x.max())), among([2, 2, 1], 6), "ties"
    ),
    Case("the same, on random input", with_rule(jnp.max, lambda x, g: g * (x == x.max())), normal(6), "ties", PROBE),
    Case(
        "slope 2 at relu's kink",
        with_rule(jax.nn.relu, lambda x, g: g * ((x > 0) + 2.0 * (x == 0))),
        among([-1, 0, 1], 6),
        "ties",
    ),
    Case("product rule divides by 0", with_rule(jnp.prod, lambda x, g: g * x.prod() / x), normal(5), "nan", PROBE),
    Case("NaN from a masked branch", lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), normal(40), "nan"),
    Case(
        "overflow in float16",
        with_rule(jnp.arctan, lambda x, g: g * x**2 / (x**2 + x**4)),
        uniform(20, 60, 8, dtype=jnp.float16),
        "precision",
    ),
    Case(
        "sum stalls in bfloat16",
        with_rule(lambda x: 600 * x, _count_in_place),
        normal(8, dtype=jnp.bfloat16),
        "precision",
    ),
    Case(
        "float32 rule rounds to bfloat16",
        _sin(lambda x, g: (g * jnp.cos(x)).astype(jnp.bfloat16).astype(x.dtype)),
        normal(8),
        "precision",
    ),
    Case(
        "forward rule returns another value",
        with_rule(jnp.sin, lambda x, g: g * jnp.cos(x), lambda x: jnp.sin(x) + 0.01),
        normal(8),
    ),
    Case(
        "second order lost", _sin(lambda x, g: g * jax.lax.stop_gradient(jnp.cos(x))), normal(8), "zero", {"order": 2}
    ),
]

CORRECT = [
    Case("sum of 500 squares", lambda x: jnp.sum(x**2), normal(500)),
    Case("sin in bfloat16", _sin(lambda x, g: g * jnp.cos(x)), normal(20, dtype=jnp.bfloat16)),
    Case("softmax in float16", with_rule(jax.nn.softmax, _softmax_rule), normal(20, scale=3, dtype=jnp.float16)),
    Case("gelu in bfloat16", with_rule(jax.nn.gelu, _gelu_rule), normal(20, scale=2, dtype=jnp.bfloat16)),
    Case("max at a three-way tie", with_rule(jnp.max, lambda x, g: g * _shared(x == x.max())), among([2, 1], 6)),
    Case(
        "max, the first tie takes all",
        with_rule(jnp.max, lambda x, g: jnp.zeros_like(x).at[x.argmax()].set(g)),
        among([2, 1], 6),
    ),
    Case("relu and abs at 0", lambda x: jax.nn.relu(x) - 2 * jnp.abs(x[::-1]), among([-1, 0, 0, 2], 8)),
    Case("sort with ties", jnp.sort, among([1, 2, 3], 12)),
    Case("median with ties", jnp.median, among([1, 2, 3], 9)),
    Case("clip at its bounds", lambda x: jnp.clip(x, -1, 1), among([-2, -1, 0.5, 1], 8)),
    Case("within 1e-7 of a kink", jnp.abs, normal(8, scale=1e-7)),
    Case("relu network", network_loss, network(10, 16, 4)),
    Case(
        "relu network in bfloat16",
        lambda p: network_loss(jax.tree.map(lambda w: w.astype(jnp.bfloat16), p)),
        network(10, 16, 4),
    ),
    Case("sawtooth", lambda x: 20 * x - jnp.floor(20 * x), normal(20)),
    Case("sin(10,000 x)", lambda x: jnp.sin(1e4 * x), normal(8)),
    Case("sin at 1e6", jnp.sin, normal(8, mean=1e6, scale=100)),
    Case("log over 40 decades", jnp.log, decades(-20, 20, 21)),
    Case("sqrt near 0", jnp.sqrt, decades(-12, -3, 8)),
    Case("arcsin near 1", jnp.arcsin, uniform(0.99999, 0.9999999, 8)),
    Case("exp up to 1e34", jnp.exp, uniform(-80, 80, 8)),
    Case("saturated tanh", jnp.tanh, uniform(5, 30, 8)),
    Case("saturated loss", _log_sigmoid_loss, uniform(10, 60, 8)),
    Case("softmax of large logits", jax.nn.softmax, normal(8, scale=50)),
    Case("sin beside 1e8", lambda x: 1e8 + jnp.sin(x), normal(8)),
    Case("variance at 1e4", jnp.var, normal(20, mean=1e4)),
    Case("gradient of 1e-20", lambda x: 1e-20 * jnp.sin(x), normal(8)),
    Case("gradient of exactly 0", lambda x: jax.nn.softmax(x).sum(), normal(8)),
    Case("masked log-softmax", lambda x: jax.nn.log_softmax(jnp.where(IDS > 0, x, -jnp.inf)), normal(8)),
    Case(
        "ill-conditioned solve",
        lambda x: jnp.linalg.solve(x @ x.T + 1e-3 * np.eye(6, dtype="f"), MATRIX[0]),
        normal(6, 4),
    ),
    Case("implicit fixed point", with_rule(_fixed_point, _implicit_rule), normal(6)),
    Case("scan with a float32 carry", _recurrence(jnp.tanh), normal(12)),
    Case("cast to float16 inside", lambda x: jnp.sin(x.astype(jnp.float16)).astype(x.dtype), normal(8)),
    Case("dropout", _dropout, normal(12)),
    Case("indexed updates", lambda x: x.at[IDS].add(x[::-1] ** 2), normal(8)),
    Case("host callback", with_rule(_host_sin, lambda x, g: g * jnp.cos(x)), normal(8)),
    Case("complex, not holomorphic", lambda z: jnp.fft.fft(z) * z.conj(), complex_normal),
]
