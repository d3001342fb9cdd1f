"""Mixtures of experts, and the grouped product."""


def cases():
    return ()
