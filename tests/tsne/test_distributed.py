import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from jaxops import tsne
from tests.tsne.support import BLOBS, assert_intact, distances, divergence, joint


def host_name_is_loopback():
    try:
        return socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:
        return True


@pytest.mark.slow
@pytest.mark.skipif(not host_name_is_loopback(), reason="Gloo would listen on the host name's address, not on loopback")
def test_two_processes_share_a_run_and_survive_a_death(tmp_path):
    np.save(tmp_path / "x.npy", BLOBS)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tests.tsne.distributed_worker"]
    with (tmp_path / "log").open("w") as log:
        workers = [
            subprocess.Popen([*command, str(rank), str(port), tmp_path], stderr=log, cwd=Path(__file__).parents[2])
            for rank in range(2)
        ]
        try:
            codes = [worker.wait(400) for worker in workers]
        finally:
            for worker in workers:
                worker.kill()
    assert codes[1] == 9, (tmp_path / "log").read_text()
    assert codes[0] != 0

    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in range(2))
    np.testing.assert_array_equal(first["whole"], second["whole"])
    np.testing.assert_array_equal(first["resumed"], first["whole"])
    np.testing.assert_allclose(first["kl"], divergence(joint(distances(BLOBS), 10, 30), first["whole"]), rtol=1e-4)
    assert_intact(first["whole"])

    last = tsne.load(tmp_path / "last")
    assert last.iteration == 100
    assert_intact(last.resume().embedding)
