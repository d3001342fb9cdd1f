import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

import jaxops

_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.standard_normal(shape)


def uniform(*shape, low=0.1, high=0.9):
    return _rng.uniform(low, high, shape)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


@dataclasses.dataclass
class Sample:
    """One call. Its float inputs are values, and the others are not.

    Attributes:
        reference: Gives the outputs from the inputs, if no other test does.
        at: Where the gradient op has the upstream gradients among the inputs, if not last.
        of: The input that each of its outputs belongs to, if not the floats in order; None is an output to pass over.
        seen: Picks from the outputs what there are upstream gradients for.
        keeps: The outputs that the gradient op takes before them.
        bp_i: Its iargs, if they differ.
    """

    name: str
    inputs: list
    reference: Callable | None = None
    i: Sequence[int] = ()
    t: Sequence[float] = ()
    b: Sequence[bool] = ()
    at: int | None = None
    of: Sequence[int | None] | None = None
    seen: Callable = list
    keeps: Sequence[int] = ()
    bp_i: Sequence[int] | None = None
    tolerance: float = 1e-9

    def __post_init__(self):
        self.inputs = [np.asarray(x) for x in self.inputs]
        self.floats = [k for k, x in enumerate(self.inputs) if x.dtype.kind == "f"]

    def replaced(self, changes):
        return [changes.get(k, x) for k, x in enumerate(self.inputs)]

    def run(self, inputs=None, how=jaxops.execute):
        return how(self.name, self.inputs if inputs is None else inputs, self.i, self.t, self.b)
