import pytest

from jaxops import tsne
from tests.tsne.support import BLOBS


@pytest.fixture(scope="session")
def fitted():
    return tsne.embed(BLOBS, perplexity=10)
