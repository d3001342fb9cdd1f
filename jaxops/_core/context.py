"""Settings that hold in a `with` block and are part of jit's cache key."""

import contextlib
import threading
from typing import Any, Generic, TypeVar

import jax

T = TypeVar("T")

_lock = threading.Lock()


class Setting(Generic[T]):
    """A value for each thread. A function that was compiled under one value is traced again under another.

    JAX hears of a setting only when it is first changed, because a new entry in the key makes every jitted function of
    the program miss its cache once.
    """

    def __init__(self, default: T) -> None:
        self._default = default
        self._context: Any = None

    @property
    def value(self) -> T:
        return self._default if self._context is None else self._context.value

    def __call__(self, value: T) -> contextlib.AbstractContextManager[None]:
        with _lock:
            if self._context is None and value != self._default:
                self._context = jax.make_user_context(self._default)
        return contextlib.nullcontext() if self._context is None else self._context(value)
