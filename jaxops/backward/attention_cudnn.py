"""The rule of attention through NVIDIA's kernel. It cleans the inputs again, which is leaner than keeping both."""

import jax.numpy as jnp
from jax import Array

from jaxops._core.sharding import MeshAxes
from jaxops._numerics import cudnn
from jaxops._numerics.tiles import summed_to
from jaxops.forward._attention_call import Floats, Inputs, Options
from jaxops.forward.attention_cudnn import Call, Saved, merged_axes, restored


def attention_bp(
    inputs: Inputs, grad: Array, *, saved: Saved, options: Options, mesh_axes: list[MeshAxes] | None
) -> Floats:
    call = Call(inputs, options)
    out, grad = (jnp.where(call.queries[..., None], call.merged(x), 0) for x in (saved.out, grad))
    of_query, of_key, of_value, of_bias = cudnn.backward(
        call.operands(saved.centre), out, saved.statistics, grad, merged_axes(mesh_axes), **call.flags()
    )
    reached, (queries, keys) = call.reached(saved.spoilt), call.sizes
    return Floats(
        restored(of_query, call.queries, saved.spoilt)[:, :queries],
        restored(of_key, call.keys, reached)[:, :keys],
        restored(of_value, call.keys, reached)[:, :keys],
        None if inputs.bias is None else _of_bias(call, of_bias, saved.spoilt, inputs.bias.shape),
    )


def _of_bias(call: Call, gradient: Array, spoilt: Array, shape: tuple[int, ...]) -> Array:
    """The kernel's bias has all the queries and keys, and a batch axis if anything that hides keys has one."""
    assert call.seen is not None
    spoilt = summed_to(spoilt.mT[..., None], (*gradient.shape[:-1], 1)) > 0
    gradient = jnp.where(call.seen, jnp.where(spoilt, jnp.nan, gradient), 0).astype(jnp.float32)
    gradient = gradient[..., : call.sizes[0], : call.sizes[1]]
    batch = (1,) * len(call.batch) if len(gradient) == 1 else call.batch
    return summed_to(gradient.reshape(*batch, *gradient.shape[1:]), shape)
