"""Keeps compiling cheap: similar tables share their programs, and later stages compile while earlier ones run.

Arrays are padded to a `capacity`, and the true number of rows is an operand, not a shape.
"""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import convert
from jaxops._core.backend import ByBackend
from jaxops._numerics.basics import round_up
from jaxops.tsne._types import Dense

# Two to an octave, and clear of the round numbers that tables tend to lie around. Larger tables waste too much so.
_SMALL = (144, 288, 576, 1152, 1664, 2304, 3328, 4608)
# From here on compiling does not matter, and memory does.
_HUGE = 2**20
# What pads, cuts and joins arrays. On a CPU, NumPy does it without a program for each size.
COPIER = ByBackend(cpu=np, accelerator=jnp)
# JAX 0.10 has two code generators for the CPU. The older takes half as long, and its code is as fast. On a GPU, trying
# out kernels takes far longer than a whole run.
_QUICK_COMPILE = ByBackend[dict[str, Any] | None](
    cpu={"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else None,
    accelerator={"xla_gpu_autotune_level": 0},
)

# Starts to compile a jitted function for arrays or their shapes, and returns the shapes of its results.
Ahead = Callable[..., Any]


def capacity(rows: int) -> int:
    return rows if rows > _HUGE else next((size for size in _SMALL if size >= rows), round_up(rows))


def padded(x: Dense, rows: int, mode: str = "constant") -> Dense:
    xp = COPIER.now()
    return x if len(x) == rows else xp.pad(xp.asarray(x), [(0, rows - len(x))] + [(0, 0)] * (x.ndim - 1), mode)


def padded_points(points: Dense, columns: int | None = None) -> Array:
    """Dense points in float32, with columns of zeros and with rows repeated, which keeps their distribution."""
    xp, (n, given) = COPIER.now(), points.shape
    columns = columns or (round_up(given, 3) if n <= _SMALL[-1] else given)
    wide = xp.pad(xp.asarray(points, np.float32), ((0, 0), (0, columns - given)))
    return jax.device_put(padded(wide, capacity(n), "wrap"))


def shaped(*shape: int, dtype: type = np.float32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)


def compiled(function: Any, *args: object, **static: object) -> Callable[..., Any]:
    """The program of a jitted function for such arguments. JAX keeps it, or waits if it is being compiled."""
    return function.lower(*args, **static).compile(_QUICK_COMPILE.now())


def call(function: Any, *args: object, **static: object) -> Any:
    return function(*args, **static) if convert.is_traced(args) else compiled(function, *args, **static)(*args)


@contextlib.contextmanager
def compiler() -> Iterator[Ahead]:
    """A thread that compiles programs for later calls."""

    def ahead(function: Any, *args: object, **static: object) -> Any:
        # Lowered here, since JAX's settings belong to the thread. A failure shows when the function is called.
        lowered = function.lower(*args, **static)
        pool.submit(lowered.compile, _QUICK_COMPILE.now())
        return jax.tree.map(lambda x: shaped(*x.shape, dtype=x.dtype), lowered.out_info)

    pool = ThreadPoolExecutor(1)
    try:
        yield ahead
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
