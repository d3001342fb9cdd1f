"""What the pools and the convolutions share: the checks of strides, dilations and padding."""

from collections.abc import Sequence

from jax.core import max_dim

from jaxops._core import check
from jaxops._numerics.blocks import is_known
from jaxops._numerics.windows import Slide, Window

Steps = int | Sequence[int] | None
Padding = str | int | Sequence[int | Sequence[int]]


def as_steps(name: str, value: object, rank: int) -> tuple[int, ...]:
    """Return a positive number for each spatial axis. One number stands for all, and None for ones."""
    given = value if isinstance(value, tuple) else (1 if value is None else value,) * rank
    steps = tuple(check.integer(f"each entry of {name}", step) for step in given)
    if len(steps) != rank or not all(is_known(step) and 1 <= step < 2**31 for step in steps):
        raise ValueError(f"{name} must hold a positive integer for each of {rank} spatial axes, got {value}")
    return steps


def as_pairs(padding: object, rank: int, names: Sequence[str]) -> list[tuple[int, int]]:
    """Return the padding before and after each spatial axis. `names` are the words that the op takes instead."""
    entries = padding if isinstance(padding, tuple) else (padding,) * rank
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]
    if isinstance(padding, str) or len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(
            f"padding must be {', '.join(map(repr, names))}, an integer, or an integer or a (low, high) pair "
            f"for each of {rank} spatial axes, got {padding!r}"
        )
    return [(check.integer("padding", low), check.integer("padding", high)) for low, high in pairs]


def _total_for_same(slide: Slide) -> int:
    return max_dim(((slide.length - 1) // slide.stride) * slide.stride + slide.extent - slide.length, 0)


_NAMED = {
    "VALID": lambda slide: (0, 0),
    "SAME": lambda slide: ((total := _total_for_same(slide)) // 2, total - total // 2),
    "SAME_LOWER": lambda slide: ((total := _total_for_same(slide)) - total // 2, total // 2),
    "CAUSAL": lambda slide: (slide.extent - 1, 0),
}


def as_window(
    lengths: Sequence[int],
    sizes: Sequence[int],
    strides: Sequence[int],
    dilation: Sequence[int],
    padding: object,
) -> Window:
    slides = [Slide(*numbers) for numbers in zip(lengths, sizes, strides, dilation, strict=True)]
    named = _NAMED.get(padding.upper()) if isinstance(padding, str) else None
    pairs = map(named, slides) if named else as_pairs(padding, len(slides), list(_NAMED))
    window = Window(tuple(slide._replace(low=low, high=high) for slide, (low, high) in zip(slides, pairs, strict=True)))
    for slide in window.slides:
        if is_known(padded := slide.low + slide.length + slide.high) and not 0 <= padded < 2**31:
            raise ValueError(f"padding must leave from 0 to 2**31 - 1 of {slide.length} places, got {padding}")
    return window
