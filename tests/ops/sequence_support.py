"""The ops that carry a state along a sequence, as one list for the tests of their convention."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from tests.ops.records import linear_attention, mamba
from tests.ops.support import HURRY, slope


class Kind(NamedTuple):
    """An op, with the shapes of its arrays after the batch and the steps, or of a weight, and their distributions."""

    reference: Callable
    steps: dict[str, tuple[tuple[int, ...], Callable]]
    state: tuple[int, ...]
    weights: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @property
    def op(self):
        return getattr(jaxops, self.reference.__name__)

    def arrays(self, rng, batch, length):
        found = {name: draw(rng, (*batch, length, *shape)) for name, (shape, draw) in self.steps.items()}
        found |= {name: -rng.random(shape) for name, shape in self.weights}
        return found | {"initial": _normal(rng, (*batch, *self.state))}

    def part(self, arrays, steps):
        """Some steps of arrays that have one batch axis."""
        return {name: x[:, steps] if name in self.steps else x for name, x in arrays.items()}


def _normal(rng, shape):
    return rng.standard_normal(shape)


def _unit(rng, shape):
    x = rng.standard_normal(shape)
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def _up_to(limit):
    return lambda rng, shape: limit * rng.random(shape)


def attention(*, delta, decay, groups=2, heads=4, features=(5, 3)):
    """`decay` is "head", "feature" or None."""
    steps = dict.fromkeys(["query", "key"], ((groups, features[0]), _unit)) | {"value": ((heads, features[1]), _normal)}
    steps |= {"beta": ((heads,), _up_to(2))} if delta else {}
    steps |= {"log_decay": ((heads, features[0])[: 1 + (decay == "feature")], _up_to(-0.2))} if decay else {}
    return Kind(linear_attention.delta_rule if delta else linear_attention.linear_attention, steps, (heads, *features))


_SCAN = {"x": ((4,), _normal), "dt": ((4,), _up_to(0.3)), "b": ((3,), _normal), "c": ((3,), _normal)}
KINDS = {
    "causal_conv": Kind(mamba.causal_conv, {"x": ((4,), _normal)}, (3, 4), (("kernel", (4, 4)), ("bias", (4,)))),
    "selective_scan": Kind(mamba.selective_scan, _SCAN, (4, 3), (("a", (4, 3)),)),
    "linear_attention": attention(delta=False, decay="head"),
    "linear_attention by feature": attention(delta=False, decay="feature"),
    "delta_rule": attention(delta=True, decay="head"),
    "delta_rule by feature": attention(delta=True, decay="feature"),
}


def upstream(results):
    """Gradients for the outputs and the final state, which every float dtype holds."""
    rng = np.random.default_rng(1)
    return tuple(rng.choice([-1.5, -1.0, -0.5, 0.75, 1.0, 2.0], x.shape) for x in results)


@functools.partial(jax.jit, static_argnums=0, compiler_options=HURRY)
def pulled(op, arrays, documents, grads):
    """Both results, and the gradients of all the arrays."""
    results, pullback = jax.vjp(lambda arrays: op(**arrays, **documents), arrays)
    return results, *pullback(tuple(jnp.asarray(grad, x.dtype) for grad, x in zip(grads, results, strict=True)))


def assert_follows_the_recurrence(kind, arrays, **documents):
    """Compare the results in float64, and each gradient with a finite difference. Return what `pulled` gave."""
    rng, expected = np.random.default_rng(2), kind.reference(**arrays, **documents)
    grads = upstream(expected)
    results, gradients = pulled(kind.op, arrays, documents, grads)
    for found, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=1e-10, atol=1e-10, equal_nan=False)
    for name, x in arrays.items():

        def loss(x, name=name):
            return sum(map(np.vdot, grads, kind.reference(**arrays | {name: x}, **documents)))

        direction = rng.standard_normal(x.shape)
        found, size = np.vdot(gradients[name], direction), np.linalg.norm(gradients[name])
        assert abs(found - slope(loss, x, direction, 1e-7)) <= 1e-6 * (size + 1), name
    return results, gradients
