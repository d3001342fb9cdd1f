"""The one convention of the ops that carry a state along a sequence: the state in and out, and packed documents."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxops._core import check
from jaxops._core.convert import Tree
from jaxops._core.dtypes import FLOAT, wide_dtype
from jaxops._core.method import Method
from jaxops._core.roles import Integer, Role, Values
from jaxops._core.shapes import Output, Reshaped
from jaxops._core.sharding import mesh_axes
from jaxops._numerics.documents import Documents
from jaxops._numerics.spans import Inputs
from jaxops.backward import sequence as backward
from jaxops.forward import sequence as forward
from jaxops.forward.sequence import Layout, Recurrence
from jaxops.tangent import sequence as tangent

ROLES: dict[str, Role] = {"initial": Values(FLOAT), "segment_ids": Integer(), "initial_id": Integer()}

_SCAN = Method(
    forward.scan,
    backward.scan_bp,
    argnums=(0, 1),
    tangent=tangent.scan,
    residuals=forward.kept_by,
    selective=True,
    precision="own",
    by_shard=True,
)


def state_dtype(*arrays: Tree) -> jnp.dtype:
    return wide_dtype(jnp.result_type(*jax.tree.leaves(arrays)))


def documents(segment_ids: Array | None, initial_id: Array | None, steps: tuple[int, ...]) -> Documents:
    """Both with as many batch axes as `steps`, which is (batch..., length). Those may have size 1."""
    if segment_ids is None:
        if initial_id is not None:
            raise ValueError("initial_id must come with segment_ids, got none")
        return Documents(None, None)
    if segment_ids.shape[-1:] != steps[-1:]:
        raise ValueError(f"segment_ids must have an id for each of {steps[-1]} steps, got shape {segment_ids.shape}")
    check.broadcasts("segment_ids", segment_ids, steps)
    check.broadcasts("initial_id", initial_id, steps[:-1])
    pairs = (segment_ids, len(steps)), (initial_id, len(steps) - 1)
    return Documents._make(x if x is None else Reshaped(x, (1,) * (rank - x.ndim) + x.shape) for x, rank in pairs)


def scan(
    recurrence: Recurrence,
    inputs: Inputs,
    initial: Array | None,
    segment_ids: Array | None,
    initial_id: Array | None,
    dtype: jnp.dtype,
) -> tuple[Array, Array]:
    """The outputs, in `dtype`, and the final state. The op has checked the `inputs`."""
    like, layout = inputs.steps[0], Layout.of(recurrence, inputs)
    count = len(layout.batch)
    state = (*like.shape[:count], *recurrence.state(inputs))
    if initial is not None:
        check.shape("initial", initial, state, "that of the final state")
    packed = documents(segment_ids, initial_id, like.shape[: count + 1])
    by_letter = dict(zip(layout.inputs.steps[0], mesh_axes(like), strict=True)) | {"_": None}
    final = Output(state, tuple(map(by_letter.get, layout.state)), dtype=recurrence.dtype)
    out = Output(like.shape, mesh_axes(like), dtype=dtype), final
    return _SCAN(inputs, initial, packed, recurrence=recurrence, dtype=dtype, out=out)
