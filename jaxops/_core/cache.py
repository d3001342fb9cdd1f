"""Keeps a bounded number of compiled programs, each of which takes megabytes, however often an option changes."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# How many programs one function keeps: on trial, and otherwise.
_ON_TRIAL, _MOST = 16, 1024
# How many dropped options it recognises: more than a model has layers, and fewer than a schedule has steps.
_RECOGNISED = 128


class Programs(dict[K, V]):
    """The programs of one function, by their options. The oldest make room for new ones.

    Options such as a float or a function may follow a schedule and never come again, so their programs are on trial
    and soon dropped. One that soon comes again is compiled a second time, and then stays as long as any other.
    """

    def __init__(self) -> None:
        self._on_trial, self._others = collections.deque[K](), collections.deque[K]()
        self._dropped = collections.deque[int](maxlen=_RECOGNISED)
        self._lock = threading.Lock()

    def keep(self, key: K, program: V, *, fleeting: bool) -> V:
        with self._lock:
            if key not in self:
                on_trial = fleeting and hash(key) not in self._dropped
                queue, room = (self._on_trial, _ON_TRIAL) if on_trial else (self._others, _MOST)
                while len(queue) >= room:
                    self._dropped.append(hash(oldest := queue.popleft()))
                    del self[oldest]
                queue.append(key)
            return self.setdefault(key, program)


def jit_named(name: str, function: Callable[..., V]) -> Callable[..., V]:
    """Compile under this name, which is what jaxprs and profiles then show."""
    function.__name__ = function.__qualname__ = name
    return jax.jit(function)


def jit_for_each(name: str, function: Callable[..., V], is_fleeting: Callable[[Any], bool]) -> Callable[..., V]:
    """`jax.jit(function, static_argnums=0)`, with a jit for each static value, since JAX frees only a whole one."""
    programs = Programs[Hashable, Callable[..., V]]()

    def call(static: Hashable, *arrays: object) -> V:
        if (program := programs.get(static)) is None:
            program = jit_named(name, lambda *arrays: function(static, *arrays))
            program = programs.keep(static, program, fleeting=is_fleeting(static))
        return program(*arrays)

    return call
