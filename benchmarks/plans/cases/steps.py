"""Training steps of whole models, without the optimiser. Each device has a batch of its own, and all the weights."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import jax
import numpy as np

from benchmarks.models import classifier, graph_attention, graph_net, llama, mobilenet, stack, transformer
from benchmarks.plans import blank
from benchmarks.plans.case import Planned

_CUDNN = partial(jax.nn.dot_product_attention, implementation="cudnn")


def _step(title: str, name: str, model: ModuleType, arguments: Callable, dtype: str, shared=(), **changes) -> Planned:
    """`arguments(rng)` gives the weights and the batch, whose arrays at the places `shared` are whole on each device.

    `changes` apply to the layers of every form.
    """
    forms = {"ours": model.OURS, "plain": model.PLAIN} | ({} if model.TUNED is model.PLAIN else {"tuned": model.TUNED})
    if hasattr(model.PLAIN, "attend"):
        forms["cuDNN"] = model.PLAIN._replace(attend=_CUDNN)
    rivals = {form: partial(model.loss, layers._replace(**changes)) for form, layers in forms.items()}
    given = enumerate(arguments(blank.Generator()))
    arrays = [blank.like(x, dtype, batch=None if i in (0, *shared) else 0) for i, x in given]
    more = {"gradients": [0], "values": lambda: arguments(np.random.default_rng(0))}
    return Planned(title, name, arrays, rivals.pop("ours"), rivals, **more)


def _smollm2(rng) -> list:
    weights = llama.arguments(rng, 2048)[0]
    return [weights, *rng.integers(0, len(weights[0]), (2, 8, 2048), np.int32)]


def _graph(title: str, name: str, model: ModuleType) -> Planned:
    """The devices share the nodes, and each has edges of its own."""
    return _step(title, name, model, lambda rng: model.arguments(rng, 100_000, 2_000_000), "float32", (1, 4))


def cases() -> Iterator[Planned]:
    def sized(model, *sizes):
        return model, lambda rng: model.arguments(rng, *sizes)

    language, gpt2 = "dot_product_attention linear_cross_entropy", sized(transformer, 16, 1024, 50_304, 2, 768)
    yield _step("step of 2 layers of GPT-2", f"{language} layer_norm gelu", *gpt2, "bfloat16")
    title = "step of SmolLM2, checkpointed"
    yield _step(title, f"{language} rms_norm silu", llama, _smollm2, "bfloat16", stack=stack.checkpointed)
    yield _step("step of MobileNet", "conv max_pool batch_norm cross_entropy", *sized(mobilenet, 128, 224), "float32")
    yield _step("step of a classifier", "batch_norm softmax", *sized(classifier, 2**20), "float32")
    yield _graph("step of a graph net", "aggregate cross_entropy", graph_net)
    yield _graph("step of graph attention", "aggregate segment_softmax", graph_attention)
