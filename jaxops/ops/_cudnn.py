"""Which calls of attention go to NVIDIA's kernel."""

import math
from collections.abc import Iterator

import jax
from jax import lax

from jaxops._core import sharding
from jaxops._core.method import Implementation, Method
from jaxops._numerics import cudnn
from jaxops._numerics.blocks import is_known
from jaxops.backward import attention_cudnn as backward
from jaxops.forward import attention_cudnn as forward
from jaxops.forward._attention_call import Inputs, Options

_CUDNN = Implementation(
    "cuda", Method(forward.attention, backward.attention_bp, residuals=True, precision="own", by_shard=True)
)

# With fewer queries, as in decoding, the tiles read the keys once in less time than it takes to clean them.
_FEWEST_QUERIES = 8
# Only some GPUs have kernels for wider heads.
_MOST_FEATURES = 128
# The kernel reads a mask or a bias in the shape of the scores. That may be this many times the query, or of this size.
_MOST_GROWTH, _SMALL_BIAS = 16, 2**26
# The precisions that ask no more of a product than the kernel gives to half precision operands.
_PRECISIONS = (
    None,
    "default",
    "bfloat16",
    "fastest",
    "high",
    "tensorfloat32",
    lax.Precision.DEFAULT,
    lax.Precision.HIGH,
)


def implementations(asked: object, inputs: Inputs, options: Options) -> tuple[Implementation, ...]:
    """cuDNN, if it is to run this call on an NVIDIA GPU. Where it is asked for and cannot, this raises."""
    if asked not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation must be None, 'xla' or 'cudnn', got {asked!r}")
    if asked == "xla":
        return ()
    need, features = next(_unmet(inputs, options), None), inputs.query.shape[-1]
    if not need and (reason := cudnn.refusal(features)) is not None:
        need = f"an NVIDIA GPU with a cuDNN that takes heads of size {features}, got: {reason}"
    if need and asked:
        raise ValueError(f"implementation 'cudnn' needs {need}")
    if need or not _means_the_same(inputs, options) or not (asked or _is_usual(inputs, options)):
        return ()
    return (_CUDNN._replace(asked_as=asked),)


def is_expected(inputs: Inputs, options: Options) -> bool:
    """Whether the kernel takes such a call by default, on this machine's accelerator or, without one, on a recent GPU.

    The arrays may be only shapes and dtypes.
    """
    if jax.default_backend() != "cpu":
        return bool(implementations(None, inputs, options))
    return not any(_unmet(inputs, options)) and _means_the_same(inputs, options) and _is_usual(inputs, options)


def _unmet(inputs: Inputs, options: Options) -> Iterator[str]:
    """The kernel's limits that the call is past."""
    shapes = [x.shape for x in inputs[:3]]
    features, values = shapes[0][-1], shapes[2][-1]
    needs = {
        f"inputs of bfloat16 or float16, got {options.dtype}": options.dtype.itemsize == 2,
        f"a window that ends at the query, got {options.right} keys after it": not options.right,
        "no segment_ids, got some": inputs.segment_ids is None,
        f"no logit_cap, got {options.cap}": options.cap is None,
        "no dropout_mask, got one": inputs.dropout_mask is None and inputs.dropout_mod is None,
        f"no dropout_rate, got {options.dropout_rate}": not options.dropout_rate,
        "no return_residual and no sinks, got one of them": not options.with_logsumexp,
        "no query_offset, got one": inputs.offset is None,
        "a static local_window_size, got a traced one": inputs.left is None,
        "no score_mod and no mask_mod, got a function": not (inputs.score_mod or inputs.mask_mod),
        f"no axis_name, got {options.axis_name!r}": options.axis_name is None,
        f"keys and values of 16 bits, got {inputs.key.dtype} and {inputs.value.dtype}": all(
            x.dtype.itemsize > 1 for x in inputs[1:3]
        ),
        f"sizes that are not symbolic, got {shapes[0]} and {shapes[1]}": all(map(is_known, sum(shapes, ()))),
    }
    yield from (need for need, met in needs.items() if not met)
    if features % 8:
        yield f"heads whose size is a multiple of 8, got {features}"
    if values != features:
        yield f"values of the keys' size {features}, got {values}"


def _means_the_same(inputs: Inputs, options: Options) -> bool:
    """Whether the kernel would give what the tiles give, up to rounding."""
    mesh = sharding.mesh_of(inputs[:3])
    return (
        (options.precision or jax.default_matmul_precision.value) in _PRECISIONS
        and inputs.scale is None
        and options.scale > 0
        and (inputs.bias is None or inputs.bias.dtype == options.dtype)
        and not inputs.is_empty()
        and inputs.query.shape[-3] > 1
        and inputs.query.shape[-1] > 0
        and (not mesh.manual_axes or sharding.devices(mesh) == 1)  # JAX cannot partition it inside part of a shard_map
    )


def _is_usual(inputs: Inputs, options: Options) -> bool:
    """Whether the call is of a kind that JAX itself tests on GPUs, and gains by the kernel."""
    (queries, _, features), keys = inputs.query.shape[-3:], inputs.key.shape[-3]
    return (
        _has_usual_bias(inputs)
        and (options.right is None or queries == keys)
        and queries >= _FEWEST_QUERIES
        and features <= _MOST_FEATURES
    )


def _has_usual_bias(inputs: Inputs) -> bool:
    """Whether the mask and the bias, if any, make one array that leaves the memory in proportion to the inputs."""
    given = [x.shape for x in (inputs.bias, inputs.mask) if x is not None]
    if not given:
        return True
    *batch, queries, _, _ = inputs.query.shape
    has_lengths = inputs.query_lengths is not None or inputs.key_lengths is not None
    sequences = math.prod(batch) if has_lengths or any(math.prod(shape[:-3]) > 1 for shape in given) else 1
    size = sequences * max(shape[-3] for shape in given) * queries * inputs.key.shape[-3]
    return cudnn.takes_any_bias() and size <= max(_SMALL_BIAS, _MOST_GROWTH * inputs.query.size, *map(math.prod, given))
