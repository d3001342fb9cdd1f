"""The values of nodes that depend on no argument. NumPy computes them, under any trace and any mesh."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from jaxops.rewrite._graph import Node


def _divided(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """XLA rounds a quotient of integers towards 0, and gives -1 for a divisor of 0."""
    return np.where(b == 0, np.invert(0 * a), (a - np.fmod(a, b)) // b) if a.dtype.kind in "iu" else a / b


def _selected(which: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    return np.where(which, cases[1], cases[0]) if which.dtype == bool else np.choose(which, cases, mode="clip")


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divided,
    "neg": np.negative,
    "abs": np.abs,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "ge": np.greater_equal,
    "min": np.minimum,
    "max": np.maximum,
    "sign": np.sign,
    "sqrt": np.sqrt,
    "pow": np.power,
    "log": np.log,
    "rem": lambda a, b: np.where(b == 0, a, np.fmod(a, b)) if a.dtype.kind in "iu" else np.fmod(a, b),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "select_n": _selected,
    **dict.fromkeys(("convert_element_type", "copy", "pvary", "stop_gradient"), lambda x: x),
}


def _along(node: "Node", x: np.ndarray, axes: Sequence[int]) -> np.ndarray:
    sizes = dict(zip(axes, x.shape, strict=True))
    return x.reshape([sizes.get(axis, 1) for axis in range(len(node.shape))])


def _sliced(node: "Node", x: np.ndarray) -> np.ndarray:
    params = node.params
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * x.ndim))]


def _window(node: "Node", x: np.ndarray, *starts: np.ndarray) -> np.ndarray:
    firsts = np.clip(starts, 0, np.subtract(x.shape, node.shape)).astype(int)
    return x[tuple(map(slice, firsts, firsts + node.shape))]


_MOVES: dict[str, Callable[..., np.ndarray]] = {
    "iota": lambda node: _along(node, np.arange(node.shape[axis := node.params["dimension"]]), [axis]),
    "broadcast_in_dim": lambda node, x: _along(node, x, node.params["broadcast_dimensions"]),
    "concatenate": lambda node, *parts: np.concatenate(parts, node.params["dimension"]),
    "transpose": lambda node, x: x.transpose(node.params["permutation"]),
    "slice": _sliced,
    "dynamic_slice": _window,
    **dict.fromkeys(("reshape", "squeeze"), lambda node, x: x.reshape(node.shape)),
}
FOLDS = ELEMENTWISE.keys() | _MOVES.keys()


def computed(op: str, operands: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Apply an elementwise primitive to arrays that broadcast."""
    with np.errstate(all="ignore"):
        return np.asarray(ELEMENTWISE[op](*operands)).astype(dtype, copy=False)


def folded(node: "Node") -> np.ndarray:
    """The value of a known node, with size 1 along the axes where it was only broadcast."""
    node = node.twin
    if "value" not in node.memo:
        operands = list(map(folded, node.inputs))
        if node.op in ELEMENTWISE:
            x = computed(node.op, operands, node.dtype)
        elif node.op == "constant":
            x = np.asarray(node.value)
        else:
            x = _MOVES[node.op](node, *map(np.broadcast_to, operands, (x.shape for x in node.inputs)))
        x = x.reshape((1,) * (len(node.shape) - x.ndim) + x.shape)
        node.memo["value"] = x[..., *(slice(None if stride else 1) for stride in x.strides)].astype(
            node.dtype, copy=False
        )
    return node.memo["value"]
