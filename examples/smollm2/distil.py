"""Take one step of distillation (Hinton et al., 2015), and check it against plain JAX.

    python -m examples.smollm2.distil notes.txt

The student has every second layer of the teacher, and learns the teacher's distribution of each next token.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from types import ModuleType

import jax
import numpy as np
from jax import Array

from examples.smollm2 import command, compare, folder, text
from examples.smollm2.model import Config, Weights, features

TEMPERATURE = 2.0


def loss(config: Config, ops: ModuleType, student: Weights, tokens: Array, targets: Array, words: Array) -> Array:
    """`targets` are the teacher's last features and `words` its embedding, which stand in for its logits."""
    x = features(config, student, tokens, ops=ops)
    mean = ops.linear_divergence(
        x, student.words, targets, words, temperature=TEMPERATURE, reduce="mean", transposed=True
    )
    return TEMPERATURE**2 * mean  # the factor keeps the gradient's size at any temperature


@command.brief_errors()
def main(argv: Sequence[str] | None = None) -> None:
    parser = command.parser(__doc__)
    parser.add_argument("file", type=Path, help="text in UTF-8")
    parser.add_argument("--length", type=command.count, default=128, help="how many tokens to take (%(default)s)")
    parser.add_argument("--rate", type=command.positive, default=1e-2, help="the size of the step (%(default)s)")
    args = parser.parse_args(argv)

    documents = text.read(args.file, whole=True)
    config, teacher, *_ = model = folder.load(args.model)
    command.check_length(config, "--length", args.length)
    tokens = np.array(text.encode(model, documents), np.int32)[:, : args.length]
    targets = jax.jit(partial(features, config))(teacher, tokens)
    student = teacher._replace(layers={name: stack[::2] for name, stack in teacher.layers.items()})
    compare.step(partial(loss, config), student, tokens, targets, teacher.words, rate=args.rate)


if __name__ == "__main__":
    main()
