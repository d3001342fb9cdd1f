"""The kernel of the divergence between two linear layers. As that of a loss, it makes what it can of the gradients.

Each run of rows stores the logits of both layers. XLA drops the gradients of a layer that is frozen.
"""

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxops._core.convert import Tree
from jaxops._core.dtypes import wide_dtype
from jaxops._core.sharding import MeshAxes, vary_like
from jaxops._core.shards import Axes, Shard, by_shard
from jaxops.forward import _logits, _runs, _slopes
from jaxops.forward._logits import TILING, Gradients, Head, Inputs, Options, Tiling
from jaxops.forward._pair import SHARES, Kind, Pair, Sides, Softmax, is_multiplied_whole
from jaxops.forward._slopes import Slopes
from jaxops.forward.linear_loss import is_one_sum, summed_axes, weighing

# If the classes are split, the runs are written out. Without runs, the logits would be computed three times.
_MOST_RUNS = 16


class Saved(NamedTuple):
    """What the rules need beside the inputs.

    Attributes:
        ahead: The gradients of each row's part of the result: those of `x`, and those of `w` if it `is_one_sum`.
    """

    row: Sides[Softmax]
    ahead: Sides[Gradients]


class Setting(NamedTuple):
    """The options of a call."""

    options: Sides[Options]
    kind: Kind

    def pair(self, shard: Shard, tiling: Tiling, inputs: Sides[Inputs]) -> Pair:
        return Pair.of(shard, inputs, self.options, self.kind, tiling)

    def slopes(self, side: int, shard: Shard, tiling: Tiling, inputs: Sides[Inputs], row: Tree, grad: Array) -> Slopes:
        return self.pair(shard, tiling, inputs).slopes(side, row, grad)

    def letters(self, inputs: Sides[Inputs]) -> tuple[str, Sides[Tree]]:
        """For `by_shard`, those of the rows and of each side's floats."""
        (rows, student), (_, teacher) = map(_logits.letters, inputs, self.options, "de")
        return rows, Sides(student, teacher)

    def axes(self, inputs: Sides[Inputs], others: Tree, results: Tree, *, summed: bool = False) -> Axes:
        rows, floats = self.letters(inputs)
        given = Sides(*(Inputs._make((own.x, own.w, rows, own.bias)) for own in floats))
        return Axes((given, *others), results, (*rows, "c"), summed)


def prepared(arrays: tuple[Array, ...], where: Array | None, setting: Setting) -> tuple[Sides[Inputs], Array]:
    """The inputs, and the factor of each row's divergence in the result."""
    x, w, teacher_x, teacher_w = arrays
    labels = vary_like(jnp.zeros(x.shape[:-1], jnp.int32), x)
    labels = labels if where is None else jnp.where(where, labels, -1)
    factors = weighing(labels, None, wide_dtype(jnp.result_type(*arrays)), setting.options.student).factors
    return Sides(Inputs(x, w, labels, None), Inputs(teacher_x, teacher_w, labels, None)), factors


def _from_stored(slopes: Slopes, of_w: Array | None) -> Gradients:
    head = slopes.head
    if not is_multiplied_whole(head):
        return _slopes.gradients(slopes, Gradients(head.zeros(head.x.shape), of_w))
    return _slopes.from_stored(head, lax.collapse(slopes.of_tile(jnp.int32(0), head.whole()), -2), slopes.bound, of_w)


def _in_runs(whole: Pair, inputs: Sides[Inputs], factors: Array, runs: _runs.Runs, summed: bool) -> Saved:
    shard, tiling = whole.heads.student.shard, whole.heads.student.tiling
    options = Sides(*(head.options for head in whole.heads))

    def step(student: Inputs, beside: tuple[Array, Array], sums: list[Array | None]) -> tuple[list[Array | None], Tree]:
        part = Sides(student, inputs.teacher._replace(x=beside[0], labels=student.labels))
        pair = Pair.of(shard, part, options, whole.kind, tiling).storing()
        row = pair.softmaxes()
        found = [_from_stored(pair.slopes(side, row, beside[1]), of_w) for side, of_w in enumerate(sums)]
        return [own.w for own in found], (row, [own.x for own in found])

    def zeros(head: Head) -> Array | None:
        return _slopes.zeros(head, x=False, wide=not runs.narrow or head.w.dtype != jnp.bfloat16).w if summed else None

    of_w, (row, of_x) = runs.over(inputs.student, (inputs.teacher.x, factors), step, list(map(zeros, whole.heads)))
    return Saved(row, Sides(*map(Head.unpadded, whole.heads, map(Gradients, of_x, of_w))))


def _kernel(shard: Shard, inputs: Sides[Inputs], factors: Array, *, setting: Setting, tiling: Tiling) -> Saved:
    whole, summed = setting.pair(shard, tiling, inputs), is_one_sum(inputs.student, setting.options.student)

    def by_classes(side: int, row: Sides[Softmax]) -> Gradients:
        if not summed:
            head = whole.heads[side]
            return _slopes.gradients(whole.slopes(side, row, factors), Gradients(head.zeros(head.x.shape)))
        slopes_of, wide = partial(setting.slopes, side, shard, tiling), _slopes.waits_wide(inputs[side].w)
        return _slopes.by_classes(slopes_of, inputs, row, factors, x=True, wide=wide)

    if runs := _runs.to_store(whole.heads.student, _MOST_RUNS):
        row, ahead = _in_runs(whole, inputs, factors, runs, summed)
    else:
        row = whole.softmaxes()
        ahead = Sides(by_classes(0, row), by_classes(1, row))
    return Saved(row, Sides(*map(_slopes.exchanged, whole.heads, ahead)))


def linear_divergence(
    x: Array,
    w: Array,
    teacher_x: Array,
    teacher_w: Array,
    where: Array | None,
    *,
    setting: Setting,
    mesh_axes: list[MeshAxes] | None,
) -> tuple[Array, Saved]:
    inputs, factors = prepared((x, w, teacher_x, teacher_w), where, setting)
    rows, floats = setting.letters(inputs)
    axes = setting.axes(inputs, [rows], Saved._make((f"{rows}_", floats)))

    def run(tiling: Tiling) -> Saved:
        kernel = partial(_kernel, setting=setting, tiling=tiling)
        return by_shard(kernel, axes, inputs, factors, mesh_axes=mesh_axes and mesh_axes[:2])

    saved = TILING.apply(run)
    parts = sum(share * own.divergence[..., 0] for share, own in zip(SHARES[setting.kind], saved.row, strict=True))
    return jnp.where(inputs.student.labels >= 0, factors * parts, 0).sum(summed_axes(setting.options.student)), saved


def summary(*arrays: Array, setting: Setting, mesh_axes: list[MeshAxes] | None) -> Saved:
    return linear_divergence(*arrays, setting=setting, mesh_axes=mesh_axes)[1]
