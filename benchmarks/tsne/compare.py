"""Embeds a data set with jaxops and its peers, all with their defaults, and prints time, memory and quality.

Each library runs alone in a fresh process, so compilation counts. Imports and loading the data do not.
"""

import argparse
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import data
import numpy as np


def with_jaxops(dimensions):
    from jaxops import tsne

    def fit(x):
        result = tsne.embed(x, dimensions)
        return np.asarray(result.embedding), lambda new: np.asarray(result.transform(new))

    return fit


def with_opentsne(dimensions):
    from openTSNE import TSNE

    def fit(x):
        method = "auto" if dimensions < 3 else "bh"
        embedding = TSNE(dimensions, n_jobs=-1, random_state=0, negative_gradient_method=method).fit(x)
        return np.array(embedding), lambda new: (np.array(embedding.transform(new)), np.array(embedding))

    return fit


def with_sklearn(dimensions):
    from sklearn.manifold import TSNE

    return lambda x: (TSNE(dimensions, n_jobs=-1, random_state=0).fit_transform(x), None)


def with_intelex(dimensions):
    from sklearnex.manifold import TSNE

    return lambda x: (TSNE(dimensions, n_jobs=-1, random_state=0).fit_transform(x), None)


def with_manifolds(dimensions):
    from manifolds_rs import TSNE

    return lambda x: (TSNE(dimensions, approx="fft_3k", seed=0).fit_transform(x), None)


def with_estimator(dimensions):
    """jaxops with scikit-learn's kernel, which differs from the usual one in 3 dimensions."""
    from jaxops.tsne import TSNE

    return lambda x: (TSNE(dimensions, random_state=0).fit_transform(x), None)


LIBRARIES = {
    "jaxops": with_jaxops,
    "opentsne": with_opentsne,
    "intelex": with_intelex,
    "manifolds": with_manifolds,
    "sklearn": with_sklearn,
    "estimator": with_estimator,
}


def timed(function, *args):
    start = time.perf_counter()
    return function(*args), time.perf_counter() - start


def peak_gigabytes():
    """This process's peak memory. On Linux `ru_maxrss` would include what the parent held when it forked."""
    if (status := Path("/proc/self/status")).exists() and "VmHWM:" in (text := status.read_text()):
        return int(text.split("VmHWM:")[1].split()[0]) * 1024 / 1e9
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def measure(library, dimensions, x, new, warm, cache=None):
    if cache:
        os.environ.update(JAX_COMPILATION_CACHE_DIR=cache, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
    fit = LIBRARIES[library](dimensions)
    (y, transform), seconds = timed(fit, x)
    result = {"y": y, "seconds": seconds, "gigabytes": peak_gigabytes()}
    if warm:
        result["again"] = timed(fit, x)[1]
    if len(new) and transform:
        placed, result["placing"] = timed(transform, new)
        # openTSNE moves the fitted points when it places new ones.
        result["placed"], result["y"] = placed if isinstance(placed, tuple) else (placed, y)
    return result


def in_new_process(*args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *args).result()


def describe(library, result, judge, labels, new_labels):
    from sklearn.neighbors import KNeighborsClassifier

    y, dof = result["y"], 1.0
    if library in ("sklearn", "estimator") and y.shape[1] > 2:
        dof = y.shape[1] / 2
        y = y * np.sqrt(dof / (y.shape[1] - 1))
    cross_entropy, recall, geodesic = judge.score(y, dof)
    line = f"{library:10}{result['seconds']:8.2f} s{result['gigabytes']:6.2f} GB"
    line += f"  cross-entropy {cross_entropy:.3f}  recall {recall:.3f}  geodesic {geodesic:.3f}"
    if "again" in result:
        line += f"  once compiled {result['again']:.2f} s"
    if "placed" in result:
        accuracy = KNeighborsClassifier(10).fit(result["y"], labels).score(result["placed"], new_labels)
        line += f"  new points {result['placing']:.1f} s, label accuracy {accuracy:.4f}"
    return line


def main():
    from quality import Judge

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", choices=["fashion", *data.GENERATED], default="fashion")
    parser.add_argument("--fashion", default=data.DEBIAN_FOLDER, help="a folder with Fashion-MNIST's four .gz files")
    parser.add_argument("-n", type=int, default=70_000, help="the number of points to embed")
    parser.add_argument("--held-out", type=int, default=0, help="place this many further points in each map")
    parser.add_argument("--dimensions", type=int, default=2)
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=["jaxops", "intelex", "manifolds"])
    parser.add_argument("--warm", action="store_true", help="also time a second run in the same process")
    parser.add_argument("--cached", action="store_true", help="first fill JAX's cache with a table 5%% smaller")
    parser.add_argument("--repeat", type=int, default=1, help="run the libraries in turn this many times")
    parser.add_argument("--out", type=Path, help="a folder for the maps, as .npy and .png")
    args = parser.parse_args()

    x, labels = data.load(args.data, args.n + args.held_out, args.fashion)
    (x, new), (labels, new_labels) = np.split(x, [args.n]), np.split(labels, [args.n])
    print(f"{args.data}: {x.shape[0]:,} x {x.shape[1]} into {args.dimensions} dimensions, {os.cpu_count()} cores")
    judge = Judge(x)
    cache = tempfile.TemporaryDirectory() if args.cached else None
    if cache:
        in_new_process("jaxops", args.dimensions, x[: len(x) * 19 // 20], new, False, cache.name)
    for library in args.libraries * args.repeat:
        result = in_new_process(library, args.dimensions, x, new, args.warm, cache and cache.name)
        print(describe(library, result, judge, labels, new_labels), flush=True)
        if args.out:
            from matplotlib.figure import Figure

            args.out.mkdir(parents=True, exist_ok=True)
            stem, y = args.out / f"{args.data}-{len(x)}-{library}", result["y"]
            np.save(stem, y)
            axes = Figure((8, 8), layout="tight").subplots(subplot_kw={"aspect": "equal"})
            axes.scatter(y[:, 0], y[:, -1], min(6e4 / len(y), 20), labels, cmap="tab10", linewidths=0)
            axes.figure.savefig(stem.with_suffix(".png"))


if __name__ == "__main__":
    main()
