import pytest

from jaxops import tsne
from jaxops._core.backend import ByBackend
from jaxops.tsne import _host
from tests.tsne.support import BLOBS


@pytest.fixture(scope="session")
def fitted():
    return tsne.embed(BLOBS, perplexity=10)


@pytest.fixture(params=["NumPy", "compiled"])
def stages(request, monkeypatch):
    """Runs a test as small tables run, and again by the programs that large ones get."""
    if request.param == "compiled":
        monkeypatch.setattr(_host, "ROWS", ByBackend(cpu=0, accelerator=0))
    return request.param
