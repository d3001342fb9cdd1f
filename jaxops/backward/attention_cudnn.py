"""The rule of NVIDIA's attention kernel."""

from jax import Array

from jaxops.forward._scores import Floats, Inputs, Options
from jaxops.forward.attention_cudnn import Pullback, with_pullback


def attention_bp(inputs: Inputs, grad: Array, *, saved: Pullback | None, options: Options) -> Floats:
    """Where the kernel could save no pullback, asking JAX for one raises cuDNN's own refusal."""
    return (with_pullback(inputs, options)[1] if saved is None else saved)(grad)[0]
