"""The faults and the decoys, as source text that changes an array `h` of shape (..., tokens, width).

`<<faulty|mended>>` marks the one place at which a fault differs from its mended form, and so gives its true line. Text
above a blank line goes to the top of the file, and `$` becomes a number that makes its names unique.
"""

NAN = {
    "`where` around a singular point": (
        "h = h + jnp.where(h > 0, jnp.sqrt(<<h|jnp.abs(h) + 1>>), 0) / 2",
        """
        power = <<h|jnp.abs(h)>> ** 1.5
        h = h - jnp.where(h > 0, power, 0) / 4
        """,
        """
        def angle$(cosine):
            inside = jnp.abs(cosine) < 0.9
            exact = jnp.arccos(<<cosine|jnp.where(inside, cosine, 0)>>)
            return jnp.where(inside, exact, 1)

        h = h + angle$(h) / 4
        """,
        """
        size = jnp.maximum(h, 0)
        ratio = jnp.expm1(-size) / <<size|jnp.where(size > 0.1, size, 1)>>
        h = h + jnp.where(size > 0.1, ratio, -1) / 2
        """,
    ),
    "`sqrt(maximum(h, 0))`": (
        "h = h + jnp.sqrt(jnp.maximum(h, <<0|0.1>>)) / 2",
        """
        positive = jnp.maximum(h, 0)
        root = jnp.sqrt(positive<<| + 0.1>>)
        h = h - root / 2
        """,
        """
        spread = jnp.maximum(1.5 - h * h, 0)
        h = h + (spread<<| + 0.1>>) ** 0.5 / 2
        """,
    ),
    "The norm of zero": (
        """
        gaps = h[..., :, None, :] - h[..., None, :, :]
        distances = jnp.linalg.norm(gaps<<| + 0.1>>, axis=-1)
        h = h + distances.mean(-1, keepdims=True) / 8
        """,
        """
        def length$(vectors):
            squares = jnp.sum(vectors * vectors, -1, keepdims=True)
            return jnp.sqrt(squares<<| + 0.1>>)

        h = h + length$(h - h[..., :1, :]) / 8
        """,
        """
        excess = jnp.maximum(h - 0.8, 0)
        h = h - jnp.linalg.norm(excess<<| + 0.1>>, axis=-1, keepdims=True) / 4
        """,
    ),
    "An overflowing `exp`": (
        """
        odds = jnp.exp(<<900 * h|jnp.tanh(h)>>)
        share = odds / (1 + odds)
        h = h * share + h / 2
        """,
        "h = h / 2 + <<jnp.log1p(jnp.exp(900 * h)) / 900|jnp.log1p(jnp.exp(-h * h))>>",
        """
        def gate$(z):
            decay = jnp.exp(<<-900 * z|-z * z>>)
            return 1 / (1 + decay)

        h = h + gate$(h)
        """,
    ),
    "A float16 overflow": (
        """
        scaled = (300 * h).astype(jnp.float16)
        squares = jnp.square(scaled<<|.astype(jnp.float32)>>)
        h = h + (squares.astype(jnp.float32) / 900_000).astype(h.dtype)
        """,
        """
        scaled = (200 * h).astype(jnp.float16)
        scores = jnp.einsum("...ik,...jk->...ij", scaled, scaled<<|, preferred_element_type=jnp.float32>>)
        h = h + (scores.astype(jnp.float32).mean(-1, keepdims=True) / 900_000).astype(h.dtype)
        """,
        """
        wide = 60_000 * h.astype(jnp.float32)
        stored = wide.astype(<<jnp.float16|jnp.bfloat16>>)
        h = (stored.astype(jnp.float32) / 60_000).astype(h.dtype)
        """,
        """
        tiny = h.astype(jnp.float32) / 4e6
        h = (tiny.astype(<<jnp.float16|jnp.bfloat16>>).astype(jnp.float32) * 4e6).astype(h.dtype)
        """,
    ),
    "An empty softmax": (
        """
        earlier = jnp.tri(h.shape[-2], k=-1, dtype=bool)
        scores = jnp.where(earlier, h @ h.mT / 4, -jnp.inf)
        shares = jax.nn.softmax(<<scores|jnp.maximum(scores, -30)>>)
        h = h + shares @ h / 4
        """,
        """
        scores = jnp.where(h > 0.8, h, -jnp.inf)
        shifted = scores - scores.max(-1, keepdims=True<<|, initial=0>>)
        shares = jnp.exp(shifted)
        h = h - shares / (shares.sum(-1, keepdims=True) + 0.1) / 2
        """,
        """
        padding = jnp.where(jnp.arange(h.shape[-2])[:, None] < 3, 0, -jnp.inf).astype(h.dtype)
        logits = h + padding
        h = h + jax.nn.softmax(<<logits|jnp.maximum(logits, -30)>>)
        """,
    ),
    "The logarithm of zero": (
        """
        shares = jax.nn.relu(jnp.tanh(h))
        logs = jnp.log(shares<<| + 0.1>>)
        h = h - shares * logs
        """,
        """
        chance = jnp.clip(h / 2 + 0.5, 0, 1)
        h = h + jnp.log(<<1|1.1>> - chance) / 8
        """,
        """
        def bits$(counts):
            return jnp.log2(counts<<| + 1>>)

        counts = (h > 0.8).sum(-1, keepdims=True).astype(h.dtype)
        h = h + bits$(counts) / 4
        """,
    ),
    "0 / 0": (
        """
        chosen = h > 0.8
        total = jnp.where(chosen, h, 0).sum(-1, keepdims=True)
        mean = total / (chosen.sum(-1, keepdims=True)<<| + 1>>)
        h = h - mean / 4
        """,
        """
        offset = h - h[..., :1]
        h = h + <<jnp.sin(offset) / offset|jnp.sinc(offset)>> / 2
        """,
        """
        active = jax.nn.relu(h - 0.8)
        shares = active / (active.sum(-1, keepdims=True)<<| + 0.1>>)
        h = h - shares / 2
        """,
    ),
    "A NaN in a backward rule": (
        """
        @jax.custom_vjp
        def cube$(z):
            return z**3
        def cube_backward$(saved, grad):
            z, cubed = saved
            slope = <<3 * cubed / z|3 * z * z>>
            return (grad * slope,)
        cube$.defvjp(lambda z: (z**3, (z, z**3)), cube_backward$)

        h = h - cube$(jnp.clip(h, 0, 1)) / 2
        """,
        """
        @jax.custom_vjp
        def ramp$(z):
            return jax.nn.softplus(200 * z) / 200
        def ramp_backward$(z, grad):
            slope = <<jnp.exp(200 * z) / (1 + jnp.exp(200 * z))|jax.nn.sigmoid(200 * z)>>
            return (grad * slope,)
        ramp$.defvjp(lambda z: (ramp$(z), z), ramp_backward$)

        h = h - ramp$(h) / 2
        """,
        """
        @jax.custom_jvp
        def bend$(z):
            return jnp.abs(z) ** 1.5
        @bend$.defjvp
        def bend_tangent$(primals, tangents):
            (z,), (dz,) = primals, tangents
            slope = 1.5 * jnp.sign(z) * jnp.sqrt(<<z|jnp.abs(z)>>)
            return bend$(z), slope * dz

        h = h + bend$(h) / 4
        """,
    ),
}


