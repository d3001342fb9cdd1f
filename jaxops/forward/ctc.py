"""The kernel of connectionist temporal classification (Graves et al., 2006).

A sequence of n labels has n + 1 blank states and n label states; label i follows blank i. The probability of each is a
mantissa and an exponent. A logarithm would keep fewer digits the longer the input, and a plain float would underflow.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.backend import ByBackend
from jaxops._core.sharding import vary_like
from jaxops._numerics import floats, meshes
from jaxops._numerics.blocks import pad, shift
from jaxops._numerics.exponentials import Exponentials, below, exponentials
from jaxops.forward.loss import at_label, in_range

# The frames in one turn of a loop. On an accelerator a turn costs several launches, however little they do.
UNROLLED = ByBackend(cpu=1, accelerator=8)


class _Wide(NamedTuple):
    """`mantissa * 2 ** exponent`, which is 0 if the exponent is -inf. Only the mantissa has a derivative."""

    mantissa: Array
    exponent: Array

    @classmethod
    def exp(cls, x: Array) -> Self:
        x = x * (1 / math.log(2))
        whole = jnp.floor(lax.stop_gradient(x))
        return cls(jnp.exp2(jnp.where(whole == -jnp.inf, 0, x - whole)), whole)

    def plus(self, other: "_Wide") -> tuple["_Wide", Array]:
        """The sum, and the share of `other` in it."""
        info, exponent = jnp.finfo(self.mantissa.dtype), jnp.maximum(self.exponent, other.exponent)
        level = jnp.maximum(exponent, info.min)
        # One below the least normal exponent, the power's bits are those of 0.
        a, b = (
            x.mantissa * floats.power_of_two(jnp.maximum(x.exponent - level, info.minexp - 1)) for x in (self, other)
        )
        return _Wide(a + b, exponent), b / jnp.where(a + b == 0, 1, a + b)

    def times(self, other: "_Wide") -> "_Wide":
        mantissa, exponent = floats.split(self.mantissa * other.mantissa)
        return _Wide(mantissa, self.exponent + other.exponent + exponent)

    def shifted(self) -> "_Wide":
        return _Wide(shift(self.mantissa, 1, 0), shift(self.exponent, 1, -jnp.inf))


def _where(condition: Array, a: _Wide, b: _Wide) -> _Wide:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), a, b)


class Labels(NamedTuple):
    """The labels that are not padding, moved to the front, with room for one more.

    Attributes:
        differs: Whether a label differs from the one before, so that a path may skip the blank between them.
        mistaken: Whether a sequence has a label that is the blank, or no class at all.
    """

    classes: Array
    length: Array
    differs: Array
    mistaken: Array

    @classmethod
    def of(cls, labels: Array, paddings: Array, classes: int, blank: int) -> Self:
        labels = pad(meshes.undivided(jnp.where(paddings, -1, in_range(labels, classes)), 1), 1, 0, 1, -1)
        _, labels = lax.sort([labels < 0, labels], num_keys=1)
        length, mistaken = (
            (labels >= 0).sum(1, keepdims=True),
            ((labels == classes) | (labels == blank)).any(1, keepdims=True),
        )
        return cls(jnp.maximum(labels, 0), length, labels != shift(labels, 1, -1), mistaken)


class Shares(NamedTuple):
    """How the paths into each state divide. That is all that the rule needs to send their weight back.

    Attributes:
        into_blank: For each frame, sequence and blank, the share that comes from the label before it.
        into_label: Likewise for each label, the share that is new to it.
        at_end: The share of a sequence's paths that end in its last label, and not in the blank after it.
        possible: Whether it has any path.
    """

    into_blank: Array
    into_label: Array
    at_end: Array
    possible: Array


def by_sequence(x: Array) -> Array:
    """What a loop reads or writes, of shape (frames, sequences, states). The devices may divide only the sequences."""
    return meshes.undivided(x, 0, 2)


def frames(logits: Array, paddings: Array) -> tuple[Array, Exponentials]:
    """The logits with 0 in padded frames, and the sums of their softmax."""
    logits = jnp.where(paddings[..., None], 0, logits)
    return logits, exponentials(logits, axes=(2,))


def ctc_loss(
    logits: Array, logit_paddings: Array, labels: Array, label_paddings: Array, *, blank_id: int
) -> tuple[Array, Shares]:
    logits, sums = frames(logits, logit_paddings)
    target = Labels.of(labels, label_paddings, logits.shape[2], blank_id)
    of_labels = jax.vmap(lambda x, classes: x.at[:, classes].get(mode="clip"))(logits, target.classes)
    emissions = [below(x, sums.peak) - jnp.log(sums.divisor()) for x in (logits[..., blank_id, None], of_labels)]

    def step(states: tuple[_Wide, _Wide], frame: list[Array]) -> tuple[tuple[_Wide, _Wide], list[Array]]:
        (blank, label), (of_blank, of_label, padded) = states, frame
        arrived, into_blank = blank.plus(label.shifted())
        entered, into_label = label.plus(_where(target.differs, arrived, blank))
        after = arrived.times(_Wide.exp(of_blank)), entered.times(_Wide.exp(of_label))
        shares = [jnp.where(padded, 0, share) for share in (into_blank, into_label)]
        return (_where(padded, blank, after[0]), _where(padded, label, after[1])), shares

    ones = vary_like(jnp.ones(target.classes.shape, logits.dtype), logits)
    start = (
        _Wide(ones, jnp.where(lax.iota(jnp.int32, ones.shape[1]) == 0, 0, ones * -jnp.inf)),
        _Wide(ones, ones * -jnp.inf),
    )
    by_frame = [by_sequence(x.swapaxes(0, 1)) for x in (*emissions, logit_paddings[..., None])]
    (blank, label), shares = UNROLLED.apply(lambda count: lax.scan(step, start, by_frame, unroll=count))
    (mantissa, exponent), at_end = jax.tree.map(lambda x: at_label(x, target.length), blank.plus(label.shifted()))
    loss = jnp.where(target.mistaken, jnp.nan, jnp.maximum(-(jnp.log(mantissa) + exponent * math.log(2)), 0))
    return loss, Shares(*map(by_sequence, shares), at_end, exponent != -jnp.inf)  # type: ignore[call-arg]


def shares(*arrays: Array, blank_id: int) -> Shares:
    return ctc_loss(*arrays, blank_id=blank_id)[1]
