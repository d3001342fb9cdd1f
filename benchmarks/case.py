"""What a case is: one piece of work, written with jaxops and in each library that it is compared with."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

import jaxops

Forms = Callable | Sequence[Callable] | None
LIBRARIES = ("ours", "plain", "tuned", "tokamax", "peer")


@dataclasses.dataclass(frozen=True)
class Case:
    """Functions of the same arrays and options. A library has one form, several, of which the best counts, or none.

    Attributes:
        tags: Words by which a table chooses its rows.
        inputs: `inputs(rng, elements)` gives the arrays, the largest of about that size, and the options.
        plain: Plain JAX, as it is usually written.
        peer: PyTorch.
        tuned: The best plain JAX that is known.
        op: The name of the op, if the case is that op's timed call.
        tolerance: How far the forms in JAX may differ, beside the largest element. None leaves that to the tests.
        autodiff: False where JAX cannot differentiate `plain`.
    """

    title: str
    tags: str
    inputs: Callable
    ours: Callable
    plain: Forms = None
    peer: Forms = None
    _: dataclasses.KW_ONLY
    tuned: Forms = None
    tokamax: Forms = None
    op: str = ""
    tolerance: float | None = None
    autodiff: bool = True

    @property
    def differentiable(self) -> bool:
        return not self.op or f"{self.op}_bp" in jaxops.__all__

    def named(self, library: str) -> dict[str, Callable]:
        """A library's forms, each under a name of its own."""
        forms = getattr(self, library) or ()
        return {library: forms} if callable(forms) else {f"{library} {i}": form for i, form in enumerate(forms, 1)}

    def build(self, elements: int) -> tuple[list, dict[str, list[Callable]]]:
        """The arrays, and each library's forms as functions of them."""
        arrays, options = self.inputs(np.random.default_rng(0), elements)
        given = {name: forms.values() for name in LIBRARIES if (forms := self.named(name))}
        return list(arrays), {name: [partial(form, **options) for form in forms] for name, forms in given.items()}


def op(title: str, inputs: Callable, plain: Forms, peer: Forms, *, last="", output=None, autodiff=True) -> Case:
    """The timed call of the op whose name begins the title.

    Args:
        last: The keyword by which the op takes the last array, if it does.
        output: Which result counts, if there are several.
    """
    name = title.partition(",")[0]

    def ours(*arrays, **options):
        if last:
            *arrays, options[last] = arrays
        result = getattr(jaxops, name)(*arrays, **options)
        return result if output is None else result[output]

    return Case(title, "op", inputs, ours, plain, peer, op=name, autodiff=autodiff)


def fixed(title: str, tags: str, arrays: Callable, *forms: Forms, tolerance: float | None = 2e-2, **more) -> Case:
    """A case of one size, whose arrays are `arrays(rng)`. The tolerance allows for TF32 products."""
    return Case(title, tags, lambda rng, elements: (arrays(rng), {}), *forms, tolerance=tolerance, **more)


def times(*sizes: int) -> str:
    return " x ".join(f"{size:,}" for size in sizes)


def normal(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def near_one(rng: np.random.Generator, *shape: int) -> np.ndarray:
    return np.exp(0.05 * normal(rng, *shape))


def matrix(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Weights that keep the scale of what they multiply."""
    return normal(rng, *shape) / np.float32(shape[-2] ** 0.5)