def _with_vjp(value: str, gradient: str) -> str:
    return f"""
        @jax.custom_vjp
        def mix$(z):
            return {value}
        def mix_backward$(z, grad):
            by_z = {gradient}
            return (by_z,)
        mix$.defvjp(lambda z: (mix$(z), z), mix_backward$)

        h = h / 2 + mix$(h)
        """


def _with_jvp(value: str, tangent: str) -> str:
    return f"""
        @jax.custom_jvp
        def mix$(z):
            return {value}
        @mix$.defjvp
        def mix_tangent$(primals, tangents):
            (z,), (dz,) = primals, tangents
            change = {tangent}
            return mix$(z), change

        h = h / 2 + mix$(h)
        """


_SOFTMAX, _TRIANGLE = "jax.nn.softmax(z)", "jnp.tri(z.shape[-1], dtype=z.dtype)"
RULES = {
    "A rule with a wrong factor": (
        _with_vjp("jnp.sin(2 * z) / 2", "grad * jnp.cos(2 * z)<< / 2|>>"),
        _with_jvp("jnp.exp(-z * z)", "<<-|-2 * >>z * jnp.exp(-z * z) * dz"),
        _with_vjp("jax.lax.erf(z)", "grad * jnp.exp(-z * z)<<| * 2 / jnp.pi**0.5>>"),
        _with_jvp("z - z.mean(-1, keepdims=True)", "dz - dz.sum(-1, keepdims=True) / (z.shape[-1]<< - 1|>>)"),
    ),
    "A rule that drops a term": (
        _with_vjp(_SOFTMAX, f"{_SOFTMAX} * (grad<<| - (grad * {_SOFTMAX}).sum(-1, keepdims=True)>>)"),
        _with_jvp("z * jax.nn.sigmoid(z)", "dz * jax.nn.sigmoid(z)<<| * (1 + z * jax.nn.sigmoid(-z))>>"),
        _with_vjp("z * jnp.cos(z)", "grad * jnp.cos(z)<<| - grad * z * jnp.sin(z)>>"),
        _with_jvp("jnp.sin(z) * z[..., :1]", "jnp.cos(z) * dz * z[..., :1]<<| + jnp.sin(z) * dz[..., :1]>>"),
    ),
    "A rule with a wrong sign": (
        _with_vjp("jnp.cos(z)", "<<|->>grad * jnp.sin(z)"),
        _with_jvp("1 / (1 + z * z)", "<<|->>2 * z * dz / (1 + z * z) ** 2"),
        _with_vjp("jnp.tanh(z)", "grad * (1 <<+|->> jnp.tanh(z) ** 2)"),
        _with_jvp("jnp.log1p(jnp.exp(-z * z))", "<<|->>2 * z * dz * jax.nn.sigmoid(-z * z)"),
    ),
    "A transposed rule": (
        _with_vjp(f"z @ {_TRIANGLE} / 4", f"grad @ {_TRIANGLE}<<|.T>> / 4"),
        _with_jvp(f"z @ {_TRIANGLE} / 4", f"dz @ {_TRIANGLE}<<.T|>> / 4"),
        _with_vjp("jnp.roll(z, 1, -1) / 2", "jnp.roll(grad, <<1|-1>>, -1) / 2"),
        _with_jvp("jnp.cumsum(z, -2) / 4", "jax.lax.cumsum(dz, dz.ndim - 2<<, reverse=True|>>) / 4"),
    ),
    "A harmful `stop_gradient`": (
        """
        gate = <<jax.lax.stop_gradient|>>(jax.nn.sigmoid(2 * h))
        h = h * (gate + 0.5)
        """,
        """
        size = jnp.sqrt((h * h).mean(-1, keepdims=True) + 0.1)
        h = h / <<jax.lax.stop_gradient|>>(size)
        """,
        """
        def centred$(z):
            mean = <<jax.lax.stop_gradient|>>(z).mean(-2, keepdims=True)
            return z - mean

        h = centred$(h)
        """,
    ),
}
FAULTS = NAN | RULES

