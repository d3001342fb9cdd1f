"""The step of a hybrid model, without the optimiser. Each device has a batch of its own, and all the weights."""

from collections.abc import Iterator
from functools import partial

import jax
from jax import P, lax

from benchmarks.models import hybrid, stack
from benchmarks.plain import experts, linear_attention
from benchmarks.plans import blank, draws
from benchmarks.plans.case import Budget, Planned
from benchmarks.plans.h100 import AXIS
from benchmarks.plans.plan import Assumptions

# The experts are those of Qwen3-30B-A3B. The words are few, so that the head does not outweigh just four layers.
_SIZES = hybrid.Sizes(words=32_768, width=2048, head=128, experts=128, hidden=768, top=8)


def _plain(weights: list, tokens, labels):
    """Each device runs the model by itself, or the experts would sort the tokens of all devices together."""
    layers = hybrid.PLAIN._replace(
        delta_rule=partial(linear_attention.at_once, chunk=128),
        attend=partial(jax.nn.dot_product_attention, implementation="cudnn"),
        mix=partial(experts.padded, block=1024),
        stack=stack.checkpointed,
    )

    def on_one_device(*arrays):
        return lax.pmean(hybrid.loss(layers, _SIZES, *arrays), AXIS)

    specs = {"in_specs": (P(), P(AXIS), P(AXIS)), "out_specs": P(), "check_vma": False}
    return jax.shard_map(on_one_device, mesh=jax.typeof(tokens).sharding.mesh, **specs)(weights, tokens, labels)


def cases() -> Iterator[Planned]:
    weights, *batch = hybrid.arguments(blank.Generator(), 8, 4096, _SIZES)
    yield Planned(
        "step of 4 hybrid layers, checkpointed",
        "causal_conv delta_rule mixture_of_experts dot_product_attention linear_cross_entropy",
        [
            blank.like(weights, "bfloat16", draw=draws.scaled(_SIZES.width)),
            *blank.like(batch, "bfloat16", batch=0, draw=draws.between(0, _SIZES.words)),
        ],
        partial(hybrid.loss, hybrid.OURS._replace(stack=stack.checkpointed), _SIZES),
        {"cuDNN, chunks of 128, blocks of 1,024": _plain},
        gradients=[0],
        budget=Budget(memory=1, depth=1),
        # The balance loss keeps the loads even, so no expert's tokens overflow into its loop. No chunk needs a repair.
        assumed=Assumptions(trips=0),
    )
