"""Steps of the zoo's models, with `optimize` and without. Those that have budgets need only Flax."""

from collections.abc import Iterator
from dataclasses import replace

from benchmarks.plans.case import Budget, Planned
from benchmarks.plans.plan import Assumptions, cudnn_or_dearest
from benchmarks.zoo.data import Graph
from benchmarks.zoo.model import Model
from benchmarks.zoo.models import BY_TITLE


def planned(model: Model) -> Planned:
    """On one device."""
    # A graph's sums branch, and loop, only for crowded indices.
    assumed = Assumptions(0, min) if isinstance(model.size, Graph) else Assumptions(branch=cudnn_or_dearest)
    more = {"values": lambda: model.build()[1:], "steps": True, "devices": (1,), "assumed": assumed}
    if model.size.dtype != "float32":
        more["exact"] = replace(model, size=model.size._replace(dtype="float32")).original
    return Planned(model.title, "", None, model.optimized, {"original": model.original}, **more)


def optimized(model: Model) -> Planned:
    return replace(planned(model), title=f"optimize, {model.title}")


def _budgeted(model: Model, name: str, memory: float) -> Planned:
    return replace(optimized(model), name=name, budget=Budget(1.05, memory=memory))


def cases() -> Iterator[Planned]:
    language = "dot_product_attention linear_cross_entropy"
    yield _budgeted(BY_TITLE["Linen transformer"].for_gpu("bfloat16"), language, 0.5)
    yield _budgeted(BY_TITLE["Linen transformer, padded"].for_gpu("bfloat16"), language, 0.5)
    yield _budgeted(BY_TITLE["Linen CNN, average pools"].for_gpu("float32"), "avg_pool", 1.05)
