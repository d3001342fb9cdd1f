"""A step of each model of the zoo, with `optimize` and without."""

from collections.abc import Iterator

from benchmarks.case import Case
from benchmarks.zoo.model import Model
from benchmarks.zoo.models import DEEP, MODELS


def _case(model: Model, tag: str) -> Case:
    return Case(model.title, tag, lambda rng, elements: (model.build()[1:], {}), model.optimized, model.original)


def cases() -> Iterator[Case]:
    yield from (_case(model, "zoo") for model in MODELS)
    yield from (_case(model, "zoo-deep") for model in DEEP)
