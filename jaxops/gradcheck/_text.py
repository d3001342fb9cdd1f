"""The layout of printed reports."""

import textwrap

_WIDTH, _LABEL_WIDTH = 110, 12


def labelled(label: str, text: str) -> str:
    return wrapped(text, "  " + label.ljust(_LABEL_WIDTH), "  " + " " * _LABEL_WIDTH)


def wrapped(text: str, first: str, rest: str) -> str:
    """A path stays whole, so that it can be clicked."""
    return textwrap.TextWrapper(_WIDTH, first, rest, break_long_words=False, break_on_hyphens=False).fill(text)
