"""A simple call of each differentiable function of JAX's NumPy, nn, special and linalg modules, and of Optax's losses.

A call is written as a reader would type it. Its one-letter names are the arrays that `ARRAYS` draws, and those are
checked. A function that needs no row of its own is called as `f(x)`.
"""

import ast
import inspect
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy import special

from benchmarks.gradcheck.cases import Call

MODULES = {"jnp": jnp, "jax.nn": jax.nn, "special": special, "jnp.linalg": jnp.linalg, "optax.losses": optax.losses}
NAMES = {"jax": jax, "jnp": jnp, "np": np, "special": special, "optax": optax, "ids": np.array([2, 0, 2])}

ARRAYS = {
    **dict.fromkeys("xyw", lambda rng: rng.normal(size=3)),
    **dict.fromkeys("pq", lambda rng: rng.uniform(0.1, 0.9, 3)),
    **dict.fromkeys("abc", lambda rng: rng.uniform(1.1, 4, 3)),
    **dict.fromkeys("MN", lambda rng: rng.normal(size=(3, 3))),
    **dict.fromkeys("TUV", lambda rng: rng.normal(size=(2, 2, 2))),
    "v": lambda rng: rng.normal(size=6),
    "z": lambda rng: rng.normal(size=3) + 1j * rng.normal(size=3),
    "P": lambda rng: rng.dirichlet([3, 3, 3], 3),
    "S": lambda rng: np.cov(rng.normal(size=(3, 12))),
}

