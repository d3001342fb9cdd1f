"""The sizes of the zoo's models, and random batches of those sizes."""

from typing import NamedTuple

import jax
import numpy as np

from benchmarks.case import normal

HEAD = 64  # the features of one head of attention


class Text(NamedTuple):
    """`dtype` is that of the arithmetic. The parameters are float32 in any case."""

    rows: int = 2
    tokens: int = 1024
    width: int = 256
    words: int = 8192
    layers: int = 2
    dtype: str = "float32"

    @property
    def heads(self) -> int:
        return self.width // HEAD

    def for_gpu(self) -> "Text":
        """16,384 tokens, at no less than GPT-2's width, and with a vocabulary that has grown as much."""
        width = max(self.width, 768)
        return self._replace(rows=2**14 // self.tokens, width=width, words=self.words * width // self.width)

    def cast(self, params: object) -> object:
        """For a library whose layers compute in the dtype of their parameters."""
        return jax.tree.map(lambda x: x.astype(self.dtype), params)

    def batch(self) -> dict[str, np.ndarray]:
        """`mask` is 0 for the padding, which takes up to a quarter of a row. `chosen` marks 15% of the rest."""
        rng, shape = np.random.default_rng(0), (self.rows, self.tokens)
        tokens, labels, source = rng.integers(1, self.words, (3, *shape), np.int32)
        lengths = rng.integers(self.tokens * 3 // 4, self.tokens, (self.rows, 1))
        mask = np.int32(np.arange(self.tokens) < lengths)
        chosen = np.float32(mask * (rng.random(shape) < 0.15))
        key = np.uint32([0, 1])
        return {"tokens": tokens, "labels": labels, "source": source, "mask": mask, "chosen": chosen, "key": key}


class Images(NamedTuple):
    rows: int = 8
    side: int = 96
    channels: int = 3
    classes: int = 1000
    dtype: str = "float32"

    def for_gpu(self) -> "Images":
        return self._replace(rows=16 * self.rows)

    def batch(self, *, channels_first: bool = False) -> dict[str, np.ndarray]:
        rng, square = np.random.default_rng(0), (self.side, self.side)
        shape = (self.channels, *square) if channels_first else (*square, self.channels)
        return {"images": normal(rng, self.rows, *shape), "labels": rng.integers(0, self.classes, self.rows, np.int32)}


class Graph(NamedTuple):
    nodes: int = 20_000
    edges: int = 300_000
    width: int = 64
    classes: int = 40
    dtype: str = "float32"

    def for_gpu(self) -> "Graph":
        return self._replace(nodes=8 * self.nodes, edges=8 * self.edges)

    def batch(self) -> dict[str, np.ndarray]:
        rng = np.random.default_rng(0)
        senders, receivers = rng.integers(0, self.nodes, (2, self.edges), np.int32)
        nodes, labels = normal(rng, self.nodes, self.width), rng.integers(0, self.classes, self.nodes, np.int32)
        return {"nodes": nodes, "senders": senders, "receivers": receivers, "labels": labels}
