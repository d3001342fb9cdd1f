"""Embeds curves, sheets and trees with jaxops and openTSNE, both with their defaults, and prints who tears them.

Each seed draws new data, and seeds both libraries.
"""

import argparse
from pathlib import Path

import numpy as np
import shapes
from quality import Judge

from jaxops import tsne


def by_opentsne(x, seed, path):
    from openTSNE import TSNE

    if path and path.exists():
        return np.load(path)
    y = np.array(TSNE(n_jobs=-1, random_state=seed).fit(x))
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, y)
    return y


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--init", default="auto", help="jaxops's start")
    parser.add_argument("--keep", type=Path, help="a folder that keeps openTSNE's maps, which take most of an hour")
    args = parser.parse_args()

    print("| Shape | Points | Columns | Geodesic | openTSNE's | Worst difference | Worst difference in KL |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for shape, n in shapes.TUNED + shapes.FURTHER:
        scores = []
        for seed in range(args.seeds):
            x, path = (
                shape(n, np.random.default_rng(seed)),
                args.keep and args.keep / f"{shape.__name__}-{n}-{seed}.npy",
            )
            maps = tsne.embed(x, seed=seed, init=args.init).embedding, by_opentsne(x, seed, path)
            scores.append(list(map(Judge(x).score, maps)))
        ours, theirs = np.transpose(scores, (1, 2, 0))
        cells = f"{ours[2].mean():.2f}", f"{theirs[2].mean():.2f}", f"{min(ours[2] - theirs[2]):+.3f}"
        print(
            f"| `{shape.__name__}` | {n:,} | {x.shape[1]} |", " | ".join(cells), f"| {max(ours[0] - theirs[0]):+.3f} |"
        )


if __name__ == "__main__":
    main()
