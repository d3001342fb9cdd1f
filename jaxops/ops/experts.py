"""Experts.

Products in which each row has its own matrix.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core import check, pointwise
from jaxops._core.closure import Closure
from jaxops._core.convert import ArrayLike, Tree
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.op import Call, Run, op
from jaxops._core.roles import Index, Integer, Values
from jaxops._core.shapes import Batch, Joins, Output
from jaxops._core.sharding import mesh_axes
from jaxops.backward import experts as backward
from jaxops.forward import experts as forward
from jaxops.forward._routed import Options
from jaxops.forward.experts import Grouped, Mixture
from jaxops.tangent import experts as tangent

_GROUPED = Method(
    forward.grouped_matmul,
    backward.grouped_matmul_bp,
    tangent=tangent.grouped_matmul,
    selective=True,
    precision="own",
    batch=Batch((Grouped._make((Joins.MAPPED, Joins.FIXED)), Joins.REPEATED)),
    by_shard=True,
)
_MIXTURE = Method(
    forward.mixture_of_experts,
    backward.mixture_of_experts_bp,
    tangent=tangent.mixture_of_experts,
    residuals=True,
    selective=True,
    precision="own",
    batch=Batch((Mixture._make((Joins.MAPPED, Joins.REPEATED, *[Joins.FIXED] * 3)), Joins.REPEATED)),
    by_shard=True,
)


@op(x=Values(FLOAT), w=Values(FLOAT), group_sizes=Integer())
def grouped_matmul(x: ArrayLike, w: ArrayLike, group_sizes: ArrayLike, *, precision: lax.PrecisionLike = None) -> Array:
    """Multiply each group of consecutive rows by its own matrix.

    The result is that of `lax.ragged_dot`, but a row meets only its own matrix, so the work does not grow with the
    number of groups. The matrix of an empty group is absent: it may hold NaN, and its gradient is 0.

    Args:
        x: Floats of shape (..., rows, features).
        w: Floats of shape (groups, features, columns).
        group_sizes: Integers of shape (groups,), or (..., groups) with the leading axes of `x`. The first group has the
            first rows, and so on. Rows past the last group are padding: they give 0, even if they hold NaN. A
            negative size counts as 0, and a group that would pass the last row ends there.
        precision: That of the matrix products, as in `jnp.dot`.

    Returns:
        An array of shape (..., rows, columns), in the dtype that `x` and `w` promote to.

    Gradient:
        Return the gradients of `x` and `w`. A group's rows add to that of its own matrix alone.

    Examples:
        >>> x, w = [[1.0], [2.0], [3.0], [4.0]], [[[10.0]], [[float("nan")]], [[100.0]]]
        >>> grouped_matmul(x, w, [2, 0, 1]).tolist()
        [[10.0], [20.0], [300.0], [0.0]]
        >>> grouped_matmul_bp(x, w, [2, 0, 1], [[1.0]] * 4)[1].tolist()
        [[[3.0]], [[0.0]], [[3.0]]]
    """
    check.rank("x", x, 2)
    _check_matrices("w", w, "groups", x, "columns")
    sizes = (*x.shape[:-2], w.shape[0])
    if group_sizes.shape != sizes[-1:]:
        check.shape("group_sizes", group_sizes, sizes, "a size for each matrix of w")
    options = Options(jnp.result_type(x, w), check.precision(precision))
    out = Output((*x.shape[:-1], w.shape[2]), (*mesh_axes(x)[:-1], mesh_axes(w)[2]), dtype=options.dtype)
    return _GROUPED(Grouped(x, w), jnp.broadcast_to(group_sizes, sizes), options=options, out=out)


def _check_matrices(name: str, w: Array, count: str, x: Array, columns: str) -> None:
    if w.ndim != 3 or w.shape[1] != x.shape[-1]:
        expected = f"({count}, {x.shape[-1]}, {columns})"
        raise ValueError(f"{name} must have shape {expected} for x's shape {x.shape}, got {w.shape}")


def _opened(activation: object, x: Array, *matrices: Array | None) -> Closure:
    dtypes = (wide_dtype(jnp.result_type(array)) for array in (x, *matrices) if array is not None)
    dtype = max(dtypes, key=lambda dtype: dtype.itemsize)
    try:
        return pointwise.opened("activation", activation, {"x": dtype}, dtype, x)
    except IndexError as error:  # it asked for an axis
        raise ValueError(f"activation must be a function of one number, got {activation!r:.60}") from error


def _opening_the_activation(call: Call, run: Run) -> Tree:
    """What it closes over becomes arrays of the call. The default closes over nothing, and is traced only once."""
    if (activation := call.options["activation"]) is not jax.nn.silu:
        call.arrays["activation"] = _opened(activation, *(call.arrays[key] for key in ("x", "gate", "up", "down")))
        call.options["activation"] = call.arrays["activation"].function
    return run(call)


@op(
    _opening_the_activation,
    x=Values(FLOAT),
    experts=Index(),
    weights=Values(FLOAT),
    gate=Values(FLOAT),
    up=Values(FLOAT),
    down=Values(FLOAT),
)
def mixture_of_experts(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    gate: ArrayLike | None,
    up: ArrayLike,
    down: ArrayLike,
    *,
    activation: Callable[[Array], Array] = jax.nn.silu,
    precision: lax.PrecisionLike = None,
    check_indices: bool = False,
) -> Array:
    """Pass each token through the experts that it names, and return the weighted sum of their outputs.

    Expert e is the gated layer `(activation(x @ gate[e]) * (x @ up[e])) @ down[e]`. No token is dropped, and the work
    follows the number of tokens, however skewed the routing. An expert that gets no token is absent: its matrices may
    hold NaN, and their gradients are 0. If a mesh splits the experts or their hidden width, the matrices stay in place.

    Args:
        x: The tokens: floats of shape (..., features).
        experts: Integers of shape (..., k). One outside `[0, count)` is padding, and its weight is ignored, even if it
            is NaN. An expert that a token names twice counts twice.
        weights: Floats of shape (..., k), which need not add up to 1.
        gate: Floats of shape (count, features, hidden). With None, an expert is `activation(x @ up[e]) @ down[e]`.
        up: Floats of shape (count, features, hidden).
        down: Floats of shape (count, hidden, outputs).
        activation: A function of one number, which is applied to each element in float32 or wider. It may close over
            arrays, such as a learnt slope.
        precision: That of the matrix products, as in `jnp.dot`.
        check_indices: Whether an expert out of range raises IndexError.

    Returns:
        An array of shape (..., outputs), in the dtype that `x` and the matrices promote to. The dtype of `weights` has
        no effect on it, so a float32 router leaves a bfloat16 model as it is.

    Gradient:
        Return the gradients of `x`, `weights`, `gate`, `up` and `down`, with None for a gate that is None.

        `jax.grad` also gives those of the arrays of `activation`.

    Examples:
        >>> up, down = [[[1.0]], [[2.0]]], [[[10.0]], [[100.0]]]
        >>> arrays = [[1.0], [3.0]], [[0, 1], [1, -1]], [[0.5, 0.5], [1.0, float("nan")]], None, up, down
        >>> mixture_of_experts(*arrays, activation=jax.nn.relu).tolist()
        [[105.0], [600.0]]
        >>> mixture_of_experts_bp(*arrays, [[1.0], [1.0]], activation=jax.nn.relu)[1].tolist()
        [[10.0, 200.0], [600.0, 0.0]]
    """
    check.rank("x", x, 1)
    if experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1]:
        expected = f"({', '.join([*map(str, x.shape[:-1]), 'k'])}{',' * (x.ndim == 1)})"
        raise ValueError(f"experts must have shape {expected} for x's shape {x.shape}, got {experts.shape}")
    check.shape("weights", weights, experts.shape, "that of experts")
    _check_matrices("up", up, "count", x, "hidden")
    if gate is not None:
        check.shape("gate", gate, up.shape, "that of up")
    if down.ndim != 3 or down.shape[:2] != up.shape[::2]:
        expected = f"({up.shape[0]}, {up.shape[2]}, outputs)"
        raise ValueError(f"down must have shape {expected} for up's shape {up.shape}, got {down.shape}")
    check.in_range(experts=up.shape[0])
    hidden = (up,) if gate is None else (gate, up)
    options = Options(jnp.result_type(x, *hidden, down), check.precision(precision))
    function = activation if isinstance(activation, Closure) else _opened(activation, x, *hidden, down)
    out = Output((*x.shape[:-1], down.shape[2]), mesh_axes(x), dtype=options.dtype)
    return _MIXTURE(Mixture(x, weights, hidden, down, function), experts, options=options, out=out)
