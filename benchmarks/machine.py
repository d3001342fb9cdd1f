"""The machine and the settings that a table is measured with."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

import jax

# With these, glibc keeps its heap, so that plain JAX does not fault its large temporaries in at each call.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1", "MALLOC_TRIM_THRESHOLD_": "100000000000"}
# The libraries that may be missing: their names, and their packages.
PEERS = {"peer": ("PyTorch", "torch"), "tokamax": ("Tokamax", "tokamax")}


def environment(tuned_allocator: bool) -> dict[str, str]:
    """The present one, with the settings that must be in place when a process starts."""
    left_out = {*ALLOCATOR, "OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"}
    # LAPACK's threads spin, and can take a hundred times as long. PyTorch shares an accelerator's memory.
    settings = {"OPENBLAS_NUM_THREADS": "1", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    kept = {name: value for name, value in os.environ.items() if name not in left_out}
    return kept | settings | (ALLOCATOR if tuned_allocator else {})


def allocator() -> str:
    return "tuned" if ALLOCATOR.items() <= os.environ.items() and platform.libc_ver()[0] == "glibc" else "default"


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def is_nvidia() -> bool:
    return "NVIDIA" in jax.devices()[0].device_kind


def hardware() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    text = path.read_text() if (path := Path("/proc/cpuinfo")).exists() else ""
    facts = dict(re.findall(r"^(model name|cpu family|model)\s*: (.*)", text, re.MULTILINE))
    name = "{model name}, family {cpu family}, model {model}".format_map(facts) if len(facts) == 3 else None
    return f"{cores} CPU cores ({name or platform.machine()})"
