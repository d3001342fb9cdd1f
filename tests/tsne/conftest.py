import jax
import pytest

from jaxops import tsne
from tests.tsne.support import BLOBS


@pytest.fixture(scope="session")
def fitted():
    return tsne.embed(BLOBS, perplexity=10)


@pytest.fixture
def repeatable():
    """Runs the test on the CPU, where sums have a fixed order."""
    # The default device is part of jit's cache key, so naming it needlessly would trace everything again.
    with jax.default_device(None if jax.default_backend() == "cpu" else jax.devices("cpu")[0]):
        yield
