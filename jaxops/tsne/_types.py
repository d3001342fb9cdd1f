"""The kinds of array that users pass in and that the stages pass on."""

import sys
from types import ModuleType
from typing import TYPE_CHECKING, NewType, Protocol, TypeAlias, TypeGuard

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import Array

if TYPE_CHECKING:
    from scipy.sparse import sparray as SparseMatrix
else:
    # Importing scipy.sparse is slow, and only sparse data need it.
    SparseMatrix = NewType("SparseMatrix", object)


class HoldsJaxArray(Protocol):
    """A wrapper such as Flax's `nnx.Param`."""

    def __jax_array__(self) -> Array: ...


Dense: TypeAlias = np.ndarray | Array
# A matrix that the input stage has converted.
Table: TypeAlias = Dense | SparseMatrix
# What users may pass for them.
DenseLike: TypeAlias = npt.ArrayLike | Array | HoldsJaxArray
TableLike: TypeAlias = DenseLike | SparseMatrix


def is_sparse(x: object) -> TypeGuard[SparseMatrix]:
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def namespace(x: object) -> ModuleType:
    return jnp if isinstance(x, Array) else np