# These hold a NaN or an infinity that reaches neither the loss nor its gradient.
MASKED_DECOYS = (
    "h = h - jnp.where(h > 1, jnp.log(h), 0) / 2",
    "h = h + jnp.nanmean(jnp.where(jnp.arange(h.shape[-1]) > 1, h, jnp.nan), -1, keepdims=True) / 4",
    """
    places = jnp.arange(h.shape[-1], dtype=h.dtype)
    h = h + jnp.where(places > 0, jnp.sin(places) / places, 1) / 4
    """,
    """
    scores = jnp.where(jnp.tri(h.shape[-2], dtype=bool), h @ h.mT / 4, -jnp.inf)
    h = h + jax.nn.softmax(scores) @ h / 4
    """,
    "h = h + jnp.exp(jnp.log(jnp.arange(h.shape[-1], dtype=h.dtype)) - h * h) / 8",
)
FINITE_DECOYS = (
    _with_vjp("jnp.sin(z)", "grad * jnp.cos(z)"),
    _with_jvp("jnp.arctan(z)", "dz / (1 + z * z)"),
    """
    shares = jnp.exp(h - jax.lax.stop_gradient(h.max(-1, keepdims=True)))
    h = h + shares / shares.sum(-1, keepdims=True)
    """,
    "h = jnp.where(jax.lax.stop_gradient(h) > 0, h, h / 2)",
    "h = h + jax.lax.stop_gradient(jnp.linspace(-0.2, 0.2, h.shape[-1], dtype=h.dtype))",
)
