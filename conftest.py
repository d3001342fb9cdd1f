"""Settings that must be in place before JAX starts, for the tests and the doctests alike."""

import gc
import os

import jax
import numpy as np
import pytest

import jaxops

# The sharding tests need several devices; an accelerator, if there is one, stays the default backend.
jax.config.update("jax_num_cpu_devices", 4)
# Parallel test workers share one accelerator, so none of them may claim its memory up front.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# JAX's caches hold many long-lived objects, which the collector would otherwise search again and again.
gc.set_threshold(100_000)

pytest_plugins = ["tests.plugins.budget", "tests.plugins.peers"]


def pytest_itemcollected(item):
    """An example runs eagerly, and so compiles each of its steps."""
    if isinstance(item, pytest.DoctestItem):
        item.add_marker("slow")


def pytest_configure(config):
    """Compiling is most of what the tests cost, so workers and later runs share it. `--cache-clear` starts afresh."""
    # JAX 0.10 still has an older code generator, which compiles far faster. The slow tests keep to the default one.
    if jax.__version_info__ < (0, 11) and config.option.markexpr.startswith("not slow"):
        os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
    if hasattr(config, "cache"):
        jax.config.update("jax_compilation_cache_dir", str(config.cache.mkdir("jax")))
        os.environ["XDG_CACHE_HOME"] = str(config.cache.mkdir("home"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@pytest.fixture(scope="session", autouse=True)
def _public_names(doctest_namespace):
    """An op's examples also call its `_bp`, which has neither a name in the op's module nor that module's imports."""
    doctest_namespace.update(jax=jax, jnp=jax.numpy, np=np)
    doctest_namespace.update({name: getattr(jaxops, name) for name in jaxops.__all__ if name.endswith("_bp")})
