"""What a model of the zoo is: a function of its library's module, a size, and the patterns that it holds."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import NamedTuple

import jax

from benchmarks.zoo.data import Graph, Images, Text


class Built(NamedTuple):
    """`loss(params, batch)` gives the loss and whatever else the step returns."""

    loss: Callable
    params: object
    batch: object


@dataclasses.dataclass(frozen=True)
class Model:
    """A row of the zoo.

    Attributes:
        builder: A function in `benchmarks.zoo.libraries`, as "module.function".
        patterns: How often its code calls attention, a head over all tokens, a pool, a depthwise convolution or message
            passing. The body of a scan counts once.
        flags: The options of the builder that are true.
    """

    title: str
    builder: str
    patterns: int
    size: Text | Images | Graph = dataclasses.field(default_factory=Text)
    flags: tuple[str, ...] = ()

    def build(self) -> Built:
        return _built(self)


@functools.lru_cache(maxsize=1)
def _built(model: Model) -> Built:
    module, name = model.builder.split(".")
    builder = getattr(importlib.import_module(f"benchmarks.zoo.libraries.{module}"), name)
    return Built(*builder(model.size, **dict.fromkeys(model.flags, True)))


def step(loss: Callable) -> Callable:
    return jax.value_and_grad(loss, has_aux=True)
