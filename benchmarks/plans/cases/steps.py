"""Training steps of whole models, without the optimiser. Each device has a batch of its own, and all the weights."""

from collections.abc import Iterator
from functools import partial
from types import ModuleType

import jax

from benchmarks.models import classifier, graph_attention, graph_net, llama, mobilenet, stack, transformer
from benchmarks.plans import blank
from benchmarks.plans.case import Like, Planned

_CUDNN = partial(jax.nn.dot_product_attention, implementation="cudnn")


def _step(title: str, name: str, model: ModuleType, arrays: list, **changes: object) -> Planned:
    """`changes` apply to the layers of every form."""
    forms = {"ours": model.OURS, "plain": model.PLAIN} | ({} if model.TUNED is model.PLAIN else {"tuned": model.TUNED})
    if hasattr(model.PLAIN, "attend"):
        forms["cuDNN"] = model.PLAIN._replace(attend=_CUDNN)
    rivals = {form: partial(model.loss, layers._replace(**changes)) for form, layers in forms.items()}
    return Planned(title, name, arrays, rivals.pop("ours"), rivals, gradients=[0])


def _arrays(model: ModuleType, dtype: str, *sizes: int, **options: object) -> list:
    weights, *batch = model.arguments(blank.Generator(), *sizes, **options)
    return [blank.like(weights, dtype), *blank.like(batch, dtype, batch=0)]


def _graph(model: ModuleType) -> list:
    """The devices share the nodes, and each has edges of its own."""
    weights, x, senders, receivers, *labels = model.arguments(blank.Generator(), 100_000, 2_000_000)
    edges = blank.like([senders, receivers], "float32", batch=0)
    return [*blank.like([weights, x], "float32"), *edges, *blank.like(labels, "float32")]


def cases() -> Iterator[Planned]:
    language = "dot_product_attention linear_cross_entropy"
    arrays = _arrays(transformer, "bfloat16", 16, 1024, 50_304, 2, 768)
    yield _step("step of 2 layers of GPT-2", f"{language} layer_norm gelu", transformer, arrays)
    arrays = [_arrays(llama, "bfloat16", 2048)[0], *[Like((8, 2048), "int32", batch=0)] * 2]
    yield _step("step of SmolLM2, checkpointed", f"{language} rms_norm silu", llama, arrays, stack=stack.checkpointed)
    arrays = _arrays(mobilenet, "float32", 128, 224)
    yield _step("step of MobileNet", "conv max_pool batch_norm cross_entropy", mobilenet, arrays)
    yield _step("step of a classifier", "batch_norm softmax", classifier, _arrays(classifier, "float32", 2**20))
    yield _step("step of a graph net", "aggregate cross_entropy", graph_net, _graph(graph_net))
    yield _step("step of graph attention", "aggregate segment_softmax", graph_attention, _graph(graph_attention))
