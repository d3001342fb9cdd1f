"""Compares a function with its optimized form."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from jaxops.rewrite._explain import finding
from jaxops.rewrite._optimize import rewritten


def findings(f, *args, always=True):
    """What becomes of the patterns, without compiling."""
    plans = []
    jax.eval_shape(lambda *args: plans.append(rewritten(f, args, {}, always=always)[1]), *args)
    return [finding(verdict) for verdict in plans[0].verdicts()]


def replaced(f, *args, always=True):
    """The kinds of those that are replaced."""
    found = findings(f, *args, always=always)
    assert not [x for x in found if "could not be rewritten" in x.detail]
    return [x.kind for x in found if x.replaced]


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def derivatives(f, args, *, tangents=True):
    """The results, and the gradients and the tangents of their floats along fixed random directions."""
    rng, (leaves, tree) = np.random.default_rng(0), jax.tree.flatten(args)

    def like(xs):
        return [jnp.asarray(rng.normal(size=x.shape), x.dtype) for x in xs]

    def everything(leaves):
        def of_floats(*floats):
            given = iter(floats)
            results = jax.tree.leaves(f(*tree.unflatten(next(given) if _is_float(x) else x for x in leaves)))
            return list(filter(_is_float, results)), results

        floats = list(filter(_is_float, leaves))
        values, pullback, results = jax.vjp(of_floats, *floats, has_aux=True)
        found = {"value": results, "gradient": pullback(like(values))}
        return found | ({"tangent": jax.jvp(of_floats, floats, like(floats), has_aux=True)[1]} if tangents else {})

    return jax.jit(everything)(leaves)


def assert_close(ours, theirs, tolerance=2e-5):
    """Each array agrees to this share of its largest element, and has the same type. Theirs may be spoilt in places."""
    for (path, a), b in zip(jax.tree.leaves_with_path(ours), jax.tree.leaves(theirs), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        scale = max(np.abs(b[np.isfinite(b)]).max(initial=0), 0.1)
        spoilt = np.isnan(b) if "value" in str(path) else ~np.isfinite(b)
        np.testing.assert_allclose(np.where(spoilt, b, a), b, rtol=0, atol=tolerance * scale, err_msg=str(path))


def assert_same(f, *args, tolerance=2e-5, tangents=True):
    """Values, gradients and tangents are those of `f`, with every pattern replaced that can be."""
    ours, theirs = (derivatives(g, args, tangents=tangents) for g in (jaxops.optimize(f, always=True), f))
    assert any(np.isfinite(x).any() for x in theirs["value"])
    assert_close(ours, theirs, tolerance)
