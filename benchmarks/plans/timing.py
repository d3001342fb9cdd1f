"""Runs a planned case on the card at hand: at the same sizes, and beside the same rivals."""

import math
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import markdown
from benchmarks.measure import medians
from benchmarks.plans import h100
from benchmarks.plans.case import Like, Planned

COLUMNS = ("Work", "ms", "/ best JAX", "Best JAX", "Temporaries, MB", "Difference")
# `ragged_dot` does the work of every group for every row, and tuning its kernels alone would take minutes.
_HOPELESS = {"ragged"}
_QUEUED = 0.01  # seconds of calls that are awaited together, since a training loop runs ahead of the card
# An array whose norm is below this share of the largest is measured beside that, since it may be only rounding.
_NOISE = 1e-3
# The most by which a result may differ from the first rival's. Rounding and ties in bfloat16 make up to half of this.
TOLERANCE = 0.1
# Where an index is repeated, plain JAX on a GPU keeps any one of its updates, and jaxops the last.
_UNSPECIFIED = {"scatter_upd", "scatter_nd_update"}


def _drawn(likes: object, seed: jax.Array) -> object:
    leaves, structure = jax.tree.flatten(likes)
    keys = jax.random.split(jax.random.key(seed, impl="rbg"), len(leaves))
    return structure.unflatten(x.draw(key, x.shape).astype(x.dtype) for x, key in zip(leaves, keys, strict=True))


def _difference(actual: object, expected: object) -> jax.Array:
    """The norm of the difference over the norm of what is expected, in the worst array and where that is finite."""
    pairs = zip(*(map(jnp.float32, jax.tree.leaves(tree)) for tree in (actual, expected)), strict=True)
    norms = jnp.array(
        [[jnp.linalg.vector_norm(jnp.where(jnp.isfinite(b), x, 0)) for x in (a - b, b)] for a, b in pairs]
    )
    return (norms[:, 0] / jnp.maximum(norms[:, 1], _NOISE * norms[:, 1].max() + 1e-30)).max()


def _is_closer(ours: object, rival: object, exact: object) -> bool:
    """Rounding alone can ruin both forms' gradients. Then jaxops' must be no further from the exact ones."""
    difference = jax.jit(_difference)
    return bool(difference(ours, exact) <= difference(rival, exact))


def prepared(case: Planned, seconds: float) -> Callable[[], list[str]]:
    """Compile every form, and give a function that compares and times them. That must have the card to itself."""
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), (h100.AXIS,))
    everywhere = jax.NamedSharding(mesh, jax.P())
    values = list(case.values()) if case.values else None
    likes = case.likes(values)
    arrays = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=everywhere), likes)
    if values:
        values = jax.tree.map(lambda x, like: np.asarray(x, like.dtype), values, likes)
    results = jax.eval_shape(case.ours, *arrays) if case.differentiated(arrays) else None
    upstream = jax.tree.map(lambda x: Like(x.shape, x.dtype), results)
    draw = jax.jit(partial(_drawn, (upstream, None if values else likes)), out_shardings=everywhere).lower(0).compile()
    forms = {"": case.ours} | {name: form for name, form in case.rivals.items() if name not in _HOPELESS}
    inputs = arrays if results is None else [draw.out_info[0], *arrays]
    compiled = {
        name: jax.jit(case.with_gradients(form, arrays)).lower(*inputs).compile() for name, form in forms.items()
    }
    ours, *rivals = (program.out_info for program in compiled.values())
    is_compared = rivals and case.name not in _UNSPECIFIED
    compare = jax.jit(_difference).lower(ours, rivals[0]).compile() if is_compared else None

    def run() -> list[str]:
        grad, arrays = draw(0)
        arrays = jax.device_put(values, everywhere) if values else arrays
        inputs = arrays if grad is None else [grad, *arrays]
        calls = {name: partial(program, *inputs) for name, program in compiled.items()}
        both = [call() for call in list(calls.values())[:2]] if compare else []
        apart = float(compare(*both)) if compare else 0
        if not apart <= TOLERANCE and not (case.exact and _is_closer(*both, jax.jit(case.exact)(*inputs))):
            raise AssertionError(f"differs from {list(calls)[1]} by {apart:.0e}")
        del both
        for call in calls.values():
            jax.block_until_ready(call())
        start = time.perf_counter()
        jax.block_until_ready(calls[""]())
        times = medians(calls, seconds, math.ceil(_QUEUED / (time.perf_counter() - start)))
        own, best = times.pop(""), min(times, key=times.get, default=None)
        sizes = (
            f"{compiled[name].memory_analysis().temp_size_in_bytes / 1e6:,.0f}"
            for name in ("", best)
            if name is not None
        )
        ratio = markdown.ratio(own / times.get(best, math.nan))
        return [markdown.amount(1e3 * own), ratio, best or "-", " / ".join(sizes), f"{apart:.0e}" if compare else "-"]

    return run
