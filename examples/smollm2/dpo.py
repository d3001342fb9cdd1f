"""Take one step of direct preference optimisation (Rafailov et al., 2023), and check it against plain JAX.

    python -m examples.smollm2.dpo "What is the capital of France?" "It is Paris." "I like cheese."

The step makes the chosen answer likelier and the rejected one less likely, beside a frozen reference model.
"""

from collections.abc import Sequence
from functools import partial
from types import ModuleType

import jax
from jax import Array

import jaxops
from examples.smollm2 import command, compare, folder, text
from examples.smollm2.model import Config, Weights, features

BETA = 0.1  # a larger one keeps the model nearer to the reference


def log_likelihoods(config: Config, ops: ModuleType, weights: Weights, tokens: Array, labels: Array) -> Array:
    """That of each row's answer. The prompt and the padding have the label -1, and so add 0."""
    x = features(config, weights, tokens, ops=ops)
    return ops.linear_log_probs(x, weights.words, labels, transposed=True).log_probs.sum(-1)


def loss(config: Config, ops: ModuleType, weights: Weights, tokens: Array, labels: Array, reference: Array) -> Array:
    chosen, rejected = log_likelihoods(config, ops, weights, tokens, labels) - reference
    return -ops.log_sigmoid(BETA * (chosen - rejected))


@command.brief_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__)
    for name in ("prompt", "chosen", "rejected"):
        parser.add_argument(name, type=command.words)
    parser.add_argument("--rate", type=command.positive, default=1e-3, help="the size of the step (%(default)s)")
    args = parser.parse_args(argv)

    config, weights, tokenizer, _ = model = folder.load(args.model)
    chosen, rejected = (
        [*tokenizer.encode(answer, add_special_tokens=False).ids, config.stops[0]]
        for answer in (args.chosen, args.rejected)
    )
    if chosen == rejected:
        raise ValueError("the two answers must differ")
    tokens, labels = text.answered(text.chat(model, args.prompt), [chosen, rejected])
    command.check_length(config, "the prompt with an answer", tokens.shape[1])
    # The reference is the model before any step.
    score = jax.jit(partial(log_likelihoods, config, jaxops))
    reference = score(weights, tokens, labels)
    weights = compare.step(partial(loss, config), weights, tokens, labels, reference, rate=args.rate)
    for name, before, after in zip(("chosen", "rejected"), reference, score(weights, tokens, labels), strict=True):
        print(f"The log-likelihood of the {name} answer went from {before:.3f} to {after:.3f}.")


if __name__ == "__main__":
    main()
