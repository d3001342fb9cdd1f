"""Every compiled stage lowers for accelerators, with no host callback, no 64-bit floats and precise products."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jaxops
from jaxops import tsne
from jaxops._core import backend
from jaxops._numerics import chunking
from jaxops.tsne import _descent, _shards, _start
from jaxops.tsne._affinities import joint
from jaxops.tsne._descent import placement
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._input import pca
from jaxops.tsne._input.schedule import GENERAL
from jaxops.tsne._neighbors import cells, given, nearest, sparse
from jaxops.tsne._shards import Shards

N, K, ONE = 50_000, 30, Shards()


def floats(*shape):
    return jnp.zeros(shape, jnp.float32)


def ints(*shape):
    return jnp.zeros(shape, jnp.int32)


def chunks():
    return chunking.Chunks(ints(4, 64), ints(4, 16, 64), floats(4, 16, 64))


def slab(kernel, operands, **options):
    static = {"shards": ONE, "kernel": kernel, "blocks": 2, "block": 128, "options": tuple(options.items())}
    return _shards._slab(0, 0, operands, **static)


def approximate_search():
    index = cells.build(floats(N, 20), N)
    found = slab(cells.search, index, budget=2048, k=K, manhattan=False)
    return found, cells.sample(index, k=K, manhattan=False)


def sparse_search():
    operands = sparse.Operands(chunks(), floats(N), ints(N + 1), ints(99), floats(99))
    options = {"window": 8, "columns": 64, "skips_self": True, "centered_over": 64}
    return slab(sparse.among_all, operands, k=K, manhattan=False, **options)


def descent(method, dimensions):
    y, schedule = floats(N, dimensions), _descent.as_operand(GENERAL)
    operands = chunks(), _descent.course(chunks(), N, rows=N, shards=ONE), _descent.State.at(y), 5, schedule
    state = _descent.advance(*operands, repulsion=Repulsion(method, 1.0, 0.5), shards=ONE)
    return _descent.divergence(chunks(), state.y, state.z, dof=1.0, shards=ONE)


def new_points():
    operands = floats(N, 2), placement.field_for(floats(N, 2)), floats(256, 15), ints(256, 15)
    return slab(placement.place, operands, power=1, perplexity=5.0, dof=1.0, angle=0.5, exaggeration=1.5)


def loss_gradient():
    def loss(x, y):
        return tsne.kl_divergence(tsne.affinities(x, 10, neighbors=ints(N, K)), y, method="exact")

    return jax.grad(loss, (0, 1))(floats(N, 20), floats(N, 2))


def barnes_ops():
    def forces(values, y):
        return jaxops.barnes_edge_forces(*jaxops.barnes_symmetrized(ints(9), ints(20), values), y).sum()

    y = floats(8, 2)
    rest = jaxops.barnes_row_count(ints(9), ints(20)), jaxops.barnes_gains(y, y, y), jaxops.cell_contains(y, y, y)
    return jax.value_and_grad(forces, (0, 1))(floats(20), y), rest


STAGES = {
    "barnes ops": barnes_ops,
    "pca": lambda: pca.project(floats(N, 20), pca.axes(floats(N, 20), 2)),
    "geodesic start": lambda: _start._coarsened(chunks(), ints(256, 196), N, rows=N, shards=ONE),
    "spectral start": lambda: _start._eigenmap(chunks(), ints(256, 196), N, N, 2, ONE),
    "sparse pca": lambda: pca._axes(chunks(), floats(64, 12), N, 2, True),
    "exact search": lambda: slab(nearest.among_all, (floats(N, 20), N, None), k=K, manhattan=False),
    "approximate search": approximate_search,
    "sparse search": sparse_search,
    "precomputed": lambda: given._smallest_in_rows(floats(999, 999), K, False),
    "graph": lambda: joint.build(floats(N, K), ints(N, K), N, 1, (10.0,), ONE),
    "grid and tree descent": partial(descent, "fft", 2),
    "exact descent": partial(descent, "exact", 4),
    "placement": new_points,
    "loss gradient": loss_gradient,
}


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_lowers_for_accelerators(stage):
    with backend.forced("accelerator"):
        module = jax.export.export(jax.jit(STAGES[stage]), platforms=("cuda", "rocm", "tpu"))().mlir_module()
    assert re.search("stablehlo.while|stablehlo.sort|top_k", module)
    assert not re.search(r"custom_call @\w*callback|[x<]f64>", module)
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    assert all("HIGHEST" in line for line in products)


def test_the_ops_follow_the_platform_that_they_are_exported_for():
    on_cpu, on_gpu = (jax.export.export(jax.jit(barnes_ops), platforms=[p])().mlir_module() for p in ("cpu", "cuda"))

    def loops(module):
        """Newer JAX exports `cumsum` as a scan, beside a loop for the platforms that have none."""
        return any("stablehlo.while" in f for f in module.split("func.func ") if not f.startswith("private @chlo.scan"))

    assert loops(on_cpu)
    assert not loops(on_gpu)
