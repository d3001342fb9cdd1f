"""Records which ops run, and on what shapes."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxops._core.validate import is_traced


class OpRecord(NamedTuple):
    """One call of an op: its name and the shapes of its array inputs and outputs."""

    name: str
    input_shapes: tuple[tuple[int, ...], ...]
    output_shapes: tuple[tuple[int, ...], ...]


class _Recorder:
    """Hashes by identity, so that each `record_ops` block is a new entry in jit's cache."""

    def __init__(self, logs: tuple[list[OpRecord], ...]) -> None:
        self.logs = logs


_recorder = jax.make_user_context(None)


@contextlib.contextmanager
def record_ops() -> Iterator[list[OpRecord]]:
    """Yield a list that gains an `OpRecord` for each op, and each `_bp` rule, that this thread runs in the block.

    Under jit, scan or vmap an op is recorded when it is traced, with the shapes that the traced function sees.
    Functions that are already compiled are traced again, once for each block. Blocks may be nested.

    Examples:
        >>> import jax, jax.numpy as jnp, jaxops
        >>> with jaxops.record_ops() as log:
        ...     _ = jax.grad(jaxops.reduce_prod)(jnp.ones((2, 3)))
        >>> log
        [OpRecord(name='reduce_prod', input_shapes=((2, 3),), output_shapes=((),)),
         OpRecord(name='reduce_prod_bp', input_shapes=((2, 3), ()), output_shapes=((2, 3),))]
    """
    log: list[OpRecord] = []
    outer = _recorder.value.logs if is_recording() else ()
    with _recorder(_Recorder((*outer, log))):
        yield log
        # JAX's caches keep the recorder alive, and need not keep the logs.
        _recorder.value.logs = ()


def is_recording() -> bool:
    return _recorder.value is not None


def paused() -> contextlib.AbstractContextManager[None]:
    """Leave the ops in a block out of the logs. They then reuse what was compiled before recording began."""
    return _recorder(None)


def must_inline(arrays: Sequence[Any]) -> bool:
    """Whether to call an op without its jit, whose cached transpose would hide the rule's later runs from the log."""
    return is_recording() and is_traced(*arrays)


def recorded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, logged under `name` with its positional arguments as the inputs."""

    def run(*arrays: Any, **options: Any) -> Any:
        result = function(*arrays, **options)
        record(name, arrays, result)
        return result

    return run


def record(name: str, inputs: Any, outputs: Any) -> None:
    """Log one call, if a `record_ops` block is open. `inputs` and `outputs` are arrays or tuples of arrays."""
    if is_recording():
        entry = OpRecord(name, _shapes(inputs), _shapes(outputs))
        for log in _recorder.value.logs:
            log.append(entry)


def _shapes(arrays: Any) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(np.shape(x)) for x in (arrays if isinstance(arrays, tuple | list) else (arrays,)))
