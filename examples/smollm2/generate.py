"""Answer a message with SmolLM2, token by token, with a cache of keys and values.

    python -m examples.smollm2.generate "Why is the sky blue?"

It takes the likeliest token each time, unless you give a temperature.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax import Array

import jaxops
from examples.smollm2 import command, folder, text
from examples.smollm2.decode import decode
from examples.smollm2.model import Config, Weights, features


def check(config: Config, weights: Weights, prompt: Sequence[int], answer: Sequence[int]) -> None:
    """One pass without a cache gives the greedy choice after every token, and each must be the answer's next token."""

    @jax.jit
    def choices(weights: Weights, tokens: Array, labels: Array) -> Array:
        return jaxops.linear_log_probs(features(config, weights, tokens), weights.words, labels, transposed=True).argmax

    expected = np.asarray(choices(weights, *text.answered(prompt, [answer])))[0, -len(answer) :]
    if len(wrong := np.flatnonzero(expected != answer)):
        raise ValueError(f"without the cache, token {wrong[0] + 1} of the answer is another")
    print(f"All {len(answer)} tokens are the same without the cache.")


@command.brief_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__)
    parser.add_argument("prompt", type=command.words)
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("--tokens", type=command.count, default=128, help="the most new tokens (%(default)s)")
    parser.add_argument("--cache", type=command.count, default=2048, help="tokens that the cache holds (%(default)s)")
    parser.add_argument("--cache-dtype", choices=("float32", "float16"), default="float32")
    parser.add_argument("--seed", type=command.count, default=1, help="for sampling (%(default)s)")
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--temperature", type=command.positive, help="sample, and do not take the likeliest token")
    either.add_argument("--check", action="store_true", help="compare the answer with one that has no cache")
    args = parser.parse_args(argv)

    config, weights, tokenizer, _ = model = folder.load(args.model)
    command.check_length(config, "--cache", args.cache)
    prompt = tokenizer.encode(args.prompt).ids if args.raw else text.chat(model, args.prompt)
    options = {"size": args.cache, "dtype": args.cache_dtype, "temperature": args.temperature, "seed": args.seed}
    answer, stream = [], tokenizer.decode_stream(prompt, skip_special_tokens=True)
    for tokens in decode(config, weights, [prompt], args.tokens, **options):
        answer.append(token := tokens.item())
        if token in config.stops:
            break
        print(stream.step(token) or "", end="", flush=True)  # a character may take several tokens
    print()
    if args.check:
        check(config, weights, prompt, answer)


if __name__ == "__main__":
    main()
