"""The public entry point, and the order in which the ways to run a step are tried."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxops.gradcheck._arguments import check_kwargs, mesh_of, positions_of
from jaxops.gradcheck._origin import elements
from jaxops.gradcheck._origin.describe import NOT_REPEATED, origin_of
from jaxops.gradcheck._origin.follow import Follower, Scope
from jaxops.gradcheck._origin.hiding import may_hide
from jaxops.gradcheck._origin.program import Program, Replay
from jaxops.gradcheck._origin.report import Origin, number
from jaxops.gradcheck._origin.subject import Subject
from jaxops.gradcheck._progress import Progress
from jaxops.gradcheck._select import leaf_paths, select


def locate_nan(
    f: Callable[..., Any],
    /,
    *args: Any,
    has_aux: bool = False,
    argnums: int | Sequence[int] | None = None,
    wrt: Any = None,
    kwargs: Mapping[str, Any] | None = None,
) -> Origin | None:
    """Find the op at which the NaN or infinity in the value or the gradient of `f` at `args` was born.

    The value and the gradient run once, compiled and in their own dtypes. If an element is not finite, it is followed
    back through calls, loops, branches and custom rules. A NaN that never reaches the result is passed over, and one
    that was made from an overflow is traced to the overflow. A finite step in which XLA could have hidden a NaN, such
    as one in half precision, also runs op by op, unless `f` is jitted.

    Args:
        f: A pure function from pytrees to pytrees that works under `jax.jit`. The gradient is that of the sum of its
            floating-point results. If it has no reverse mode, as with `lax.while_loop`, only the value is examined.
        *args: Its arguments. Floating-point and complex leaves are differentiated; all others are held fixed.
        has_aux: `f` returns a pair, whose second item may be anything and is ignored.
        argnums: The positions of the arguments to differentiate, as in `check_gradients`.
        wrt: The leaves to differentiate among those, as in `check_gradients`.
        kwargs: Keyword arguments for `f`, held fixed.

    Returns:
        None if the value and the gradient are finite, and otherwise an `Origin`, which explains itself when printed.

    Raises:
        TypeError: If an option has the wrong type, an argument is traced, or `f` does not work under `jax.jit`.
        ValueError: If an option has an invalid value, or the result holds no floating-point array.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxops.gradcheck import locate_nan
        >>> origin = locate_nan(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0).sum(), jnp.array([4.0, 0.0]))
        >>> origin.direction, origin.derivative_of, origin.index
        ('backward', 'sqrt', (1,))
        >>> locate_nan(jnp.sqrt, jnp.array([4.0, 1.0])) is None
        True
    """
    if not callable(f):
        raise TypeError(f"locate_nan: f must be callable, got {type(f).__name__}")
    check_kwargs("locate_nan", kwargs)
    paths, positions = leaf_paths(f, args), positions_of("locate_nan", f, argnums, len(args))
    try:
        chosen = select(args, paths, positions, wrt)
    except (TypeError, ValueError) as error:
        raise type(error)(str(error).replace("check_gradients:", "locate_nan:")) from None
    with (
        np.errstate(all="ignore"),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),  # A replay draws the same numbers again.
        jax.transfer_guard("allow"),  # Elements are looked at on the host.
        mesh_of(args),
        Progress("locate_nan") as progress,
    ):
        progress("tracing")
        return _search(Subject(f, args, kwargs or {}, paths, chosen, has_aux), progress)


def _search(subject: Subject, progress: Progress) -> Origin | None:
    progress("compiling and running the step")
    notes: list[str] = []
    if (fault := subject.first_fault(compiled=True)) is None:
        if not may_hide(subject.value, subject.step):
            return None
        progress("running the step op by op")
        if (fault := subject.first_fault(compiled=False)) is None:
            return None
        notes.append("It appears only op by op. Under jax.jit, XLA skips a rounding or rewrites an op, which hides it.")
    position, index, value = fault
    # The value alone is less to replay. But the forward half of a custom rule runs only in the step.
    traces = [subject.value, subject.step] if position < len(subject.value.out_avals) else [subject.step]
    programs = [Program(trace, [position]) for trace in traces]
    attempts = [(program, form) for program in programs for form in program.forms]
    for program, form in sorted(attempts, key=lambda attempt: attempt[1] == "fused"):
        replay = Replay(program, subject.arrays, form, lambda *counts: progress("replaying op", *counts))
        if (found := elements.first_fault(replay.outputs[0])) is not None:
            reaches = _reaches(subject, position, found, np.asarray(replay.outputs[0])[found])
            follower = Follower(progress, is_fused=form == "fused")
            end = follower.settled(follower.through(program, replay, found, Scope()))
            return origin_of(subject, end, follower.trail, reaches, notes)
        del replay
    return Origin(
        "jit",
        "forward" if len(traces) > 1 else "backward",
        subject.defined,
        index,
        elements.as_number(value),
        value.dtype.name,
        _reaches(subject, position, index, value),
        notes=(NOT_REPEATED,),
    )


def _reaches(subject: Subject, position: int, index: elements.Index, value: Any) -> str:
    return f"{subject.results[position]}{list(index) or ''} = {number(elements.as_number(value))}"
