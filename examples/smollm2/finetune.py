"""Fine-tune SmolLM2 on text files, and save it as a new model folder.

    python -m examples.smollm2.finetune notes.txt --out tuned

Each paragraph is a document. Documents are packed into rows, in which none can see another.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import jax
import numpy as np
import optax
from jax import Array
from tqdm import tqdm

import jaxops
from examples.smollm2 import command, folder, text
from examples.smollm2.model import Config, Weights, features
from examples.smollm2.text import Packed


def loss(config: Config, weights: Weights, batch: Packed) -> Array:
    x = features(config, weights, batch.tokens, positions=batch.positions, segment_ids=batch.segment_ids)
    return jaxops.linear_cross_entropy(x, weights.words, batch.labels, transposed=True, reduce="mean")


def batches(rows: Packed, size: int) -> Iterator[Packed]:
    """Pass over the rows again and again, each time in a new order."""
    rng, queue = np.random.default_rng(0), []
    while True:
        while len(queue) < size:
            queue.extend(rng.permutation(len(rows.tokens)))
        yield Packed(*(x[queue[:size]] for x in rows))
        del queue[:size]


def train(config: Config, weights: Weights, data: Iterator[Packed], steps: int, rate: float) -> Weights:
    """Take steps of Adam. They update the weights in place, so the given arrays are used up."""
    optimiser = optax.adam(rate)

    @partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Weights, state: optax.OptState, batch: Packed) -> tuple[Weights, optax.OptState, Array, Array]:
        value, gradients = jax.value_and_grad(partial(loss, config))(weights, batch)
        gradients, norm = jaxops.clip_by_global_norm(gradients, 1.0)
        changes, state = optimiser.update(gradients, state)
        return optax.apply_updates(weights, changes), state, value, norm

    state = jax.jit(optimiser.init)(weights)
    with tqdm(range(1, steps + 1), unit="step") as bar:
        for number in bar:
            weights, state, value, norm = step(weights, state, next(data))
            if not (math.isfinite(value) and math.isfinite(norm)):
                found = f"step {number} has a loss of {value:g} and a gradient of norm {norm:g}"
                raise ValueError(f"{found}, so nothing was saved; try a lower --rate")
            bar.set_postfix(loss=f"{value:.4f}", refresh=False)
    return weights


@command.brief_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="text in UTF-8")
    parser.add_argument("--out", type=Path, required=True, help="the folder to make, which must not exist")
    parser.add_argument("--whole-files", action="store_true", help="take each file as one document")
    parser.add_argument("--steps", type=command.count, help="by default, enough for one pass over the text")
    parser.add_argument("--batch", type=command.count, default=1, help="rows in a step (%(default)s)")
    parser.add_argument("--length", type=command.count, default=512, help="tokens in a row (%(default)s)")
    parser.add_argument("--rate", type=command.positive, default=5e-5, help="Adam's learning rate (%(default)s)")
    args = parser.parse_args(argv)

    documents = [document for path in args.files for document in text.read(path, whole=args.whole_files)]
    model = folder.load(args.model)
    command.check_length(model.config, "--length", args.length)
    folder.check_destination(args.out, model)
    rows = text.pack(text.encode(model, documents), args.length)
    count, length = rows.tokens.shape
    print(f"documents: {len(documents):,}; rows: {count:,}, of {length:,} tokens each", flush=True)
    steps = args.steps or math.ceil(count / args.batch)
    weights = train(model.config, model.weights, batches(rows, args.batch), steps, args.rate)
    folder.save(args.out, model._replace(weights=weights))
    print(f"Saved {args.out}")


if __name__ == "__main__":
    main()
