"""Checks attention through cuDNN against the tiles, on the device, where NVIDIA promises least."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxops
from benchmarks.measure import difference, with_gradients

# Beside the largest element. Both forms round the weights of the values to half precision.
TOLERANCE = {"bfloat16": 3e-2, "float16": 5e-3}
KERNEL = "__cudnn$fmha"  # in the text of a compiled program
BATCH, LENGTH, HEADS, FEATURES = 4, 320, 4, 64

_PLACES = np.arange(LENGTH)
_CAUSAL = {"is_causal": True}
_LENGTHS = {"query_seq_lengths": np.int32([200, 9, 320, 131]), "key_value_seq_lengths": np.int32([257, 320, 5, 131])}
_ZEROS = {"query_seq_lengths": np.int32([300, 0, 77, 0]), "key_value_seq_lengths": np.int32([64, 200, 0, 0])}
_MASK = (_PLACES % 7 != 2)[:, None] & (_PLACES % 3 != 1)
_KEYS = _LENGTHS["key_value_seq_lengths"][:, None, None, None] > _PLACES
# For each call, its options and the number of its key heads. Before Hopper, a mask has to ask for cuDNN.
CALLS = {
    "nothing hidden": ({}, HEADS),
    "causal": (_CAUSAL, HEADS),
    "grouped heads": (_CAUSAL, 2),
    "one key head": (_CAUSAL, 1),
    "window": (_CAUSAL | {"local_window_size": 100}, 2),
    "lengths": (_LENGTHS, HEADS),
    "zero lengths": (_CAUSAL | _ZEROS, 2),
    "rows that a window and lengths leave empty": (_CAUSAL | _LENGTHS | {"local_window_size": 20}, HEADS),
    "rows that a mask leaves empty": ({"mask": _MASK, "implementation": "cudnn"}, HEADS),
    "causal, with a mask of keys": (_CAUSAL | {"mask": _KEYS, "implementation": "cudnn"}, HEADS),
}
# Where the queries, the keys and the values get a NaN or an infinity. A flag, a length or a mask hides the last place
# of the first sequence from nearly all queries. Early places are seen, and only the first head's are spoilt.
SPOILT = {
    "finite": [[], [], []],
    "NaN and infinity, hidden": [[((0, -1), np.nan)], [((0, -1), np.inf)], [((0, -1), np.nan)]],
    "NaN and infinity, seen": [[((0, 8, 0, 1), np.nan)], [((1, 3, 0, 2), -np.inf)], [((3, 99, 0, 0), np.nan)]],
}


def _spoilt(x: np.ndarray, changes: list) -> np.ndarray:
    x = x.copy()
    for place, value in changes:
        x[place] = value
    return x


def agreement(options: dict, key_heads: int, dtype: str) -> Callable[[], list[str]]:
    """Compile both forms, and give a function that compares them on each kind of input. NaN must stand alike in both.

    That function must run alone: XLA fails to load cuDNN's kernels while another thread uses the card.
    """
    rng = np.random.default_rng(0)
    shapes = [(BATCH, LENGTH, heads, FEATURES) for heads in (HEADS, HEADS, key_heads, key_heads)]
    grad, *arrays = (rng.standard_normal(shape).astype(jnp.dtype(dtype)) for shape in shapes)
    forms = (partial(jaxops.dot_product_attention, **options | way) for way in ({}, {"implementation": "xla"}))
    kernel, tiles = (jax.jit(with_gradients(form)).lower(grad, *arrays).compile() for form in forms)
    if KERNEL not in kernel.as_text():
        raise AssertionError("the call did not take cuDNN")
    inputs = [[grad, *map(_spoilt, arrays, changes)] for changes in SPOILT.values()]
    return lambda: [difference(kernel(*given), tiles(*given), TOLERANCE[dtype]) for given in inputs]


def rows() -> dict[str, Callable]:
    return {
        f"cuDNN, {name}, {dtype}": partial(agreement, *call, dtype)
        for dtype in TOLERANCE
        for name, call in CALLS.items()
    }
