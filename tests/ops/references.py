"""Every op in plain NumPy, written for clarity, and derivatives of those by float64 finite differences."""

from functools import partial

import numpy as np
from scipy.special import logsumexp


def _axes(x, axis):
    return tuple(range(x.ndim)) if axis is None else tuple(sorted(int(a) % x.ndim for a in np.atleast_1d(axis)))


def _slices(x, axes):
    """`x` with the elements of each slice along one last axis."""
    kept = [i for i in range(x.ndim) if i not in axes]
    return x.transpose(*kept, *axes).reshape(*(x.shape[i] for i in kept), int(np.prod([x.shape[i] for i in axes])))


def _reduction(combine):
    def reference(x, axis=None, keepdims=False, **options):
        axes = _axes(x, axis)
        slices = _slices(x, axes)
        values = [combine(slices[i], **options) for i in np.ndindex(slices.shape[:-1])]
        result = np.array(values, x.dtype).reshape(slices.shape[:-1])
        return np.expand_dims(result, axes) if keepdims else result

    return reference


def _scan(combine):
    def reference(x, axis=None, exclusive=False, reverse=False):
        axes = _axes(x, axis)
        slices, places = _slices(x, axes), _slices(np.arange(x.size).reshape(x.shape), axes)
        result = np.empty(x.size, x.dtype)
        for i in range(slices.shape[-1]):
            run = slices[..., i + exclusive :] if reverse else slices[..., : i + 1 - exclusive]
            result[places[..., i]] = combine(run, axis=-1)
        return result if axis is None else result.reshape(x.shape)

    return reference


def _addresses(tuples, shape):
    """Each position in the batch of `tuples` that is not padding, with its tuple."""
    for position in np.ndindex(tuples.shape[:-1]):
        address = tuple(int(i) for i in tuples[position])
        if all(0 <= i < size for i, size in zip(address, shape, strict=False)):
            yield position, address


def _groups(tuples, updates, shape):
    groups = {}
    for position, address in _addresses(tuples, shape):
        groups.setdefault(address, []).append(updates[position])
    return groups


def _scatter(combine, nd=False):
    def reference(x, indices, updates):
        result = x.copy()
        for address, group in _groups(indices if nd else indices[..., None], updates, x.shape).items():
            result[address] = combine(np.stack([x[address], *group]))
        return result

    return reference


def _segment(combine, empty=0):
    def reference(data, ids, num_segments, fill_value=None):
        result = np.full(
            (num_segments, *data.shape[ids.ndim :]), empty if fill_value is None else fill_value, data.dtype
        )
        for address, group in _groups(ids[..., None], data, result.shape).items():
            result[address] = combine(np.stack(group))
        return result

    return reference


def _segment_softmax(data, ids, num_segments):
    totals, result = _segment(partial(logsumexp, axis=0))(data, ids, num_segments), np.zeros_like(data)
    for position, address in _addresses(ids[..., None], totals.shape):
        result[position] = np.exp(data[position] - totals[address])
    return result


def _gather_nd(x, indices):
    result = np.zeros(indices.shape[:-1] + x.shape[indices.shape[-1] :], x.dtype)
    for position, address in _addresses(indices, x.shape):
        result[position] = x[address]
    return result


def _gather(x, indices, axis=0):
    axis %= x.ndim
    rows = _gather_nd(np.moveaxis(x, axis, 0), indices[..., None])
    return np.moveaxis(rows, range(indices.ndim), range(axis, axis + indices.ndim))


def _divide(stack):
    quotient = stack[0]
    for divisor in stack[1:]:
        quotient = quotient / divisor if stack.dtype.kind == "f" else np.where(divisor, np.trunc(quotient / divisor), 0)
    return quotient


def _set_diag(x, diagonal):
    result, i = x.copy(), np.arange(diagonal.shape[-1])
    result[..., i, i] = diagonal
    return result


def _band(x, lower, upper):
    x = x if lower < 0 else np.triu(x, -lower)
    return x if upper < 0 else np.tril(x, upper)


