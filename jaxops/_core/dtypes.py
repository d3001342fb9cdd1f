"""The dtypes that ops take, and the one in which they compute."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import ShapedArray
from jax.typing import DTypeLike


class Dtypes(NamedTuple):
    """The dtypes that an argument may have, and how an error describes them."""

    description: str
    members: frozenset[np.dtype]

    def check(self, name: str, dtype: np.dtype) -> None:
        if dtype not in self.members:
            raise TypeError(f"{name} must have {self.description}, got {dtype}")


FLOAT = Dtypes(
    "a float dtype (float16, bfloat16, float32 or float64)",
    frozenset(map(np.dtype, (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64))),
)
_FLOAT8 = jnp.float8_e4m3fn, jnp.float8_e4m3fnuz, jnp.float8_e5m2, jnp.float8_e5m2fnuz
CACHE = Dtypes(
    "a float dtype (float8_e4m3fn, float8_e5m2, their fnuz forms, float16, bfloat16, float32 or float64)",
    FLOAT.members | frozenset(map(np.dtype, _FLOAT8)),
)
INTEGER = Dtypes("an integer dtype", frozenset(np.dtype(kind + size) for kind in "iu" for size in "1248"))
BOOL = Dtypes("dtype bool", frozenset({np.dtype(bool)}))
NUMERIC = Dtypes("an integer or float dtype of 8 to 64 bits", FLOAT.members | INTEGER.members)
ANY = Dtypes("a bool, integer or float dtype (no complex, float8 or int4)", NUMERIC.members | BOOL.members)


def is_float(x: Array | np.ndarray | ShapedArray) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype to compute in: float32 for float16 and bfloat16, and any other as it is."""
    return jnp.dtype(jnp.float32 if dtype in (jnp.float16, jnp.bfloat16) else dtype)


def widen(x: Array) -> Array:
    return x.astype(wide_dtype(x.dtype))


@contextlib.contextmanager
def standard_promotion() -> Iterator[None]:
    """The rules in which kernels are written. Strict promotion is a check of the caller's code, not of ours."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
