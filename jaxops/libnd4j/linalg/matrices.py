"""Solves, factorisations and matrix functions, each over any batch axes."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Data
from jaxops._numerics.spectra import is_symmetric
from jaxops.libnd4j._composite import Composite, Decoder
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops import linalg

# With scaling, Denman and Beavers' iteration takes about 10 steps, and more for an eigenvalue near the negative axis.
_ROOT_STEPS = 32
# The most roundings of the largest singular value that an SVD leaves in one that should be 0, at any size.
_RANK_ROUNDINGS = 128
_FUNCTIONS = jnp.exp, jnp.log, jnp.sqrt, lax.rsqrt, jnp.reciprocal, jax.nn.relu

_product = functools.partial(jnp.matmul, precision="highest")


def _square(call: Call) -> Data:
    call.sizes(x="... n n")
    return call["x"]


def _solve(call: Call) -> Array:
    call.sizes(a="... n n", b="... n columns")
    return jnp.linalg.solve(call["a"].mT if call.flag(0) else call["a"], call["b"])


def _triangular_solve(call: Call) -> Array:
    call.sizes(a="... n n", b="... n columns")
    lower, adjoint = call.flag(0, default=True), call.flag(1)
    return lax.linalg.triangular_solve(call["a"], call["b"], left_side=True, lower=lower, transpose_a=adjoint)


def _least_squares(call: Call) -> Array:
    sizes = call.sizes(a="... m n", b="... m columns")
    a, b, m, n, ridge = call["a"], call["b"], sizes["m"], sizes["n"], call.targ(0, "the ridge", 0.0)
    call.require(0 <= ridge < math.inf, "targs[0], the ridge, must be finite and 0 or more", ridge)
    fast = call.flag(0, default=True)
    if not fast and m < n:  # as from an unpivoted QR, which leaves the surplus unknowns 0
        return jnp.concatenate(
            [jnp.linalg.solve(a[..., :m], b), jnp.zeros_like(b, shape=(*b.shape[:-2], n - m, b.shape[-1]))], -2
        )
    if fast and ridge:
        a = jnp.concatenate([a, jnp.broadcast_to(ridge**0.5 * jnp.eye(n, dtype=a.dtype), (*a.shape[:-2], n, n))], -2)
    return _product(jnp.linalg.pinv(a, min(max(m, n), _RANK_ROUNDINGS) * jnp.finfo(a.dtype).eps)[..., :m], b)


def _svd(call: Call) -> list[Array]:
    call.sizes(x="... m n")
    full, with_vectors = call.choice(0, "full", default=None), call.choice(1, "withUV", default=None)
    if not with_vectors:
        return [jnp.linalg.svd(call["x"], compute_uv=False)]
    u, s, vt = jnp.linalg.svd(call["x"], full_matrices=False)
    return [s, *(_completed(basis) if full else basis for basis in (u, vt.mT))]


def _completed(basis: Array) -> Array:
    """Orthonormal columns, made a square. JAX has no derivative for the new ones; they move to stay orthogonal."""
    if basis.shape[-1] == basis.shape[-2]:
        return basis
    rest = jnp.linalg.qr(lax.stop_gradient(basis), "complete")[0][..., basis.shape[-1] :]
    return jnp.concatenate([basis, rest - _product(basis, _product(basis.mT, rest))], -1)


def _principal_root(x: Data) -> Array:
    """Denman and Beavers' iteration, scaled by the determinant (Higham, "Functions of Matrices", 2008, 6.28).

    Unlike a Schur decomposition it runs on every backend, and its derivative converges along with it.
    """

    def step(pair: Array, _: None) -> tuple[Array, None]:
        logarithm = jnp.linalg.slogdet(lax.stop_gradient(pair))[1].mean(0)
        pair *= jnp.exp(-logarithm / x.shape[-1])[..., None, None]
        return (pair + jnp.linalg.inv(pair[::-1])) / 2, None

    identity = jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), x.shape)
    root = lax.scan(step, jnp.stack([x, identity]), length=_ROOT_STEPS)[0][0]
    error, size = (jnp.abs(y).max((-2, -1), keepdims=True) for y in (_product(root, root) - x, x))
    return root * jnp.where(error <= jnp.finfo(x.dtype).eps ** 0.5 * size, 1, jnp.nan)


def _sqrtm(call: Call) -> Data:
    """The iteration needs an inverse. A singular matrix that is symmetric goes to the public op, which needs none."""
    x = _square(call)
    if not x.size:
        return x
    spectrum = jnp.linalg.eigvalsh(lax.stop_gradient(x))
    singular = spectrum[..., 0] <= x.shape[-1] * jnp.finfo(x.dtype).eps * spectrum[..., -1]
    public, identity = (singular & (x == x.mT).all((-2, -1)))[..., None, None], jnp.eye(x.shape[-1], dtype=x.dtype)
    roots = linalg.sqrtm(jnp.where(public, x, identity)), _principal_root(jnp.where(public, identity, x))
    return jnp.where(public, *roots)


def _cholesky(x: Data) -> Array:
    symmetric = is_symmetric(lax.stop_gradient(jnp.asarray(x)))
    return jnp.linalg.cholesky(x) * jnp.where(symmetric, 1, jnp.nan)[..., None, None]


def _log_determinant(x: Data) -> Array:
    return 2 * jnp.log(jnp.linalg.diagonal(_cholesky(x))).sum(-1)


def _row(name: str, about: str, decode: Decoder, inputs: str, arguments: str = "", *synonyms: str) -> Composite:
    return Composite(name, about, decode, inputs, arguments, synonyms, floats=True)


def _of_square(name: str, about: str, function: Callable[[Data], Array | tuple[Array, ...]]) -> Composite:
    return _row(name, about, lambda call: function(_square(call)), "x")


def _plain(call: Call) -> list[Array]:
    return call.run(call["a"])


def _matrix_function(call: Call) -> list[Array]:
    return call.run(call["a"], f=_FUNCTIONS[call.choice(0, "the function", len(_FUNCTIONS), None)])


def _polar(call: Call) -> list[Array]:
    grad = (call["grad_u"], call.inputs.get("grad_p")) if call.is_bp else None
    return call.run(call["a"], grad=grad, side="left" if call.flag(0) else "right")


_RIDGE = "Return the x that minimises norm(a @ x - b) ** 2 + ridge * norm(x) ** 2. Without fast, there is no ridge."
_LEAST_SQUARES = _RIDGE, _least_squares, "a, b", "targs: [ridge = 0]; bargs: [fast = true]"

ENTRIES = (
    _row("solve", "Return the x for which a @ x = b.", _solve, "a, b", "bargs: [adjoint = false]"),
    _row(
        "triangular_solve",
        "Return the x for which one triangle of a, times x, is b.",
        _triangular_solve,
        "a, b",
        "bargs: [lower = true], [adjoint = false]",
    ),
    _row("lstsq", *_LEAST_SQUARES, "MatrixSolveLs"),
    _row("solve_ls", *_LEAST_SQUARES),
    _row("svd", "Return the singular values and, on request, u and v.", _svd, "x", "iargs: full, withUV"),
    _of_square("lu", "Return both LU factors in one array, and each row's source.", lambda x: lax.linalg.lu(x)[::2]),
    _of_square("cholesky", "Return the lower Cholesky factor, or NaN unless x is symmetric and definite.", _cholesky),
    _of_square("matrix_inverse", "Return the inverse.", jnp.linalg.inv),
    _of_square("matrix_determinant", "Return the determinant.", linalg.det),
    _of_square("log_matrix_determinant", "Return log(abs(det(x))).", lambda x: linalg.slogdet(x)[1]),
    _of_square("logdet", "Return log(det(x)) of a symmetric positive definite x.", _log_determinant),
    *_row("sqrtm", "Return the principal square root, or NaN if it is not real.", _sqrtm, "x").with_vjp(),
    *Entry("det", linalg.det, _plain, "a").with_bp(),
    *Entry("slogdet", linalg.slogdet, _plain, "a").with_bp(),
    *Entry("polar", linalg.polar, _polar, "a", "bargs: [left = false]").with_bp("a, grad_u, [grad_p]"),
    *Entry(
        "matrix_function",
        linalg.matrix_function,
        _matrix_function,
        "a",
        f"iargs: function ({', '.join(f'{i} {f.__name__}' for i, f in enumerate(_FUNCTIONS))})",
    ).with_bp(),
)
