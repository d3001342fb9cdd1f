"""Linear algebra.

Determinants and functions of matrices, whose derivatives are right at singular matrices and repeated eigenvalues.
"""

from collections.abc import Callable
from typing import Literal, cast, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core import check, convert, sharding
from jaxops._core.closure import Closure, opened
from jaxops._core.convert import ArrayLike, Data, Tree
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import Call, Run, op
from jaxops._core.roles import Values
from jaxops._core.shapes import Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import linalg as backward
from jaxops.forward import linalg as forward
from jaxops.forward.linalg import Side, SlogdetResult, saved_by
from jaxops.tangent import linalg as tangent

_DET = Method(forward.det, backward.det_bp, tangent=tangent.det, residuals=saved_by(forward.det))
_SLOGDET = Method(forward.slogdet, backward.slogdet_bp, tangent=tangent.slogdet, residuals=saved_by(forward.slogdet))
_FUNCTION = Method(
    forward.matrix_function,
    backward.matrix_function_bp,
    argnums=(0, 1),
    residuals=saved_by(forward.matrix_function),
    precision="own",
    verbatim=(1, 2),
)
_SQRTM = Method(
    forward.sqrtm, backward.sqrtm_bp, residuals=saved_by(forward.sqrtm), uses_inputs=False, uses_output=True
)
_POLAR = Method(forward.polar, backward.polar_bp, residuals=saved_by(forward.polar), uses_output=True)


def _float_dtype(a: Data) -> np.dtype:
    """Integers and bools become floats as they do in `jax.numpy`."""
    if a.dtype in FLOAT.members:
        return a.dtype
    return jax.dtypes.canonicalize_dtype(np.float64 if a.dtype.itemsize == 8 else np.float32)


def _check_square(a: Array) -> None:
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise ValueError(f"a must have shape (..., n, n), got {a.shape}")


def _number_for_each(a: Array, *, discrete: bool = False) -> Output:
    return Output(a.shape[:-2], mesh_axes(a)[:-2], dtype=_float_dtype(a), discrete=discrete)


def _floats_like(a: Array) -> Output:
    return Output(a.shape, mesh_axes(a), dtype=_float_dtype(a), weak=True)


@op(a=Values())
def det(a: ArrayLike) -> Array:
    """Return the determinant, as `jnp.linalg.det` does, with first and second derivatives that are right at any rank.

    It overflows or underflows only if the result does. A matrix with an entry that is not finite gives NaN. Beyond
    3 x 3, a third derivative raises NotImplementedError.

    Args:
        a: Matrices of shape (..., n, n). Integers and bools become floats.

    Returns:
        An array of shape (...), in the float dtype of `a`.

    Gradient:
        Return `grad` times the matrix of cofactors.

    Examples:
        >>> det(jnp.eye(3) + 1000).tolist()
        3001.0
        >>> det_bp([[1.0, 2.0], [2.0, 4.0]], 1.0).tolist()
        [[4.0, -2.0], [-2.0, 1.0]]
    """
    _check_square(a)
    return _DET(a, out=_number_for_each(a))


@op(a=Values())
def slogdet(a: ArrayLike, *, method: Literal["lu", "qr"] | None = None) -> SlogdetResult:
    """Return the sign of the determinant and the logarithm of its magnitude, as `jnp.linalg.slogdet` does.

    A matrix with an entry that is not finite gives NaN.

    Args:
        a: Matrices of shape (..., n, n). Integers and bools become floats.
        method: Accepted as in JAX. Either way the factorisation is LU.

    Returns:
        A named tuple of `sign` and `logabsdet`, both of shape (...), in the float dtype of `a`.

    Gradient:
        Return `grad` times the transposed inverse.

        `grad` is that of `logabsdet`, of shape (...). The sign has no gradient.

    Kinks:
        A singular matrix gives 0 and -inf, and all its derivatives are 0. If rounding leaves it a tiny pivot, the value
        is finite and the gradient huge.

    Examples:
        >>> [x.tolist() for x in slogdet([[[0.0, 2.0], [0.5, 0.0]], [[1.0, 2.0], [2.0, 4.0]]])]
        [[-1.0, 0.0], [0.0, -inf]]
        >>> slogdet_bp([[[4.0]], [[0.0]]], [1.0, 1.0]).tolist()
        [[[0.25]], [[0.0]]]
    """
    _check_square(a)
    check.choice("method", method, (None, "lu", "qr"))
    return _SLOGDET(a, out=SlogdetResult._make([_number_for_each(a, discrete=True), _number_for_each(a)]))


def _opening_the_function(call: Call, run: Run) -> Tree:
    """The trace of `f` picks the program, and the body receives it with the arrays that `f` closed over."""
    call.arrays["a"], call.grad = a, grad = [sharding.whole_along(x, 2) for x in (call.arrays["a"], call.grad)]
    dtype = wide_dtype(jax.dtypes.canonicalize_dtype(_float_dtype(convert.with_shape(a))))
    if not callable(f := call.options["f"]):
        raise TypeError(f"f must be a function, got {f!r:.60}")

    def checked(y: Array) -> Array:
        if y.shape:
            raise ValueError(
                f"f must map a number to a number, got shape {y.shape}; "
                "to give each member of a batch its own f, use jax.vmap"
            )
        if jnp.iscomplexobj(y):
            raise TypeError(f"f must give a real number, got {y.dtype}")
        return y.astype(dtype)

    call.arrays["f"] = closure = opened(f, [dtype], checked, a, grad)
    call.options["f"] = closure.function
    return run(call)


