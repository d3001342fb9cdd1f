"""Records which ops run, and on what shapes."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxops._core.context import Setting
from jaxops._core.convert import Tree, is_traced
from jaxops._core.dtypes import is_float
from jaxops._core.sealed import Sealed


class OpRecord(NamedTuple):
    """One call of an op, as `record_ops` logs it.

    Attributes:
        name: That of the op, or of its `_bp`.
        input_shapes: The shape of each array that it took. For a `_bp`, those of `grad` come last.
        output_shapes: The shape of each array that it gave.

    Examples:
        >>> import jaxops
        >>> with jaxops.record_ops() as log:
        ...     _ = jaxops.reduce_sum([[1, 2], [3, 4]], axis=1)
        >>> log[0].name, log[0].output_shapes
        ('reduce_sum', ((2,),))
    """

    name: str
    input_shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]


class _Recorder(threading.local):
    """The open logs of one thread, and the value that its blocks add to jit's cache key.

    A function that was traced under the key would not run its ops again, so the next block needs a new one. JAX keeps
    what it compiles under each key, so the key stays the same for as long as no op has been traced.
    """

    def __init__(self) -> None:
        self.logs: list[list[OpRecord]] = []
        self.next_key = object()


_recorder = _Recorder()
_key = Setting[object](None)


@contextlib.contextmanager
def record_ops() -> Iterator[list[OpRecord]]:
    """Log each op, and each `_bp` rule, that this thread runs in the block.

    Under jit, scan or vmap an op is recorded when it is traced, with the shapes that the traced function sees. So a
    jitted function that calls ops is compiled again for each block, and JAX keeps each version until its
    `clear_cache()`; code outside jit leaves nothing behind. Blocks may be nested.

    Yields:
        A list, which gains an `OpRecord` for each call.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxops
        >>> with jaxops.record_ops() as log:
        ...     _ = jax.grad(jaxops.reduce_prod)(jnp.ones((2, 3)))
        >>> log
        [OpRecord(name='reduce_prod', input_shapes=((2, 3),), output_shapes=((),)),
         OpRecord(name='reduce_prod_bp', input_shapes=((2, 3), ()), output_shapes=((2, 3),))]
    """
    _recorder.logs.append([])
    try:
        with _key(_recorder.next_key):
            yield _recorder.logs[-1]
    finally:
        _recorder.logs.pop()


def is_recording() -> bool:
    return _key.value is not None


def paused() -> contextlib.AbstractContextManager[None]:
    """Leave the ops in a block out of the logs. They then reuse what was compiled before recording began."""
    return _key(None)


def record(name: str, inputs: object, outputs: object) -> None:
    """Log one call, if a `record_ops` block is open. `inputs` and `outputs` are pytrees of arrays."""
    if is_recording():
        _log(OpRecord(name, _shapes(inputs), _shapes(outputs)))


def recording_the_rule(name: str, inputs: Tree, outputs: Tree, rule: str = "") -> Tree:
    """`outputs`, which log the op's rule, by default `NAME_bp`, when a gradient reaches them.

    The rule cannot log itself: it lies inside a jit, whose transpose JAX traces only once.
    """
    results, tree = jax.tree.flatten(outputs)
    floats = [i for i, x in enumerate(results) if is_float(x)]
    shapes = _shapes(inputs), _shapes([x for x in jax.tree.leaves(inputs) if is_float(jax.typeof(x))])

    def transpose(_: object, grads: Sequence[Array | None]) -> Sequence[Array | None]:
        if is_recording():
            _log(OpRecord(rule or f"{name}_bp", shapes[0] + _shapes(grads), shapes[1]))
        return grads

    def same(*arrays: Array) -> list[Array]:
        return list(arrays)

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        types = tuple(map(jax.typeof, tangents))
        return list(primals), Sealed(name, same, types, (True,) * len(types), same, transpose)(*tangents)

    watched = jax.custom_jvp(same)
    watched.defjvp(jvp)
    passed = dict(zip(floats, watched(*(results[i] for i in floats)), strict=True))
    return jax.tree.unflatten(tree, (passed.get(i, x) for i, x in enumerate(results)))


def _shapes(tree: object) -> tuple[tuple[int, ...], ...]:
    return tuple(map(np.shape, jax.tree.leaves(tree)))


def _log(entry: OpRecord) -> None:
    for log in _recorder.logs:
        log.append(entry)
    if is_traced(jnp.zeros(())):  # even a constant is traced under jit, but not under grad or vmap alone
        _recorder.next_key = object()
