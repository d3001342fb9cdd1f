import jax
import pytest

from jaxops._core import backend


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["CPU", "ACCELERATOR"])
def tuning(request):
    """Runs a test once with each backend's formulations, on whichever backend is at hand."""
    with backend.forced(request.param.lower()):
        yield
