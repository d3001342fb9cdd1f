"""Compiles for H100s that are not there. It needs JAX's CUDA plugin and `JAX_PLATFORMS=cpu`, but no driver."""

import contextlib
import functools
import gzip
import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import platformdirs
from jax.experimental import topologies

import jaxops
from benchmarks import machine
from benchmarks.plans.plan import Assumptions, Plan
from jaxops import _files
from jaxops._core import backend

# Plans differ between releases, and the budgets are those of this one.
VERSION = "0.10.2"
AXIS = "devices"

# An H100 SXM, as XLA's `GpuTargetConfigProto` describes it.
_TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448  shared_memory_per_core: 233472
  l2_cache_size: 52428800  device_memory_size: 84942979072  memory_bandwidth: 3352320000000
}
"""
# The machine code is never run, so it need not be optimised.
_OPTIONS = {"xla_backend_optimization_level": 0, "xla_gpu_disable_gpuasm_optimizations": True}


def lacking() -> str:
    """What this process lacks to make the plans that the budgets speak of, or nothing."""
    if (jax.__version__, machine.version("jax-cuda13-plugin")) != (VERSION, VERSION):
        return f"plans need JAX {VERSION} and its CUDA plugin, which `pip install --no-deps -r .ci/cuda.txt` adds"
    return "" if jax.config.jax_platforms == "cpu" else "plans need JAX_PLATFORMS=cpu"


@functools.cache
def mesh(devices: int = 1) -> jax.sharding.Mesh:
    """The cards of one host, along one automatic axis."""
    topology = topologies.get_topology_desc("h100", "cuda", target_config=_TARGET, topology=f"1x1x{devices}")
    return jax.sharding.Mesh(np.array(topology.devices), (AXIS,))


def _identity(lowered: jax.stages.Lowered) -> str:
    """A program's text. One that calls back to be partitioned holds an address, for which jaxops' source stands in."""
    text = lowered.as_text()
    if "@CustomSPMDPartitioning" not in text:
        return text
    sources = (path.read_text("utf-8") for path in sorted(Path(jaxops.__file__).parent.rglob("*.py")))
    return re.sub(r'(@CustomSPMDPartitioning.*backend_config = )"\d+"', r"\1", text) + "".join(sources)


def _compiled(lowered: jax.stages.Lowered) -> tuple[str, int]:
    """The text and the temporaries. They are kept on disk, under the hash of all that they follow from."""
    source = repr((jax.__version__, _TARGET, _OPTIONS, os.environ.get("XLA_FLAGS"), _identity(lowered)))
    folder = Path(os.environ.get("JAXOPS_PLANS") or platformdirs.user_cache_path("jaxops-plans"))
    path = folder / f"{hashlib.sha256(source.encode()).hexdigest()}.json.gz"
    if not path.exists():
        compiled = lowered.compile(_OPTIONS)
        found = json.dumps([compiled.as_text(), compiled.memory_analysis().temp_size_in_bytes])
        folder.mkdir(parents=True, exist_ok=True)
        with _files.write_atomically(path) as file:
            file.write(gzip.compress(found.encode()))
    return tuple(json.loads(gzip.decompress(path.read_bytes())))


def _as_on_a_card() -> contextlib.AbstractContextManager:
    """A few of jaxops' choices follow the default device, which here is the CPU."""
    return backend.forced("accelerator")


def results(function: Callable, *arrays: object) -> object:
    with _as_on_a_card():
        return jax.eval_shape(function, *arrays)


def plan(function: Callable, *arrays: object, assumed: Assumptions | None = None, **jit: object) -> Plan:
    """The plan of a function of abstract arrays, which are sharded over a `mesh`. `jit` goes to `jax.jit`."""
    with _as_on_a_card():
        lowered = jax.jit(function, **jit).lower(*arrays)
    return Plan.of(*_compiled(lowered), assumed)
