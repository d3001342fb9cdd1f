"""Training steps of whole models, without the optimiser."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType

import jax

import jaxops
from benchmarks import tuned
from benchmarks.case import Case
from benchmarks.models import classifier, graph_attention, graph_net, llama, mobilenet, stack, transformer

# It allows for TF32 products, and for a ReLU that rounding switches on in one form only.
_TOLERANCE = 2e-2
_CHECKPOINTED = (stack.checkpointed, stack.checkpointed)
# The tuned form gives attention's result the second name.
_ATTENTION = jax.checkpoint_policies.save_only_these_names("dot_product_attention", "attention")
_ATTENTION_SAVED = (partial(stack.checkpointed, policy=_ATTENTION),) * 2
# jaxops' policy is looked up late, so that the cases also load with a `--base` that lacks it.
_PRODUCTS_SAVED = (
    lambda *arguments: stack.checkpointed(*arguments, jaxops.products_saveable),
    partial(stack.checkpointed, policy=tuned.POLICY),
)


def _step(title: str, tags: str, model: ModuleType, sizes: Callable | tuple, stacks: tuple = (), **options) -> Case:
    """A step in every form.

    Args:
        sizes: Those of the model's arguments, or a function that gives them for a number of elements.
        stacks: How jaxops and plain JAX run the layers, if not in the model's own way. PyTorch is then left out.
    """

    def inputs(rng, elements):
        return model.arguments(rng, *(sizes(elements) if callable(sizes) else sizes), **options), {}

    forms = [model.OURS, model.PLAIN, model.TUNED]
    if stacks:
        forms = [layers._replace(stack=way) for layers, way in zip(forms, (*stacks, stacks[1]), strict=True)]
    ours, plain, best, *peers = (partial(model.loss, layers) for layers in (*forms, *([] if stacks else model.PEERS)))
    return Case(title, tags, inputs, ours, plain, peers, tuned=best, tolerance=_TOLERANCE)


def _both_ways(title: str, tags: str, model: ModuleType, *sizes: int) -> Iterator[Case]:
    yield _step(title, tags, model, sizes)
    yield _step(f"{title}, checkpointed", tags, model, sizes, _CHECKPOINTED)


def _scalable() -> Iterator[Case]:
    """Each model at any size: a layer has about that many scores, logits, results or elements of messages."""

    def square(elements):
        return (math.isqrt(elements),) * 2

    def graph(degree):
        return lambda elements: (nodes := max(elements // 64 // degree, 2 * degree), degree * nodes)

    yield _step("transformer", "model", transformer, lambda n: (1, *square(n), 2))
    yield _step(
        "transformer, checkpointed", "model", transformer, lambda n: (1, *square(n), 2), _CHECKPOINTED, stacked=True
    )
    yield _step("Llama, products saved", "model", llama, lambda n: (*square(n), 2, 192), _PRODUCTS_SAVED)
    yield _step("MobileNet", "model", mobilenet, lambda n: (8, max(math.isqrt(n // 64), 64)))
    yield _step("graph net", "model", graph_net, graph(20))
    yield _step("classifier", "model", classifier, lambda n: (n // classifier.WIDTH,))
    yield _step("graph attention", "model", graph_attention, graph(10))


def _transformers() -> Iterator[Case]:
    def title(batch, length, words, depth):
        return f"{batch} x {length:,} tokens, {words:,} words, {depth} layers"

    long = [(1, 2048, 50_000, 4), (1, 4096, 10_000, 4)]
    for sizes in [(1, 2048, 10_000, 4), *long, (4, 512, 32_000, 4), (1, 128, 1000, 4)]:
        yield _step(title(*sizes), "transformer", transformer, sizes)
    for sizes in long:
        yield _step(f"{title(*sizes)}, checkpointed", "transformer", transformer, sizes, _CHECKPOINTED, stacked=True)
    yield _step(
        f"{title(*long[0])}, products saved", "transformer", transformer, long[0], _PRODUCTS_SAVED, stacked=True
    )
    deep = (1, 2048, 32_000, 24)
    yield _step(title(*deep), "deep", transformer, deep)
    yield _step(f"{title(*deep)}, checkpointed", "deep", transformer, deep, _CHECKPOINTED, stacked=True)
    lean = {", checkpointed": _CHECKPOINTED, ", attention saved": _ATTENTION_SAVED}
    for length in (1024, 4096):
        for way, stacks in {"": (), **lean, ", products saved": _PRODUCTS_SAVED}.items():
            timed = length == 1024 and way in lean
            yield _step(f"SmolLM2, {length:,} tokens{way}", "llama-memory" + " llama" * timed, llama, (length,), stacks)
    # The naive form would take minutes for each call.
    longest = _step("SmolLM2, 4,096 tokens, checkpointed, tuned only", "llama", llama, (4096,), _CHECKPOINTED)
    yield replace(longest, plain=None)


def cases() -> Iterator[Case]:
    yield from (*_scalable(), *_transformers())
    yield from _both_ways("classifier, 65,536 rows", "classifier", classifier, 2**16)
    for batch, side in [(16, 224), (32, 96)]:
        yield _step(f"MobileNet, {batch} images of {side} x {side}", "mobilenet", mobilenet, (batch, side))
    yield from _both_ways("graph net, 25,000 nodes, 500,000 edges", "graph-net", graph_net, 25_000, 500_000)
    yield _step("graph net, 50,000 nodes, 1,000,000 edges", "graph-net", graph_net, (50_000, 1_000_000))
    yield from _both_ways("graph attention, 25,000 nodes, 250,000 edges", "graph-net", graph_attention, 25_000, 250_000)
