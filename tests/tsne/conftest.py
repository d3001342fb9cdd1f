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
    with jax.default_device(jax.devices("cpu")[0]):
        yield
