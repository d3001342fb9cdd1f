"""What a model of the zoo is: a function of its library's module, a size, and the patterns that it holds."""

import argparse
import dataclasses
import importlib
import re
import threading
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import NamedTuple

import jax

import jaxops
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

    def is_installed(self) -> bool:
        try:
            _library(self)
        except (ImportError, AttributeError):  # a later transformers lacks the classes of Flax
            return False
        return True

    def build(self) -> Built:
        return _built(self)

    def original(self, params: object, batch: object) -> tuple:
        return jax.value_and_grad(self.build().loss, has_aux=True)(params, batch)

    def optimized(self, params: object, batch: object) -> tuple:
        return jax.value_and_grad(jaxops.optimize(self.build().loss), has_aux=True)(params, batch)

    def for_gpu(self, dtype: str) -> "Model":
        title = f"{self.title.replace(f', {self.size.dtype}', '')}, {dtype}"
        return dataclasses.replace(self, title=title, size=self.size.for_gpu()._replace(dtype=dtype))


_LAST = threading.local()  # each thread keeps the model that it built last


def _library(model: Model) -> ModuleType:
    return importlib.import_module(f"benchmarks.zoo.libraries.{model.builder.split('.')[0]}")


def _built(model: Model) -> Built:
    if getattr(_LAST, "model", None) != model:
        builder = getattr(_library(model), model.builder.split(".")[1])
        with jax.default_device(jax.devices("cpu")[0]):  # a card would compile a kernel for each initialiser
            _LAST.built, _LAST.model = Built(*builder(model.size, **dict.fromkeys(model.flags, True))), model
    return _LAST.built


def chosen(models: Sequence[Model], only: str, parser: argparse.ArgumentParser) -> list[Model]:
    """Those that a command's `--only` picks."""
    try:
        found = [model for model in models if re.search(only, model.title)]
    except re.error as error:
        parser.error(f"--only must be a regular expression, got {only!r}: {error}")
    if not found:
        parser.error(f"--only matches no model, got {only!r}")
    return found
