import numpy as np
import pytest
import scipy.sparse

from jaxops import tsne
from tests.tsne.support import BLOBS, blobs, embed

NO_STEPS = tsne.Schedule(early_iterations=0, iterations=0)


@pytest.mark.parametrize("sparse", [False, True])
def test_starts_from_the_principal_components(sparse):
    scores = np.linalg.svd(blobs() - blobs().mean(0), full_matrices=False)[0][:, :2]
    start = np.asarray(
        embed(scipy.sparse.csr_array(BLOBS) if sparse else BLOBS, init="pca", schedule=NO_STEPS).embedding
    )
    np.testing.assert_allclose(start[:, 0].std(), 1e-4, rtol=0.01)
    assert (abs(np.corrcoef(start.T, scores.T)[[0, 1], [2, 3]]) > 0.999).all()
