import functools

import jax
import numpy as np
import pytest

from jaxops._core import backend
from jaxops.tsne._descent.repulsion import Repulsion
from jaxops.tsne._input import options
from jaxops.tsne._shards import Shards
from tests.tsne import support
from tests.tsne.support import clumps, relative_error, slow

N = 1500
evaluate = jax.jit(lambda repulsion, y: repulsion(y, Shards()), static_argnums=0)


@functools.cache
def exact_sum(data, dof):
    """The dense reference, which all the methods share."""
    return support.repulsion(np.array(data), dof)


def assert_close(repulsion, y, tolerance):
    (z, force), (true_z, true_force) = evaluate(repulsion, y), exact_sum(tuple(map(tuple, y)), repulsion.dof)
    assert abs(z / true_z - 1) < tolerance / 2
    assert relative_error(force, true_force) < tolerance


@pytest.mark.slow
@pytest.mark.parametrize(("dimensions", "dof"), [slow(1, 0.3), (2, 1.0), slow(2, 100.0), slow(3, 1.5)])
@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-4), ("fft", 0.025), ("barnes_hut", 0.03)])
def test_force_error_against_the_exact_sum(method, tolerance, dimensions, dof):
    repulsion = Repulsion(method, dof, 0.5, reach=20 if dimensions == 3 else 80)
    for seed, scale in enumerate([1e-4, 0.5, 7] if dimensions == 3 else [1e-4, 0.5, 7, 28]):
        assert_close(repulsion, clumps(N, dimensions, scale, seed), tolerance)


def test_the_exact_sum_in_the_groups_of_an_accelerator():
    with backend.forced("accelerator"):
        assert_close(Repulsion("exact", 1.0, 0.5), clumps(600, 2, 7), 1e-4)


@pytest.mark.usefixtures("repeatable")
def test_the_grid_gives_the_same_bits_every_time():
    y, repulsion = clumps(N, 2, 35), Repulsion("fft", 1.0, 0.5, reach=100)
    forces = {np.asarray(evaluate(repulsion, y)[1]).tobytes() for _ in range(300)}
    assert len(forces) == 1


@pytest.mark.slow
def test_an_angle_of_zero_is_exact():
    assert_close(Repulsion("barnes_hut", 1.0, 0.0), clumps(300, 2, 10), 1e-4)


@pytest.mark.slow
def test_a_stray_point_bounds_the_grid_and_keeps_the_forces():
    y, repulsion = clumps(N, 2, 20), Repulsion("fft", 1.0, 0.5)
    y[5] = 1e4
    assert_close(repulsion, y, 0.025)
    assert evaluate.lower(repulsion, y).compile().memory_analysis().temp_size_in_bytes < 2**30


@pytest.mark.slow
def test_duplicates_in_the_tree():
    y = clumps(N, 2, 10)
    y[:1000] = y[0]
    assert_close(Repulsion("barnes_hut", 1.0, 0.5, reach=80), y, 0.025)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "tolerance"), [("exact", 1e-4), ("fft", 0.025), ("barnes_hut", 0.03)])
def test_the_other_backends_blocks(method, tolerance):
    other = "accelerator" if jax.default_backend() == "cpu" else "cpu"
    with backend.forced(other):
        assert_close(Repulsion(method, 1.0, 0.5, reach=80), clumps(N, 2, 20), tolerance)


@pytest.mark.parametrize(
    ("shape", "method"), [((500, 2), "exact"), ((10**5, 1), "fft"), ((10**5, 3), "barnes_hut"), ((50_000, 4), "exact")]
)
def test_automatic_choice(shape, method):
    assert Repulsion.choose(options.forces("embed", "auto", shape, 1.0, 0.5), shape).method == method


@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_exact_sum_far_from_the_origin_and_between_lone_points(scale):
    assert_close(Repulsion("exact", 1.0, 0.5), clumps(N, 2, scale) + np.float32(10 * scale), 2e-3)


@pytest.mark.slow
def test_tiles_agree_with_one_transform():
    """At extents on both sides of the fine grid's reach, of whole tiles, and of the smaller of the tiled grids."""
    y, repulsion = clumps(N, 2, 1), Repulsion("fft", 1.0, 0.5)
    for extent in (5.8, 5.95, 42, 44, 195, 198):
        found = []
        for kind in ("cpu", "accelerator"):
            with backend.forced(kind):
                found.append(evaluate(repulsion, y * np.float32([1, 0.6]) * (extent / np.ptp(y[:, 0]))))
        np.testing.assert_allclose(found[0][0], found[1][0], rtol=2e-3)
        assert relative_error(found[0][1], found[1][1]) < 0.01
