"""Every op's timed case at an accelerator's size, and the layers of a large language model at theirs."""

import re
from collections.abc import Iterator, Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxops
from benchmarks.case import Case, times
from benchmarks.cases import tagged
from benchmarks.libraries import flax_norm, plain_losses
from benchmarks.plain import linear_attention
from benchmarks.plans import blank, draws
from benchmarks.plans.case import Like, Planned

ELEMENTS = 2**26  # of a device's largest array
# No form stores all the differences that the size of these cases counts. This gives 8,192 points on each side.
_SIZES = {"pairwise_distances": 2**31}

# The ops that are mostly called in bfloat16. The others are planned in float32.
_HALF = re.compile(
    r"(log_)?softmax|gelu|silu|softplus|log_sigmoid|mish|(batch|layer|rms|group)_norm|l2_normalize"
    r"|.*cross_entropy|.*_attention|.*_pool|conv.*|gather|embedding_bag|rope|linear_(log_probs|divergence)"
    r"|delta_rule|causal_conv|grouped_matmul|mixture_of_experts"
)
# The batch axis of each array, by the op's name. By default, only the first array has one, and it is its first axis.
_BATCHES = {
    r"scatter_nd|segment_.*|matrix_set_diag|take_along_axis|cosine_similarity|(sigmoid_)?cross_entropy": (0, 0),
    r"scatter_.*|embedding_bag": (None, 0, 0),
    r"gather(_nd)?": (None, 0),
    r"aggregate": (None, 0, 0, 0),
    r"edge_dot": (None, None, 0, 0),
    r"linear_(cross_entropy|log_probs)": (0, None, 0),
    r"linear_divergence": (0, None, 0, None, 0),
    r"rope": (0, 0),
    r"mixture_of_experts": (0, 0, 0),
    r"selective_scan": (0, 0, None, 0, 0, 0),
    r"causal_conv": (0, None, None, 0),
    r"linear_recurrence": (1, 1, 0),
    r".*_attention|delta_rule|ctc_loss|barnes_gains|cell_contains": (0, 0, 0, 0, 0),
}
# These have no batch, so the devices divide the same arrays among them, along these axes.
_SPLITS = {
    r"tile_to_shape|broadcast_to|diag|diag_part": (0,),
    r"barnes_(symmetrized|row_count|edge_forces)": (None, 0, 0),
}


def _cudnn(*arrays, **options):
    return jax.nn.dot_product_attention(*arrays, implementation="cudnn", **options)


def _associative(a, b, initial):
    gates, terms = lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), (a, b))
    return gates * initial + terms


def _by_products(x, y, metric):
    """It cancels for close points, but it is what is written for a GPU."""
    if metric == "cosine":
        x, y = (points / jnp.linalg.norm(points, axis=1, keepdims=True) for points in (x, y))
        return 1 - x @ y.T
    squares = jnp.maximum(jnp.square(x).sum(1)[:, None] + jnp.square(y).sum(1) - 2 * x @ y.T, 0)
    return jnp.sqrt(squares) if metric == "euclidean" else squares


# Further rivals, by the case's title. They take its arrays and options.
FOR_A_GPU = {
    r"(dot_product|flax)_attention": {"cuDNN": _cudnn},
    r"linear_attention|delta_rule": {f"chunks of {n}": partial(linear_attention.at_once, chunk=n) for n in (64, 128)},
    r"linear_recurrence": {"associative": _associative},
    r"pairwise_distances, (euclidean|sqeuclidean|cosine)": {"products": _by_products},
    r"layer_norm": {"Flax": flax_norm("LayerNorm")},
    r"rms_norm": {"Flax": flax_norm("RMSNorm")},
    r"group_norm": {"Flax": lambda *arrays, groups: flax_norm("GroupNorm", groups)(*arrays)},
    r"batch_norm": {"Flax": flax_norm("BatchNorm", use_running_average=False)},
}


def _lookup(table: Mapping, name: str, default: object) -> object:
    return next((value for pattern, value in table.items() if re.fullmatch(pattern, name)), default)


def _of(case: Case) -> Planned:
    dtype = "bfloat16" if _HALF.fullmatch(case.op) else "float32"
    elements = _SIZES.get(case.op, ELEMENTS)
    arrays, options = case.inputs(blank.Generator(), elements)
    splits = _lookup(_SPLITS, case.op, None)
    kind, axes = ("split", splits) if splits else ("batch", _lookup(_BATCHES, case.op, (0,)))
    likes = [blank.like(x, dtype, **{kind: dict(enumerate(axes)).get(i)}) for i, x in enumerate(arrays)]
    forms = {**case.named("plain"), **case.named("tuned"), **_lookup(FOR_A_GPU, case.title, {})}
    rivals = {name: partial(form, **options) for name, form in forms.items()}
    more = {
        "gradients": None if case.differentiable and case.autodiff else (),
        "values": lambda: case.inputs(np.random.default_rng(0), elements)[0],
    }
    return Planned(case.title, case.op, likes, partial(case.ours, **options), rivals, **more)


def _at_a_models_size(batch: int = 8, length: int = 4096, width: int = 4096, words: int = 131_072) -> Iterator[Planned]:
    x, vector = Like((batch, length, width), batch=0), Like((width,))
    tokens = Like((batch, length), "int32", batch=0, draw=draws.between(0, words))
    plain = {case.op: case.named("plain") for case in tagged("op")}
    for name, arrays in {"rms_norm": [x, vector], "layer_norm": [x, vector, vector]}.items():
        rivals = plain[name] | FOR_A_GPU[name]
        yield Planned(f"{name}, {times(*x.shape)}", name, arrays, getattr(jaxops, name), rivals)
    title = f"gather, {batch * length:,} rows of {times(words, width)}"
    yield Planned(title, "gather", [Like((words, width)), tokens], jaxops.gather, {"plain": lambda x, i: x[i]})
    arrays = [Like((length, words), batch=0), Like((length,), "int32", batch=0, draw=tokens.draw)]
    title = f"cross_entropy, {times(length, words)}"
    yield Planned(title, "cross_entropy", arrays, jaxops.cross_entropy, {"plain": plain_losses})


def cases() -> Iterator[Planned]:
    yield from (*_at_a_models_size(), *map(_of, tagged("op")))
