"""Euler steps in plain JAX. They run in a `while_loop`, and so does their hand-written backward pass."""

# ruff: noqa: RET504

import jax
import jax.numpy as jnp

STEPS = 3


def smooth(state):
    count, h = state
    h = (h + jnp.roll(h, 1, -2)) * 0.7
    # site: while_loop
    return count + 1, h


def advance(kernel, h):
    h = h + jnp.tanh(h @ kernel) / 2
    # site: while_loop, custom_vjp
    return h


def integrate_forward(kernel, h):
    def step(state):
        count, h, path = state
        return count + 1, advance(kernel, h), path.at[count].set(h)

    _, h, path = jax.lax.while_loop(lambda state: state[0] < STEPS, step, (0, h, jnp.stack([h] * STEPS)))
    return h, (kernel, path)


def integrate_backward(saved, grad):
    kernel, path = saved

    def step(state):
        count, total, grad = state
        by_kernel, grad = jax.vjp(advance, kernel, path[count - 1])[1](grad)
        return count - 1, total + by_kernel, grad

    return jax.lax.while_loop(lambda state: state[0] > 0, step, (STEPS, jnp.zeros_like(kernel), grad))[1:]


integrate = jax.custom_vjp(lambda kernel, h: integrate_forward(kernel, h)[0])
integrate.defvjp(integrate_forward, integrate_backward)


def read_out(kernel, h):
    h = jnp.tanh(h) @ kernel
    # site: vmap
    return h


def loss(params, x):
    _, h = jax.lax.while_loop(lambda state: state[0] < 2, smooth, (0, x))
    h = integrate(params["field"], h @ params["lift"])
    h = jax.vmap(read_out, (None, 0))(params["head"], h)
    return ((h - x).astype(jnp.float32) ** 2).mean()


def parameters(width):
    return {name: jnp.zeros((width, width)) for name in ("lift", "field", "head")}
