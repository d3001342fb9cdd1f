"""What each array of an op is for. Its role decides how it is converted and checked, and whether it has a gradient."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import validate
from jaxops._core.dtypes import ANY, BOOL, INTEGER, NUMERIC, Dtypes
from jaxops._core.validate import Data


@dataclasses.dataclass(frozen=True, kw_only=True)
class Role:
    """The base of the roles. An `optional` array may be None, which is what the kernel then receives."""

    optional: bool = False

    def accept(self, op: str, name: str, value: object) -> Data:
        """Return `value` as an array that can play this role, or raise."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class Values(Role):
    """Numbers to compute with. The rule gives their gradient.

    With `tree`, the argument is a pytree of arrays, in which a list of plain numbers counts as one array.
    """

    dtypes: Dtypes = ANY
    tree: bool = False

    def accept(self, op: str, name: str, value: object) -> Data:
        if type(value) is np.ndarray:
            if value.dtype.kind == "f" and value.dtype in self.dtypes.members:
                return value
        elif isinstance(value, Array) and value.dtype in self.dtypes.members:
            return value

        def convert(value: object) -> Data:
            array = validate.as_array(op, name, value, self.dtypes)
            # A Python number stays one, since jit makes it weakly typed.
            return cast(Data, array.item()) if type(value) in (int, float) else array

        return jax.tree.map(convert, value, is_leaf=_is_one_array) if self.tree else convert(value)


def _is_one_array(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(leaf, int | float) for leaf in jax.tree.leaves(value))
    return hasattr(value, "__jax_array__")


class Captured(Values):
    """Floats that come with the options: a number that may be traced, or what a function closes over.

    Autodiff gets their gradients from the rule, and the `_bp` leaves those out.
    """


class Index(Role):
    """Positions. One outside the bound that the plan gives is padding or, on request, an error."""

    narrow = staticmethod(validate.narrow_indices)

    def accept(self, op: str, name: str, value: object) -> Data:
        if isinstance(value, Array) and value.dtype in INTEGER.members:
            return value
        return validate.as_indices(op, name, value)


class Class(Index):
    """Class labels. A negative one is padding. One that is too large gives NaN or, on request, an error."""

    narrow = staticmethod(validate.narrow_labels)


class Labels(Values, Class):
    """Class labels if they are integers, and values if they are floats."""

    def accept(self, op: str, name: str, value: object) -> Data:
        labels = validate.as_numbers(op, name, value)
        validate.check_dtype(op, name, labels.dtype, NUMERIC)
        return labels


class Integer(Role):
    """Whole numbers that address nothing, such as lengths."""

    def accept(self, op: str, name: str, value: object) -> Data:
        return validate.as_array(op, name, value, INTEGER)


@dataclasses.dataclass(frozen=True)
class Mask(Role):
    """Bools that say which elements are absent; or, where another library's signature has them, zeros and ones."""

    dtypes: Dtypes = BOOL

    def accept(self, op: str, name: str, value: object) -> Data:
        mask = validate.as_array(op, name, value, self.dtypes)
        return mask if mask.dtype == bool else mask.astype(bool)


class Key(Role):
    """One PRNG key, typed or raw. The kernel and the rule receive the same typed key, and so can draw alike."""

    def accept(self, op: str, name: str, value: object) -> Data:
        key = validate.as_numbers(op, name, value)
        if key.dtype == "uint32" and key.shape == jax.eval_shape(jax.random.PRNGKey, 0).shape:
            return jax.random.wrap_key_data(jnp.asarray(key))
        if not jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) or key.shape:
            raise TypeError(f"{op}: {name} must be one key from jax.random.key, got {key.dtype} of shape {key.shape}")
        return key
