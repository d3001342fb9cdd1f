"""Decoders of the tiling and diagonal ops."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.dtypes import FLOAT, NUMERIC
from jaxops.libnd4j._entry import Call, Entry
from jaxops.ops import matrix, tile

C_ORDER, FORTRAN_ORDER = -99, -102
_DTYPE_CODES = {1: "bool", 3: "float16", 5: "float32", 6: "float64", 17: "bfloat16"} | {
    first + i: f"{kind}{8 << i}" for first, kind in ((7, "int"), (11, "uint")) for i in range(4)
}


def _tile_to_shape(call: Call) -> list[Array]:
    x = call["x"]
    call.require(call.iargs, "iargs must hold the target shape", "none")
    if not call.is_bp:
        broadcasts = all(size in (1, target) for size, target in zip(x.shape[::-1], call.iargs[::-1], strict=False))
        expected = f"libnd4j only broadcasts (jaxops.tile_to_shape also tiles), so iargs must broadcast {x.shape}"
        call.require(broadcasts, expected, call.iargs)
    return call.run(x, shape=call.iargs)


def _tile(call: Call) -> list[Array]:
    x = call["x"]
    reps = call.integers("reps") if "reps" in call and len(call.iargs) != x.ndim else call.iargs
    call.require(
        len(reps) == x.ndim and 0 not in reps, f"reps must hold a positive count for each axis of {x.shape}", reps
    )
    return call.run(x, reps=reps)


def _broadcast_to(call: Call) -> list[Array]:
    given = call["shape"].shape
    call.require(
        len(given) < 2 or (len(given) == 2 and 1 in given), "shape must be a scalar or a vector", f"shape {given}"
    )
    return call.run(call["x"], shape=call.integers("shape", NUMERIC))


def _repeat(call: Call) -> list[Array]:
    call.require(len(call.iargs) > 1, "iargs must hold the counts and then the axis", call.iargs)
    return call.run(call["x"], repeats=call.iargs[:-1], axis=call.iargs[-1])


def _eye(call: Call) -> list[Array]:
    for name, x in call.inputs.items():
        call.require(x.ndim == 1, f"{name} must have rank 1", f"shape {x.shape}")
    sizes = tuple(size for name in call.inputs for size in call.integers(name)) if call.inputs else call.iargs
    if sizes[:1] in ((C_ORDER,), (FORTRAN_ORDER,)):  # JAX arrays have no memory order to choose
        sizes = sizes[1:]
    call.require(sizes, "iargs or the inputs must hold at least the number of rows", "no size")
    code = call.targs[0] if call.targs else 5
    call.require(code in _DTYPE_CODES, f"targs[0] must be one of the dtype codes {sorted(_DTYPE_CODES)}", code)
    return call.run(*sizes[:2], batch_shape=sizes[2:], dtype=jnp.dtype(_DTYPE_CODES[int(code)]))


def _diag(call: Call) -> list[Array]:
    x = call["x"]
    call.require(x.ndim <= 3, "x must have rank 3 or less", f"shape {x.shape}")
    [result] = call.run(x.ravel() if x.ndim == 0 or (x.ndim == 2 and 1 in x.shape) else x)
    return [result.reshape(x.shape) if call.is_bp else result]


def _diag_part(call: Call) -> list[Array]:
    x = call["x"]
    call.require(
        x.ndim in (2, 4, 6) and len(set(x.shape)) == 1, "x must have 2, 4 or 6 axes of one size", f"shape {x.shape}"
    )
    return call.run(x)


def _unary(call: Call) -> list[Array]:
    return call.run(call["x"])


def _matrix_set_diag(call: Call) -> list[Array]:
    x, diagonal = call["x"], call["diagonal"]
    if jnp.result_type(x) != jnp.result_type(diagonal):
        raise TypeError(f"{call.entry.name}: diagonal must have x's dtype {x.dtype}, got {diagonal.dtype}")
    return call.run(x, diagonal)


def _matrix_band_part(call: Call) -> list[Array]:
    x, given = call["x"], [name for name in ("lower", "upper") if name in call]
    widths = tuple(width for name in given for width in call.integers(name)) if given else call.iargs
    call.require(len(widths) == 2, "iargs or the inputs must hold the lower and the upper width", widths)
    fits = all(width == -1 or abs(width) < size for width, size in zip(widths, x.shape[-2:], strict=False))
    call.require(fits, f"each width must be -1, or smaller in magnitude than its axis of {x.shape[-2:]}", widths)
    return call.run(x, lower=widths[0], upper=widths[1])


ENTRIES = (
    *Entry("tile_to_shape", tile.tile_to_shape, _tile_to_shape, "x", "iargs: shape").with_bp(),
    *Entry("tile", tile.tile, _tile, "x, [reps]", "iargs: [a count for each axis]").with_bp(),
    *Entry("broadcast_to", tile.broadcast_to, _broadcast_to, "x, shape").with_bp(),
    *Entry("repeat", tile.repeat, _repeat, "x", "iargs: counts..., axis").with_bp(),
    Entry("eye", matrix.eye, _eye, "[sizes...]", "iargs: [-99 or -102], rows, [cols], [batch...]; targs: [dtype code]"),
    *Entry("diag", matrix.diag, _diag, "x", synonyms=("MatrixDiag",)).with_bp(),
    *Entry("diag_part", matrix.diag_part, _diag_part, "x", synonyms=("DiagPart",)).with_bp(),
    *Entry("matrix_diag", matrix.matrix_diag, _unary, "x").with_bp(),
    *Entry("matrix_diag_part", matrix.matrix_diag_part, _unary, "x").with_bp(),
    *Entry(
        "matrix_set_diag", matrix.matrix_set_diag, _matrix_set_diag, "x, diagonal", synonyms=("MatrixSetDiag",)
    ).with_bp(),
    *Entry(
        "matrix_band_part",
        matrix.matrix_band_part,
        _matrix_band_part,
        "x, [lower], [upper]",
        "iargs: [lower, upper]",
        synonyms=("band_part",),
        dtypes=NUMERIC,
    ).with_bp(),
    *Entry("trace", matrix.trace, _unary, "x", dtypes=FLOAT).with_bp(),
)
