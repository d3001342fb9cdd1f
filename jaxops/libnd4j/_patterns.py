"""Checks shapes against patterns such as "... time 4*units", whose words stand for one size wherever they occur."""

import math
import re
from typing import Any


def match(op: str, name: str, shape: tuple[int, ...], pattern: str, sizes: dict[str, Any]) -> None:
    """Raise unless `shape` fits `pattern`, and add the words that it is the first to use to `sizes`.

    An axis is a sum of products of numbers and words. A leading "..." stands for any number of axes.
    """
    axes, known, batch = pattern.split(), dict(sizes), ()
    if axes[:1] == ["..."]:
        axes = axes[1:]
        batch = sizes.setdefault("...", shape[: max(len(shape) - len(axes), 0)])
    if len(shape) == len(batch) + len(axes):
        for axis, size in zip(axes, shape[len(batch) :], strict=True):
            if multiple := re.fullmatch(r"(?:(\d+)\*)?([a-z]+)", axis):
                sizes.setdefault(multiple[2], size // int(multiple[1] or 1))
        if shape == (*batch, *(_value(axis, sizes) for axis in axes)):
            return
    words = dict.fromkeys(re.findall(r"[a-z]+|\.\.\.", pattern))
    given = ", ".join(f"{word} = {known[word]}" for word in words if word in known)
    raise ValueError(
        f"{op}: {name} must have shape ({', '.join(pattern.split())}){given and f' with {given}'}, got {shape}"
    )


def _value(axis: str, sizes: dict[str, Any]) -> int:
    terms = (term.split("*") for term in axis.split("+"))
    return sum(math.prod(int(factor) if factor.isdigit() else sizes[factor] for factor in term) for term in terms)
