"""What each array of an op is for. Its role decides how it is converted and checked, and whether it has a gradient."""

import dataclasses
import functools
import math
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import check, convert
from jaxops._core.convert import Data
from jaxops._core.dtypes import ANY, BOOL, INTEGER, NUMERIC, Dtypes, is_float


class Role:
    """The base of the roles."""

    def accept(self, name: str, value: object) -> Data:
        """Return `value` as an array that can play this role, or raise."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Values(Role):
    """Numbers to compute with. The `_bp` gives their gradient.

    With `tree`, the argument is a pytree of arrays, in which a list of plain numbers counts as one array.
    """

    dtypes: Dtypes = ANY
    tree: bool = False

    def accept(self, name: str, value: object) -> Data:
        if self.tree:
            return jax.tree.map(functools.partial(self._converted, name), value, is_leaf=_is_one_array)
        return self._converted(name, value)

    def _converted(self, name: str, value: object) -> Data:
        if type(value) is np.ndarray:
            if value.dtype.kind == "f" and value.dtype in self.dtypes.members:
                return value
        elif isinstance(value, Array) and value.dtype in self.dtypes.members:
            return value
        array = convert.as_array(name, value, self.dtypes)
        # A Python number stays one, since jit makes it weakly typed.
        return cast(Data, array.item()) if type(value) in (int, float) else array


def _is_one_array(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(value))
    return hasattr(value, "__jax_array__")


class Number(Role):
    """One number from 0 to inf, which may be traced. It is an operand, so that a new one compiles nothing.

    Autodiff gets its gradient from the rule. The `_bp` takes it among the options, and gives no gradient for it.
    """

    def accept(self, name: str, value: object) -> Data:
        if isinstance(value, jax.core.Tracer):
            check.shape(name, value, (), "one number")
            NUMERIC.check(name, value.dtype)
            return value.astype(value.dtype if is_float(value) else float)
        value = convert.as_static(name, value)
        return cast(Data, value if value == math.inf else check.tolerance(name, value))


class Weights(Role):
    """Factors of any numeric dtype, or bools. Autodiff gets their gradient from the rule, but the `_bp` gives none."""

    def accept(self, name: str, value: object) -> Data:
        return convert.as_array(name, value, ANY)


class Index(Role):
    """Positions. One outside the bound that the body gives is padding or, on request, an error."""

    narrow = staticmethod(convert.narrow_indices)

    def accept(self, name: str, value: object) -> Data:
        if isinstance(value, Array) and value.dtype in INTEGER.members:
            return value
        return convert.as_indices(name, value)


class Class(Index):
    """Class labels. A negative one is padding. One that is too large gives NaN or, on request, an error."""

    narrow = staticmethod(convert.narrow_labels)


class Labels(Values, Class):
    """Class labels if they are integers, and values if they are floats."""

    def accept(self, name: str, value: object) -> Data:
        labels = convert.as_numbers(name, value)
        NUMERIC.check(name, labels.dtype)
        return labels


@dataclasses.dataclass(frozen=True)
class Integer(Role):
    """Whole numbers that address nothing, such as lengths. With `pair`, a tuple of two arrays stays one."""

    pair: bool = False

    def accept(self, name: str, value: object) -> Data:
        if self.pair and isinstance(value, tuple) and len(value) == 2 and not np.isscalar(value[0]):
            return cast(Data, tuple(convert.as_array(name, x, INTEGER) for x in value))
        return convert.as_array(name, value, INTEGER)


@dataclasses.dataclass(frozen=True)
class Mask(Role):
    """Bools that say which elements are absent; or, where another library's signature has them, zeros and ones."""

    dtypes: Dtypes = BOOL

    def accept(self, name: str, value: object) -> Data:
        mask = convert.as_array(name, value, self.dtypes)
        return mask if mask.dtype == bool else mask.astype(bool)


class Key(Role):
    """One PRNG key, typed or raw. The kernel and the rule receive the same typed key, and so can draw alike."""

    def accept(self, name: str, value: object) -> Data:
        key = convert.as_numbers(name, value)
        if key.dtype == "uint32" and key.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) or key.shape:
            raise TypeError(f"{name} must be one key from jax.random.key, got {key.dtype} of shape {key.shape}")
        return key
