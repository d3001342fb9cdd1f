"""What one kernel costs an H100 at best: the longest of its products, its other arithmetic and its traffic.

Every unit runs at its peak, each array crosses the memory bus once, and atomic updates cost no more than others. Of a
library's kernel that is not a product, a convolution or attention, such as a sort or a factorisation, only the traffic
is known.
"""

import collections
import functools
import re
from typing import NamedTuple

from benchmarks.plans.hlo import Computation, Instruction

# From NVIDIA's data sheet of the H100 SXM, for each second. NVLink's figure is for one direction.
MEMORY_BYTES, LINK_BYTES, VECTOR_OPERATIONS = 3.35e12, 450e9, 33e12
HALF_FLOPS, TF32_FLOPS, EXACT_FLOPS = 989e12, 495e12, 67e12
# The least seconds that a kernel and a collective are taken to last.
LAUNCH, EXCHANGE = 2e-6, 10e-6

FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "partition-id", "opt-barrier"}
_VIEWS = {"bitcast", "reshape", "convert", "transpose"}
_MOVES = {"broadcast", "reshape", "transpose", "slice", "dynamic-slice", "dynamic-update-slice", "concatenate", "copy"}


class Cost(NamedTuple):
    """The flops of its products, the bytes that it moves in memory or between devices, and its time."""

    flops: float
    bytes: float
    seconds: float


def library(instruction: Instruction) -> str:
    """The name of the library's kernel that it calls, if any."""
    return instruction.find(r'custom_call_target="(.*?)"')


def _attention_flops(call: Instruction) -> float:
    """Two products forward and five backward, over the scores that the mask leaves."""
    query, key = (operand.shapes[0] for operand in call.operands[:2])
    keys = key.sizes[1] / (2 if "CAUSAL" in call.attributes else 1)
    window = int(call.find(r'"sliding_window_length": ?(\d+)') or 0)
    return (10 if "Backward" in library(call) else 4) * query.size * min(keys, window or keys)


def _convolution_flops(call: Instruction) -> float:
    first, second, result = (part.shapes[0] for part in (*call.operands[:2], call))
    name = library(call)
    image, kernel = (second, result) if "Filter" in name else (first, second) if "Input" in name else (result, second)
    return 2 * image.size * kernel.size / kernel.sizes[call.find(r"dim_labels=\w+_(\w+)->").index("o")]


def _flops(instruction: Instruction) -> float:
    name = library(instruction)
    if name.startswith("__cudnn$fmha"):
        return _attention_flops(instruction)
    if name.startswith("__cudnn$conv"):
        return _convolution_flops(instruction)
    if instruction.code != "dot" and not re.match(r"__cublas\$(gemm|lt)", name):
        return 0
    flops = 2 * instruction.size
    for axis in re.findall(r"\d+", instruction.find(r'lhs_contracting_dim\w*"?[=:] ?[{\[](.*?)[}\]]')):
        flops *= instruction.operands[0].shapes[0].sizes[int(axis)]
    return flops


def _peak(product: Instruction) -> float:
    dtype = product.operands[0].shapes[0].dtype
    if dtype in ("bf16", "f16"):
        return HALF_FLOPS
    return EXACT_FLOPS if dtype == "f64" or product.find("(?i)(highest)") else TF32_FLOPS


def _vector_operations(instruction: Instruction) -> int:
    if instruction.code in FREE | _MOVES | {"dot", "fusion", "custom-call"}:
        return 0
    if instruction.code == "reduce":
        return instruction.operands[0].size
    if instruction.code == "scatter":
        return instruction.operands[-1].size
    operations = instruction.size
    for size in re.findall(r"\d+", instruction.find(r"window=\{size=([\dx]+)")):
        operations *= int(size)
    return operations


def _fused(instruction: Instruction) -> list[Instruction]:
    if instruction.code != "fusion":
        return [instruction]
    return [part for inner in instruction.called[0].instructions for part in _fused(inner)]


def _read(fusion: Computation) -> float:
    """The bytes that a fusion reads. Of an array that it only slices, gathers from or updates in place, not all."""
    users = collections.defaultdict(list)
    for instruction in fusion.instructions:
        for operand in instruction.operands:
            users[operand.name].append(instruction)

    def part(user: Instruction, name: str) -> float:
        if user.code in _VIEWS:
            return share(user.name)
        if user.operands[0].name != name:
            return 1
        if user.code in ("slice", "dynamic-slice", "gather"):
            return user.size / max(user.operands[0].size, 1)
        return user.code not in ("dynamic-update-slice", "scatter")

    @functools.cache
    def share(name: str) -> float:
        return min(sum(part(user, name) for user in users[name]), 1) if users[name] else 1

    return sum(share(given.name) * given.bytes for given in fusion.instructions if given.code == "parameter")


def _written(result: Instruction) -> int:
    """The bytes that a fusion writes. A scatter also reads what it updates."""
    if result.code in ("tuple", "bitcast"):
        return sum(map(_written, result.operands))
    if result.code == "scatter":
        return 2 * min(result.operands[-1].bytes * len(result.shapes), result.bytes)
    return result.operands[1].bytes if result.code == "dynamic-update-slice" else result.bytes


def _traffic(instruction: Instruction) -> float:
    if instruction.code == "fusion":
        return _read(instruction.called[0]) + _written(instruction.called[0].root)
    *results, last = instruction.shapes
    has_workspace = results and library(instruction) and last.dtype in ("s8", "u8")
    written = instruction.bytes - (last.bytes if has_workspace else 0)
    return written + sum({operand.name: operand.bytes for operand in instruction.operands}.values())


def kernel(instruction: Instruction) -> Cost:
    parts, moved = _fused(instruction), _traffic(instruction)
    products = [(flops, _peak(part)) for part in parts if (flops := _flops(part))]
    seconds = max(
        sum(flops / peak for flops, peak in products),
        sum(map(_vector_operations, parts)) / VECTOR_OPERATIONS,
        moved / MEMORY_BYTES,
        LAUNCH,
    )
    return Cost(sum(flops for flops, _ in products), moved, seconds)


def collective(instruction: Instruction, devices: int) -> Cost:
    """Its bytes are those of the whole array. It takes as long as a ring of all the devices, and overlaps nothing."""
    kind, whole = instruction.collective, sum(operand.bytes for operand in instruction.operands)
    if kind == "all-gather":  # one that only starts lists its operands among its results
        whole = instruction.bytes - (whole if instruction.code.endswith("-start") else 0)
    passes = 1 if kind.startswith("collective") else (2 if kind == "all-reduce" else 1) * (devices - 1) / devices
    return Cost(0, whole, max(passes * whole / LINK_BYTES, EXCHANGE))