# The arguments, and the functions that take them.
ARGUMENTS = {
    "jnp": {
        "p": "acos arccos arcsin asin arctanh atanh",
        "a": "acosh arccosh log log10 log1p log2 sqrt",
        "z": "angle conj conjugate imag real sort_complex",
        "v": "diff ediff1d gradient median nanmedian sort trapezoid unwrap",
        "M": "corrcoef cov diagonal fliplr matrix_transpose rot90 trace transpose tril triu",
        "x, y": "add append arctan2 atan2 broadcast_arrays convolve copysign correlate cross divide divmod dot"
        " floor_divide fmax fmin fmod heaviside hypot inner kron logaddexp logaddexp2 maximum meshgrid minimum mod"
        " multiply outer polyadd polymul polysub polyval remainder subtract true_divide vdot vecdot",
        "a, x": "float_power pow power",
        "M, N": "matmul tensordot",
        "M, x": "matvec",
        "x, M": "vecmat",
        "[x, y]": "block column_stack concat concatenate dstack hstack stack vstack",
        "v, 2": "array_split hsplit partition repeat roll split tile",
        "T, 2": "dsplit vsplit",
        "M, 0, 1": "moveaxis swapaxes",
        "M, 1": "expand_dims rollaxis",
        "M, (1, 0)": "permute_dims",
        "x, (2, 3)": "broadcast_to resize",
        "v, (2, 3)": "reshape",
        "x, 1": "delete pad",
        "x, ids": "take",
        "x, ids, 0": "take_along_axis",
        "x, y, 4": "linspace logspace",
        "a, b, 4": "geomspace",
        "x, -a, a": "clip",
        "x, float": "astype",
        "x, weights=a": "average",
        "ids, x, length=3": "bincount",
        "x, ids - 1": "ldexp",
        "v, p": "quantile nanquantile",
        "v, 100 * p": "percentile nanpercentile",
        "jnp.cumsum, 0, M": "apply_along_axis",
        "jnp.sum, M, [0]": "apply_over_axes",
        "ids, [x, y, w], mode='clip'": "choose",
        "ids > 0, x, size=2": "compress extract",
        "ids > 0, x, y": "where",
        "[ids > 0, ids == 0], [x, y]": "select",
        "'ij,j->i', M, x": "einsum",
        "M, x, inplace=False": "fill_diagonal",
        "(2, 3), x": "full",
        "ids, x, float": "full_like",
        "x, 2, weights=y": "histogram",
        "x, y, 2, weights=w": "histogram2d",
        "M, 2, weights=x": "histogramdd",
        "x, 1, y": "insert",
        "x, jnp.cumsum(p) - 1, y": "interp",
        "4, a[0]": "kaiser",
        "x, [ids > 0], [jnp.sin, jnp.exp]": "piecewise",
        "x, ids > 0, y, inplace=False": "place",
        "v, ids + np.arange(3), y, inplace=False": "put",
        "v, ids + np.arange(3), y, 0, inplace=False": "put_along_axis",
        "v, a": "polydiv",
        "v[:4], v[2:], 1": "polyfit",
        "x, strip_zeros=False": "roots",
        "x, size=3": "unique unique_all unique_counts unique_inverse unique_values",
        "x, y, size=3": "setdiff1d setxor1d union1d",
        "x, x, size=3": "intersect1d",
    },
    "jax.nn": {
        "a": "log1mexp",
        "v": "glu",
        "T, U, V": "dot_product_attention",
        "x, b=p": "logsumexp",
        "M, N, (((1,), (0,)), ((), ()))": "scaled_dot_general",
    },
    "special": {
        "p": "entr erfinv logit ndtri",
        "a": "digamma exp1 expi factorial gamma gammaln loggamma spence",
        "z": "wofz",
        "a, b": "beta betaln gammainc gammaincc poch zeta",
        "p, q": "kl_div rel_entr",
        "x, p": "xlog1py xlogy",
        "a, x": "boxcox boxcox1p",
        "x, y": "owens_t",
        "a + b, b": "comb",
        "a, v=2": "bessel_jn",
        "1.5, 2.5, p": "betainc",
        "2, a": "polygamma",
        "2, a + 1": "expn",  # Just above 0, where a probe would step, its loop does not end.
        "a, b, x": "hyp1f1",
        "a, b, c, p / 2": "hyp2f1",
        "a, 2": "multigammaln",
        "ids + 1, ids, p, x, n_max=3": "sph_harm_y",
    },
    "jnp.linalg": {
        "M": "cond det diagonal eigvals inv matrix_norm matrix_transpose pinv qr slogdet svdvals trace",
        "S": "cholesky eigh eigvalsh",
        "M, full_matrices=False": "svd",
        "x, y": "cross outer vecdot",
        "M, N": "matmul tensordot",
        "M, x": "solve tensorsolve",
        "M[:, :2], x": "lstsq",
        "M, 3": "matrix_power",
        "M, 1": "tensorinv",
        "[M, N, x]": "multi_dot",
    },
    "optax.losses": {
        "x, y": "cosine_distance cosine_similarity hinge_loss huber_loss l2_loss log_cosh perceptron_loss"
        " kl_divergence_with_log_targets squared_error",
        "x, p": "binary_dice_loss convex_kl_divergence generalized_kl_divergence kl_divergence ranking_softmax_loss"
        " poly_loss_cross_entropy safe_softmax_cross_entropy sigmoid_binary_cross_entropy sigmoid_focal_loss"
        " softmax_cross_entropy",
        "M[None], P[None]": "dice_loss multiclass_generalized_dice_loss",
        "M, ids": "multiclass_hinge_loss multiclass_perceptron_loss multiclass_sparsemax_loss ntxent"
        " softmax_cross_entropy_with_integer_labels",
        "x, ids > 0": "sparsemax_loss",
        "p, 0.1": "smooth_labels",
        "x, y, w": "triplet_margin_loss",
        "M[None], np.zeros((1, 3)), np.array([[1, 2]]), np.zeros((1, 2))": "ctc_loss ctc_loss_with_forward_probs",
    },
}
WHOLE_CALLS = {
    "jnp.vectorize": "jnp.vectorize(jnp.dot, signature='(n),(n)->()')(M, x)",
    "optax.losses.make_fenchel_young_loss": "optax.losses.make_fenchel_young_loss(jax.nn.logsumexp)(x, p)",
}
# Functions that return floats, but are not called, with the reason.
LEFT_OUT = {
    "no array of floats goes in": "jnp.empty_like jnp.ones_like jnp.zeros_like jax.nn.one_hot jnp.from_dlpack",
    "JAX gives it no derivative": "jnp.nextafter jnp.spacing jnp.linalg.eig",
    "its shape depends on the values": "jnp.trim_zeros",
    "it needs a GPU": "jax.nn.scaled_matmul",
}


def calls() -> Iterator[Call]:
    left_out = " ".join(LEFT_OUT.values()).split()
    for prefix, module in MODULES.items():
        rows = {name: arguments for arguments, names in ARGUMENTS[prefix].items() for name in names.split()}
        for name, function in inspect.getmembers(module, callable):
            title = f"{prefix}.{name}"
            if name.startswith("_") or inspect.isclass(function) or title in left_out:
                continue
            if name in rows or title in WHOLE_CALLS or _gives_floats(function):
                yield _call(title, WHOLE_CALLS.get(title, f"{title}({rows.get(name, 'x')})"))


def _gives_floats(function) -> bool:
    try:
        results = jax.tree.leaves(jax.eval_shape(lambda x: function(x), np.ones(3, np.float32)))
    except Exception:  # It takes something else.
        return False
    return any(jnp.issubdtype(result.dtype, jnp.inexact) for result in results)


def _call(title: str, text: str) -> Call:
    used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
    names = [name for name in ARRAYS if name in used]
    f = eval(f"lambda {', '.join(names)}: {text}", dict(NAMES))
    return Call(title, f, lambda rng: [jnp.asarray(ARRAYS[name](rng)) for name in names])
