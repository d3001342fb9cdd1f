import jax
import pytest

from jaxops._core import backend


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=pytest.mark.slow)])
def tuning(request):
    """Runs a test once with each backend's formulations, on whichever backend is at hand."""
    with backend.forced(request.param):
        yield


@pytest.fixture
def repeatable():
    """Runs the test on the CPU, where sums have a fixed order."""
    # The default device is part of jit's cache key, so naming it needlessly would trace everything again.
    with jax.default_device(None if jax.default_backend() == "cpu" else jax.devices("cpu")[0]):
        yield