def _tile_to_shape(x, shape):
    sizes = (1,) * (len(shape) - x.ndim) + x.shape
    return np.tile(x, [target // size if size else 1 for size, target in zip(sizes, shape, strict=True)])


def _diag_part(x):
    half = x.shape[: x.ndim // 2]
    return np.array([x[i + i] for i in np.ndindex(half)], x.dtype).reshape(half)


def _variance(v, ddof=0):
    return np.nan if not len(v) else 0 if len(v) == 1 else np.var(v, ddof=ddof)


def _references(largest):
    def least(v):
        return -largest(-v)

    total, product = partial(np.sum, axis=0), partial(np.prod, axis=0)
    reductions = {
        "sum": total,
        "mean": lambda v: v.mean() if len(v) else np.nan,
        "prod": product,
        "max": largest,
        "min": least,
        "logsumexp": lambda v: logsumexp(v) if len(v) else -np.inf,
        **dict.fromkeys(("asum", "norm1"), lambda v: abs(v).sum()),
        **dict.fromkeys(("amax", "norm_max"), lambda v: largest(abs(v)) if len(v) else 0),
        "amin": lambda v: least(abs(v)),
        "norm2": np.linalg.norm,
        "sqnorm": lambda v: v @ v,
        "variance": _variance,
        "stdev": lambda v, ddof=0: np.sqrt(_variance(v, ddof)),
    }
    positions = {"argmax": np.argmax, "argmin": np.argmin}
    positions |= {"argamax": lambda v: abs(v).argmax(), "argamin": lambda v: abs(v).argmin()}
    scatters = {"add": total, "sub": lambda s: s[0] - total(s[1:]), "mul": product, "div": _divide}
    scatters |= {"max": largest, "min": least, "upd": lambda s: s[-1]}
    segments = {"sum": total, "mean": partial(np.mean, axis=0), "sqrt_n": lambda s: total(s) / np.sqrt(len(s))}
    return {
        "tile_to_shape": _tile_to_shape,
        "tile": np.tile,
        "broadcast_to": lambda x, shape: np.broadcast_to(x, shape),
        "repeat": np.repeat,
        "diag": lambda x: np.diag(x.ravel()).reshape(x.shape * 2),
        "diag_part": _diag_part,
        "matrix_diag": lambda x: _set_diag(np.zeros((*x.shape, x.shape[-1]), x.dtype), x),
        "matrix_diag_part": partial(np.diagonal, axis1=-2, axis2=-1),
        "matrix_set_diag": _set_diag,
        "matrix_band_part": _band,
        "trace": partial(np.trace, axis1=-2, axis2=-1),
        **{f"reduce_{name}": _reduction(combine) for name, combine in reductions.items()},
        "reduce_same": lambda x, op, **options: _reduction(reductions[op])(x, **options),
        **{name: _reduction(combine) for name, combine in positions.items()},
        "cumsum": _scan(np.sum),
        "cumprod": _scan(np.prod),
        **{f"scatter_{name}": _scatter(combine) for name, combine in scatters.items()},
        "scatter_nd_add": _scatter(total, nd=True),
        "scatter_nd_sub": _scatter(scatters["sub"], nd=True),
        "scatter_nd_update": _scatter(scatters["upd"], nd=True),
        "scatter_nd": lambda i, updates, shape: _scatter(total, nd=True)(np.zeros(shape, updates.dtype), i, updates),
        "gather": _gather,
        "gather_nd": _gather_nd,
        **{f"segment_{name}": _segment(combine) for name, combine in segments.items()},
        "segment_max": _segment(largest),
        "segment_min": _segment(least),
        "segment_prod": _segment(product, 1),
        "segment_logsumexp": _segment(partial(logsumexp, axis=0), -np.inf),
        "segment_softmax": _segment_softmax,
    }


EXACT = _references(lambda v: v.max(0) if len(v) else -np.inf)
# A soft maximum has the slopes of the true one where values are well apart, and shares them evenly at a tie.
SMOOTH = _references(lambda v: 1e-3 * logsumexp(v * 1e3, axis=0) if len(v) else -np.inf)


def gradient(function, x, step=1e-6):
    """Central differences of `function` at the float64 vector `x`, along a new last axis."""
    columns = [(function(x + step * unit) - function(x - step * unit)) / (2 * step) for unit in np.eye(len(x))]
    return np.stack(columns, -1) if columns else np.zeros((*np.shape(function(x)), 0))


def hessian_times(function, x, direction, step=1e-4):
    """The Hessian of the scalar `function` at `x`, applied to `direction`."""
    return (gradient(function, x + step * direction, step) - gradient(function, x - step * direction, step)) / (
        2 * step
    )