@op(_opening_the_function, a=Values())
def matrix_function(a: ArrayLike, f: Callable[[Array], Array]) -> Array:
    """Return the symmetric matrix with the eigenvectors of `a`, and `f` of each of its eigenvalues.

    First and second derivatives are right at equal and nearly equal eigenvalues, wherever `f` has them. A third
    derivative raises NotImplementedError. A matrix that is not symmetric, or has an entry that is not finite, gives
    NaN. One that differs from its transpose by up to 3%, as after rounding or the step of a finite difference, stands
    for its symmetric part.

    Args:
        a: Symmetric matrices of shape (..., n, n). Integers and bools become floats.
        f: A JAX function from one number to one number, in float32 or wider. It may close over traced arrays, and
            they get their gradients. Functions with equal traces share one compiled program.

    Returns:
        An array with the shape of `a`, in its float dtype.

    Gradient:
        Return the gradient of `a`, which is symmetric.

        In the basis of the eigenvectors it is `grad` times the divided differences of `f` (Daleckii and Krein, 1965).

    Kinks:
        If a kink of `f` lies on an eigenvalue, the derivative uses the slope that JAX gives `f` there. Where that is
        not finite, as for `jnp.sqrt` at 0, neither is the gradient.

    Examples:
        >>> matrix_function([[0.0, 2.0], [2.0, 0.0]], jax.nn.relu).round(4).tolist()
        [[1.0, 1.0], [1.0, 1.0]]
        >>> matrix_function_bp([[1.0, 0.0], [0.0, 1.0]], [[1.0, 1.0], [1.0, 1.0]], lambda w: w**0.5).round(4).tolist()
        [[0.5, 0.5], [0.5, 0.5]]
    """
    _check_square(a)
    closure = cast(Closure, f)
    return _FUNCTION(a, closure.floats, closure.others, f=closure.function, dtype=_float_dtype(a), out=_floats_like(a))


@op(a=Values())
def sqrtm(a: ArrayLike) -> Array:
    """Return the positive semidefinite square root of a positive semidefinite matrix.

    Eigenvalues that are 0 but for rounding count as 0. A matrix that is not symmetric, or has a clearly negative
    eigenvalue or an entry that is not finite, gives NaN. One that differs from its transpose by up to 3%, as after
    rounding or the step of a finite difference, stands for its symmetric part. Derivatives of every order are right at
    repeated eigenvalues.

    Args:
        a: Symmetric matrices of shape (..., n, n). Integers and bools become floats.

    Returns:
        An array with the shape of `a`, in its float dtype.

    Gradient:
        Return the symmetric `y` with `x @ y + y @ x` equal to the symmetric part of `grad`, where `x` is the root.

        If `x` is singular, it is the least-squares solution of least norm.

    Kinks:
        At a singular matrix the derivatives are finite, and right for the changes that keep its rank. The infinite
        slope out of the null space counts as 0.

    Examples:
        >>> sqrtm(jnp.ones((4, 4)))[0].round(4).tolist()
        [0.5, 0.5, 0.5, 0.5]
        >>> sqrtm_bp([[1.0, 0.0], [0.0, 0.0]], [[1.0, 1.0], [1.0, 1.0]]).tolist()
        [[0.5, 1.0], [1.0, 0.0]]
    """
    _check_square(a)
    return _SQRTM(a, rounding=float(jnp.finfo(_float_dtype(a)).eps), out=_floats_like(a))


@op(a=Values())
def polar(a: ArrayLike, side: Side = "right", *, method: Literal["svd", "qdwh"] = "svd") -> tuple[Array, Array]:
    """Return the polar decomposition, as `jax.scipy.linalg.polar` does, for any shape and with batch axes.

    Derivatives of every order are right at repeated singular values. A matrix with an entry that is not finite gives
    NaN.

    Args:
        a: Matrices of shape (..., m, n). Integers and bools become floats.
        side: "right" for `a = u @ p`, or "left" for `a = p @ u`.
        method: Accepted as in JAX. Either way the factors come from an SVD.

    Returns:
        `u`, with the shape of `a` and orthonormal columns, or rows if there are fewer of those; and the positive
        semidefinite `p`, of shape (..., n, n) on the right and (..., m, m) on the left.

    Gradient:
        Return the gradient of `a`.

        `grad` is that of `u`, or a pair for both outputs in which None is a zero.

    Kinks:
        Below full rank `u` is one of many. The derivatives are finite, since the infinite slope of `u` within the null
        space counts as 0.

    Examples:
        >>> [(x + 0).tolist() for x in polar([[0.0, -3.0], [2.0, 0.0]])]
        [[[0.0, -1.0], [1.0, 0.0]], [[2.0, 0.0], [0.0, 3.0]]]
        >>> polar_bp([[1.0, 0.0], [0.0, 1.0]], [[0.0, 1.0], [0.0, 0.0]]).tolist()
        [[0.0, 0.5], [-0.5, 0.0]]
    """
    check.rank("a", a, 2)
    check.choice("side", side, get_args(Side))
    check.choice("method", method, ("svd", "qdwh"))
    size = a.shape[-1 if side == "right" else -2]
    p = Output((*a.shape[:-2], size, size), (*mesh_axes(a)[:-2], None, None), weak=True)
    return _POLAR(a, side=side, out=(_floats_like(a), p))
