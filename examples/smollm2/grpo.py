"""Take one step of group relative policy optimisation (Shao et al., 2024), and check it against plain JAX.

    python -m examples.smollm2.grpo "Name a colour."

It samples a group of answers, and makes those likelier whose reward is above the group's mean. An entropy bonus keeps
the answers varied. There is no penalty for leaving a reference model.
"""

from collections.abc import Sequence
from functools import partial
from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxops
from examples.smollm2 import command, compare, folder, text
from examples.smollm2.decode import decode
from examples.smollm2.model import Config, Weights, features

CLIP = 0.2  # how far a token's probability may move and still earn more
BONUS = 0.01  # the factor of the entropy


class Group(NamedTuple):
    tokens: Array
    labels: Array
    log_probs: Array  # of the labels, under the model that sampled them
    advantages: Array


def reward(answer: str) -> float:
    """Put your own judge here. This one likes short answers."""
    return -len(answer)


def policy(config: Config, ops: ModuleType, weights: Weights, tokens: Array, labels: Array) -> tuple[Array, Array]:
    """The log-probability of each label and the entropy at its place, from one pass over the vocabulary."""
    found = ops.linear_log_probs(features(config, weights, tokens, ops=ops), weights.words, labels, transposed=True)
    return found.log_probs, found.entropy


def loss(config: Config, ops: ModuleType, weights: Weights, group: Group) -> Array:
    log_probs, entropy = policy(config, ops, weights, group.tokens, group.labels)
    ratios, advantages = jnp.exp(log_probs - group.log_probs), group.advantages[:, None]
    gains = jnp.minimum(ratios * advantages, ratios.clip(1 - CLIP, 1 + CLIP) * advantages)
    return -(gains + BONUS * entropy).mean(-1, where=group.labels >= 0).mean()


def until_stop(config: Config, tokens: list[int]) -> list[int]:
    return next((tokens[: i + 1] for i, token in enumerate(tokens) if token in config.stops), tokens)


@command.brief_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__)
    parser.add_argument("prompt", type=command.words)
    parser.add_argument("--group", type=command.count, default=4, help="answers to sample (%(default)s)")
    parser.add_argument("--tokens", type=command.count, default=16, help="the most in an answer (%(default)s)")
    parser.add_argument("--rate", type=command.positive, default=1e-3, help="the size of the step (%(default)s)")
    args = parser.parse_args(argv)
    if args.group < 2:
        parser.error("--group must be 2 or more, so that answers can be compared")

    config, weights, tokenizer, _ = model = folder.load(args.model)
    prompt = text.chat(model, args.prompt)
    command.check_length(config, "the prompt with an answer", size := len(prompt) + args.tokens)
    sampled = decode(config, weights, [prompt] * args.group, args.tokens, size=size, temperature=1.0)
    answers = [until_stop(config, row) for row in np.stack(list(sampled), 1).tolist()]
    texts = [tokenizer.decode(answer, skip_special_tokens=True) for answer in answers]
    rewards = np.array([reward(answer) for answer in texts], np.float32)
    for answer, earned in zip(texts, rewards, strict=True):
        print(f"reward {earned:g}: {answer!r}")

    tokens, labels = text.answered(prompt, answers)
    log_probs, _ = jax.jit(partial(policy, config, jaxops))(weights, tokens, labels)
    group = Group(tokens, labels, log_probs, (rewards - rewards.mean()) / (rewards.std() + 1e-6))
    compare.step(partial(loss, config), weights, group, rate=args.rate)


if __name__ == "__main__":
    main()
