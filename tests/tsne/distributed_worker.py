"""One of the two processes of test_distributed.py. The second dies halfway through its second run."""

import os
import sys
from pathlib import Path

import jax
import numpy as np


def main(rank, port, folder):
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_platforms", "cpu")
    jax.distributed.initialize(
        address,
        2,
        rank,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=20,
        shutdown_timeout_seconds=5,
    )
    from jaxops import tsne

    mesh, x = jax.make_mesh((2,), ("hosts",)), np.load(folder / "x.npy")
    whole = tsne.embed(x, perplexity=10, mesh=mesh)
    # Only one process asks to stop, and both must.
    tsne.embed(x, perplexity=10, mesh=mesh, callback=lambda _: rank == 1).save(folder / "early")
    resumed = tsne.load(folder / "early", mesh=mesh).resume()
    np.savez(folder / f"{rank}.npz", whole=whole.embedding, resumed=resumed.embedding, kl=whole.kl_divergence)

    def save_or_die(result):
        if rank == 1 and result.iteration == 150:
            os._exit(9)
        result.save(folder / "last")

    tsne.embed(x, perplexity=10, mesh=mesh, callback=save_or_die)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
