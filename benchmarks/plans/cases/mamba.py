"""Mamba's selective scan, and the causal convolution."""


def cases():
    return ()
