"""Measures single stages: the neighbour search, barnes_symmetrized, the force errors and the memory per device."""

import argparse
import time

import data
import jax
import numpy as np
import scipy.sparse
from quality import exact_neighbors

import jaxops
from jaxops import tsne
from jaxops.tsne import _descent, _shards
from jaxops.tsne._affinities import joint
from jaxops.tsne._descent.repulsion import Repulsion


def timed(function, *args, **options):
    start = time.perf_counter()
    return jax.block_until_ready(function(*args, **options)), time.perf_counter() - start


def neighbors(args):
    print("| Data | Columns | Seconds, compilation included | Recall of 90 |\n|---|---:|---:|---:|")
    for name in ("fashion", "clusters", "uniform", "noise"):
        x = data.load(name, args.n, args.fashion)[0]
        jax.clear_caches()
        found, seconds = timed(tsne.nearest_neighbors, x, 90)
        rows = np.random.default_rng(1).permutation(len(x))[:1000]
        hits = (exact_neighbors(x, rows, 90)[0][..., None] == np.asarray(found.indices)[rows, None]).any(-1)
        print(f"| {name} | {x.shape[1]} | {seconds:.1f} | {hits.mean():.4f} |", flush=True)


def symmetrize(args):
    indices, values = map(np.array, tsne.nearest_neighbors(data.fashion(args.n, args.fashion)[0], 90))
    csr = np.arange(args.n + 1, dtype=np.int32) * 90, indices.ravel(), values.ravel()
    on_device = jax.device_put(csr)

    def with_scipy():
        p = scipy.sparse.csr_array(csr[::-1], (args.n, args.n))
        (p + p.T).sort_indices()

    runs = [(timed(jaxops.barnes_symmetrized, *on_device)[1], timed(with_scipy)[1]) for _ in range(6)]
    ours, theirs = np.median(runs[1:], 0)
    print(f"{indices.size:,} entries: jaxops {ours:.3f} s (first call {runs[0][0]:.1f} s), SciPy {theirs:.3f} s")


def forces(args):
    y = tsne.embed(data.fashion(args.n, args.fashion)[0]).embedding
    evaluate = jax.jit(lambda repulsion, y: repulsion(y, _shards.Shards()), static_argnums=0)
    true_z, true_force = evaluate(Repulsion("exact", 1.0, 0.0), y)
    for repulsion in (Repulsion("fft", 1.0, 0.5), Repulsion("barnes_hut", 1.0, 0.5), Repulsion("barnes_hut", 1.0, 0.2)):
        z, force = evaluate(repulsion, y)
        error = np.linalg.norm(force - true_force) / np.linalg.norm(true_force)
        print(f"{repulsion}: force error {error:.2%}, Z error {z / true_z - 1:.2%}")


def memory(args):
    """What XLA plans for the two largest programs, on virtual CPU devices: arguments, results and temporaries."""
    jax.config.update("jax_num_cpu_devices", 4)
    x, symmetrized, planned = data.fashion(args.n, args.fashion)[0], joint._symmetrized, {}

    def megabytes(function, *operands, **static):
        plan = function.lower(*operands, **static).compile().memory_analysis()
        return (plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes) / 1e6

    def measured(*operands):
        planned["graph"] = megabytes(symmetrized, *operands)
        return symmetrized(*operands)

    joint._symmetrized = measured
    print("| Devices | Edges held, MB | Building the graph, MB | Descent, MB |\n|---:|---:|---:|---:|")
    for count in (1, 2, 4):
        mesh = jax.sharding.Mesh(jax.devices("cpu")[:count], ("rows",))
        run = tsne.embed(x, mesh=mesh, schedule=tsne.Schedule(early_iterations=0, iterations=0))._run
        graph, repulsion = run.affinities._graph, run.repulsion.tiers(run.state.y.shape)[0]
        edges = sum(part.addressable_data(0).nbytes for part in graph) / 1e6
        operands = graph, run._course(), run.state, np.int32(1), _descent.as_operand(run.schedule)
        with run.shards.active():
            descent = megabytes(_descent.advance, *operands, repulsion=repulsion, shards=run.shards)
        print(f"| {count} | {edges:.0f} | {planned['graph']:.0f} | {descent:.0f} |", flush=True)


if __name__ == "__main__":
    stages = {stage.__name__: stage for stage in (neighbors, symmetrize, forces, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=stages)
    parser.add_argument("-n", type=int, default=70_000)
    parser.add_argument("--fashion", default=data.DEBIAN_FOLDER, help="a folder with Fashion-MNIST's four .gz files")
    arguments = parser.parse_args()
    stages[arguments.stage](arguments)
