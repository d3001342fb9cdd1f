"""Matrix and tensor products, biases and triangles."""

import jax.numpy as jnp
from jax import Array

from jaxops._core import check
from jaxops._core.convert import Data
from jaxops._core.dtypes import NUMERIC
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Call
from jaxops.libnd4j.elementwise.activations import relu


def _matmul(call: Call) -> Data:
    def turned(x: Data, position: int, name: str) -> Data:
        return x.mT if call.choice(position, f"whether to transpose {name}") and x.ndim > 1 else x

    x, y = turned(call["x"], 0, "x"), turned(call["y"], 1, "y")
    fits = x.ndim and y.ndim and x.shape[:-2] == y.shape[:-2] and x.shape[-1] == y.shape[-min(y.ndim, 2)]
    shapes = f"shapes {x.shape} and {y.shape} after any transposes"
    call.require(fits, "x and y must have the same batch axes, and as many columns in x as rows in y", shapes)
    product, alpha = turned(x @ y, 2, "the result"), call.targ(0, "alpha", 1.0)
    return product if alpha == 1 else alpha * product


def _tensordot(call: Call) -> Array:
    count, paired = call.count(0, "the number of axes of a", least=0), []
    fits = len(call.iargs) >= 2 * count + 2 and call.iargs[count + 1] == count
    call.require(fits, "iargs must hold a count and that many axes, for a and again for b", call.iargs)
    for name, start in (("a", 1), ("b", count + 2)):
        axes = call.iargs[start : start + count]
        check.axes(axes, call[name].shape)
        paired.append({axis % call[name].ndim: call[name].shape[axis] for axis in axes})
    sizes = [list(of.values()) for of in paired]
    call.require(sizes[0] == sizes[1], "the paired axes of a and b must have the same sizes", sizes)
    return jnp.tensordot(call["a"], call["b"], [list(of) for of in paired])


def _dense(call: Call) -> Data:
    transposed = call.choice(0, "transposeW")
    outputs = call.sizes(x="batch inputs", w="outputs inputs" if transposed else "inputs outputs")["outputs"]
    return call["x"] @ (call["w"].T if transposed else call["w"]) + call.flat("bias", outputs)


def _bias_add(call: Call) -> Data:
    x, first = call["x"], call.flag(0)
    check.rank("x", x, 1 + first)
    bias = call.flat("bias", x.shape[1 if first else -1])
    return x + (bias.reshape(bias.size, *[1] * (x.ndim - 2)) if first else bias)


def _cross(call: Call) -> Array:
    call.sizes(a="... 3", b="... 3")
    return jnp.cross(call["a"], call["b"])


def _triu(call: Call) -> Array:
    x = call["x"]
    check.rank("x", x, 1)
    x = jnp.broadcast_to(x, x.shape * 2) if x.ndim == 1 else x
    return jnp.triu(x, _diagonal(call, 0, *x.shape[-2:]))


def _tri(call: Call) -> Array:
    rows = call.count(0, "the rows", least=0)
    columns = call.count(1, "the columns", rows, least=0)
    return jnp.tri(rows, columns, _diagonal(call, 2, rows, columns), jnp.float32)


def _diagonal(call: Call, position: int, rows: int, columns: int) -> int:
    """Beyond the corners all diagonals are alike, and one that is far out would overflow an index."""
    return max(-rows, min(call.iarg(position, "the diagonal", 0), columns))


_FORWARD = (
    Composite(
        "matmul",
        "Return alpha * x @ y, of vectors, matrices or equal batches of matrices.",
        _matmul,
        "x, y",
        "iargs: whether to transpose [x], [y], [the result]; targs: [alpha = 1]",
        ("mMul", "mmul", "gemm", "gemv", "dot"),
        NUMERIC,
    ),
    Composite(
        "tensormmul",
        "Sum the products of a and b over pairs of axes.",
        _tensordot,
        "a, b",
        "iargs: count, axes of a..., count, axes of b...",
        ("tensordot",),
        NUMERIC,
    ),
    Composite("xw_plus_b", "Return x @ w + bias.", _dense, "x, w, bias", "iargs: [transposeW = 0]", dtypes=NUMERIC),
    Composite(
        "triu",
        "Zero all below a diagonal. A vector is first repeated as the rows of a square.",
        _triu,
        "x",
        "iargs: [diagonal = 0]",
    ),
)

ENTRIES = (
    *(entry for forward in _FORWARD for entry in forward.with_vjp()),
    *Composite(
        "biasadd",
        "Add a vector along the last axis, or along axis 1.",
        _bias_add,
        "x, bias",
        "bargs: [channelsFirst = false]",
        ("bias_add",),
        NUMERIC,
    ).with_vjp(synonyms=("BiasAddGrad",)),
    Composite(
        "relu_layer",
        "Return relu(x @ w + bias).",
        lambda call: relu(_dense(call), call.targ(0, "the cutoff", 0.0)),
        "x, w, bias",
        "iargs: [transposeW = 0]; targs: [cutoff = 0]",
        floats=True,
    ),
    Composite("cross", "Return the cross product along a last axis of 3.", _cross, "a, b", dtypes=NUMERIC),
    Composite("tri", "Return ones on and below a diagonal.", _tri, "", "iargs: rows, [columns = rows], [diagonal = 0]"),
)
