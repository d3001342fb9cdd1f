"""Attention through NVIDIA's kernel, with the guarantees of the tiles kept around it.

The kernel promises nothing for a NaN, for padding or for a query that sees no key. So it meets only finite numbers and
rows that see something, and what it writes in their place is replaced afterwards.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.sharding import MeshAxes
from jaxops._numerics import cudnn
from jaxops.forward._attention_call import Inputs, Options

# cuDNN takes differences of scores badly if all those of a row are this large, so such a bias is shifted towards 0.
_LARGE_BIAS = 2.0**10
# The kernel hides a key by a finite term, which is at most twice this. A bias goes no lower.
_LOWEST_BIAS = {"float16": -(2.0**14), "bfloat16": -(2.0**40)}


class Saved(NamedTuple):
    """What the rule needs beside the inputs.

    Attributes:
        out, statistics: The kernel's own, of the cleaned inputs.
        centre: What was taken from the keys.
        spoilt: For each query and head, whether it sees a NaN or an infinity.
    """

    out: Array
    statistics: list[Array]
    centre: Array
    spoilt: Array


def _near(flags: Array, before: int | None, after: int | None) -> Array:
    """For each place along axis 1, whether a flag stands within these distances. One of them is 0, or both are None."""
    if before is None and after is None:
        return flags.any(1, keepdims=True)
    reach, length = before if after == 0 else after, flags.shape[1]
    places = lax.iota(jnp.int32, length)[:, None]
    places = places if after == 0 else length - 1 - places
    if reach is None:
        return places >= jnp.where(flags, places, length).min(1, keepdims=True)
    return lax.cummax(jnp.where(flags, places, -1), 1, reverse=after != 0) >= jnp.maximum(places - reach, 0)


def _is_spoilt(x: Array) -> Array:
    return ~jnp.isfinite(x).all(-1)


class Call:
    """One call with a single batch axis, and which queries and keys take part in it.

    JAX differentiates the kernel only at even lengths. So an odd one gets one more place, which takes no part.

    Attributes:
        sizes: How many queries and keys were given.
        queries, keys: Whether each sees, or may be seen by, anything. They broadcast to (batch, length, heads).
        seen: Which keys each query sees, if the call has a mask or a bias. cuDNN reads one of that size anyway.
    """

    def __init__(self, inputs: Inputs, options: Options) -> None:
        self.options, self.batch = options, inputs.query.shape[:-3]
        self.sizes = inputs.query.shape[-3], inputs.key.shape[-3]
        self.query, self.key, self.value = (self.merged(x).astype(options.dtype) for x in inputs[:3])
        self.bias, mask = (None if x is None else self._as_scores(x) for x in (inputs.bias, inputs.mask))
        self.group = self.query.shape[2] // self.key.shape[2]
        self.lengths = self._lengths(inputs)
        t, s = (lax.iota(jnp.int32, x.shape[1])[None, :, None] for x in (self.query, self.key))
        self.queries, self.keys, self.seen = jnp.asarray(True), jnp.asarray(True), None
        if self.lengths:
            self.queries, self.keys = (at < n[:, None, None] for at, n in zip((t, s), self.lengths, strict=True))
        if mask is not None or self.bias is not None:
            t, s = t[:, None], s[:, None].mT
            seen = jnp.ones((1, 1, t.size, s.size), bool) if mask is None else mask
            seen &= True if self.bias is None else self.bias != -jnp.inf
            seen &= True if options.right is None else s <= t
            seen &= True if options.left is None else s >= t - options.left
            self.seen = seen & self.queries[:, None] & self.keys[:, None].mT if self.lengths else seen
            self.queries = self.seen.any(-1).mT
            self.keys = self._by_key_head(self.seen.any(-2).mT)

    def merged(self, x: Array) -> Array:
        x = x.reshape(math.prod(self.batch), *x.shape[-3:])
        return jnp.pad(x, [(0, 0), (0, x.shape[1] % 2), (0, 0), (0, 0)])

    def _as_scores(self, x: Array) -> Array:
        batch = self.batch if any(size != 1 for size in x.shape[:-3]) else x.shape[:-3]
        shape, hidden = (x.shape[-3], *self.sizes), False if x.dtype == bool else -jnp.inf
        x = jnp.broadcast_to(x, (*batch, *shape)).reshape(-1, *shape)
        return jnp.pad(x, [(0, 0), (0, 0), *((0, size % 2) for size in self.sizes)], constant_values=hidden)

    def _lengths(self, inputs: Inputs) -> tuple[Array, ...]:
        """How many queries see a key, and how many keys are seen; or nothing, if that is all of them."""
        count, (queries, keys), left = len(self.query), self.sizes, self.options.left
        is_padded = (queries % 2 or keys % 2) and inputs.bias is None and inputs.mask is None
        has_lengths = is_padded or inputs.query_lengths is not None or inputs.key_lengths is not None
        if not has_lengths and (left is None or queries <= keys):
            return ()
        t, s = (
            jnp.full(count, most, jnp.int32) if x is None else jnp.clip(x.astype(jnp.int32), 0, most).reshape(count)
            for x, most in ((inputs.query_lengths, queries), (inputs.key_lengths, keys))
        )
        t = jnp.where(s == 0, 0, t if left is None else jnp.minimum(t, s + left))
        return t, jnp.where(t == 0, 0, s if self.options.right is None else jnp.minimum(s, t))

    def _by_key_head(self, flags: Array) -> Array:
        """Whether any of the heads that share a key head has a flag."""
        return flags if flags.shape[-1] == 1 else flags.reshape(*flags.shape[:-1], -1, self.group).any(-1)

    def spoilt(self) -> Array:
        """Which queries see a NaN or an infinity, their own included."""
        keys = jnp.repeat((_is_spoilt(self.key) | _is_spoilt(self.value)) & self.keys, self.group, -1)
        if self.seen is not None:
            bias = False if self.bias is None else ~jnp.isfinite(self.bias)
            sees = (self.seen & (keys.mT[:, :, None] | bias)).any(-1).mT
        else:
            sees = _near(self._resized(keys, self.query), self.options.left, self.options.right)
        return (sees | _is_spoilt(self.query)) & self.queries

    def reached(self, rows: Array) -> Array:
        """Which keys one of these queries sees."""
        if self.seen is not None:
            return self._by_key_head((self.seen & rows.mT[..., None]).any(-2).mT)
        rows = self._resized(self._by_key_head(rows), self.key)
        return _near(rows, self.options.right, self.options.left)[:, : self.key.shape[1]] & self.keys

    def _resized(self, flags: Array, other: Array) -> Array:
        """Flags for as many places as `other` has, where that matters: a causal query sees no later key."""
        if self.options.right is None:
            return flags
        missing = other.shape[1] - flags.shape[1]
        return lax.pad(
            flags, False, [(0, 0, 0), (0, missing if other is self.query else max(missing, 0), 0), (0, 0, 0)]
        )

    def centre(self) -> Array:
        """An offset that all the keys of a head share in a feature, or 0.

        The softmax does not notice its removal. But the kernel rounds the gradients of the scores, and the offset would
        multiply that error. No key is larger without it, so none loses digits.
        """
        key, present = self.key, jnp.isfinite(self.key) & self.keys[..., None]
        high = jnp.asarray(jnp.inf, key.dtype)
        ends = jnp.where(present, key, high), jnp.where(present, key, -high)
        low, high = lax.reduce(ends, (high, -high), lambda a, b: (lax.min(a[0], b[0]), lax.max(a[1], b[1])), (1,))
        near, far = jnp.where(low > 0, low, -high), jnp.where(low > 0, high, -low)
        size = jnp.where((near <= far) & (far / 4 <= near), jnp.minimum(near / 2 + far / 2, 2 * near), 0)
        return jnp.where(low > 0, size, -size)[:, None]

    def operands(self, centre: Array) -> cudnn.Operands:
        def clean(x: Array, present: Array, centre: Array | int = 0) -> Array:
            return jnp.where(jnp.isfinite(x) & present[..., None], x - centre, 0)

        arrays = clean(self.query, self.queries), clean(self.key, self.keys, centre), clean(self.value, self.keys)
        if self.seen is None:
            return cudnn.Operands(*arrays, None, None, *(jnp.maximum(x, 1) for x in self.lengths))
        mask = self.seen | ~self.seen.any(-1, keepdims=True)
        return cudnn.Operands(*arrays, None if self.bias is None else self._moderate(self.bias, self.seen), mask)

    def _moderate(self, bias: Array, seen: Array) -> Array:
        present = seen & jnp.isfinite(bias)
        peak = jnp.where(present, bias, -jnp.inf).max(-1, keepdims=True)
        shifted = bias - jnp.where(abs(peak) > _LARGE_BIAS, peak, 0)
        return jnp.where(present, jnp.maximum(shifted, _LOWEST_BIAS[bias.dtype.name]), 0)

    def flags(self) -> dict[str, Any]:
        """The kernel's options. It takes no window beside a mask, which holds the window already."""
        left = self.options.left
        window = None if left is None or left >= self.query.shape[1] or self.seen is not None else (left, 0)
        return {"scale": self.options.scale, "is_causal": self.options.right == 0, "local_window_size": window}


def merged_axes(mesh_axes: list[MeshAxes] | None) -> list[MeshAxes] | None:
    """Those of the queries and the keys, with one batch axis."""
    return mesh_axes and [(tuple(jax.tree.leaves(own[:-3])), *own[-3:]) for own in mesh_axes[:2]]


def restored(x: Array, present: Array, spoilt: Array) -> Array:
    return jnp.where(spoilt[..., None], jnp.nan, jnp.where(present[..., None], x, 0))


def attention(inputs: Inputs, *, options: Options, mesh_axes: list[MeshAxes] | None) -> tuple[Array, Saved]:
    call = Call(inputs, options)
    centre, spoilt = call.centre(), call.spoilt()
    out, statistics = cudnn.forward(call.operands(centre), merged_axes(mesh_axes), **call.flags())
    return restored(out, call.queries, spoilt)[:, : call.sizes[0]], Saved(out, statistics, centre, spoilt)
