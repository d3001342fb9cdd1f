"""Arrays that take no memory, so that the timed cases can give their shapes at an accelerator's size."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.plans.case import Like


class _Blank(np.ndarray):
    """One element, seen at every index. Arithmetic and stacking keep it so, and views do anyway."""

    def __array_function__(self, function, types, arguments, options):
        if function is np.stack:
            stacked = jax.eval_shape(lambda arrays: jnp.stack(arrays, *arguments[1:], **options), arguments[0])
            return _blank(stacked.shape, np.result_type(*arguments[0]))
        return super().__array_function__(function, types, arguments, options)

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if ufunc is np.matmul:
            return _blank(jax.eval_shape(jnp.matmul, *inputs).shape, np.result_type(*inputs))
        if method != "__call__" or ufunc.nout > 1:
            return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, _Blank) else x for x in inputs), **options)
        samples = (np.ones((), x.dtype) if isinstance(x, np.ndarray) else x for x in inputs)
        return _blank(np.broadcast_shapes(*map(np.shape, inputs)), ufunc(*samples).dtype)

    def astype(self, dtype):
        return _blank(self.shape, dtype)

    def copy(self):
        return self


def _blank(shape, dtype) -> np.ndarray:
    return np.broadcast_to(np.zeros((), dtype), shape).view(_Blank)


class Generator:
    """Stands in for NumPy's random generator."""

    def standard_normal(self, size, dtype=np.float64):
        return _blank(size, dtype)

    random = standard_normal

    def integers(self, low, high, size, dtype=np.int64):
        return _blank(size, dtype)

    def choice(self, among, size, replace):
        return _blank(size, np.int64)


def like(arrays: object, dtype: str, **more: object) -> object:
    """A tree of arrays as one of `Like`, with its floats in `dtype`."""
    return jax.tree.map(
        lambda x: Like(x.shape, dtype if jnp.issubdtype(x.dtype, jnp.floating) else x.dtype, **more), arrays
    )
