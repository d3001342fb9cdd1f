"""The public entry points, and the order in which the checks run."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxops.gradcheck._arguments import check_kwargs, is_integer, mesh_of, positions_of
from jaxops.gradcheck._blame._guard import with_culprits
from jaxops.gradcheck._blame._search import NOT_FINITE
from jaxops.gradcheck._function import FlatFunction, Mode
from jaxops.gradcheck._origin.api import locate_nan
from jaxops.gradcheck._progress import Progress
from jaxops.gradcheck._report import GradientReport
from jaxops.gradcheck._run import Options, Run
from jaxops.gradcheck._select import leaf_paths, select

_MOST_TANGENTS = 16_384  # Without reverse mode, each of a check's many gradients costs this many `jvp`s at most.


def check_gradients(
    f: Callable[..., Any],
    /,
    *args: Any,
    argnums: int | Sequence[int] | None = None,
    wrt: Any = None,
    kwargs: Mapping[str, Any] | None = None,
    has_aux: bool = False,
    reference: Callable[..., Any] | None = None,
    seed: int = 0,
    probe: bool = False,
    order: int = 1,
    forward: bool = False,
    reverse: bool = True,
    jit: bool = False,
    vmap: bool = False,
    forward_rule: bool = True,
    rtol: float | None = None,
    max_elements: int = 1024,
    float64: bool = True,
) -> GradientReport:
    """Check the derivatives that JAX computes for `f` at `args` against finite differences.

    The differences are taken in float64, with steps that suit the data and an estimate of their own error. The rule is
    judged in float64 and in the precision that it was given. At a kink, any valid subgradient is accepted. JAX's
    settings are left as they were.

    If the check fails, each `custom_vjp` and `custom_jvp` inside `f` is checked alone, at the inputs that it met. The
    wrong ones are named in `report.culprits`, and so is a `stop_gradient` that explains a failure. If the value or the
    gradient is not finite, `report.origin` says where that began.

    A large model (from about a million elements in a hundred leaves, or ten million in one) has its rules checked
    first, unless it has a `reference`. The check ends there if that finds a culprit. It also ends, as inconclusive, if
    the gradient is not finite, or if finite differences of all the leaves would not fit in memory. The report says what
    was left out. A long check shows its progress when stderr is a terminal.

    An exception from `f` itself propagates; one from differentiating it is reported as a failure.

    Args:
        f: A pure function from pytrees to pytrees.
        *args: Its arguments. Floating-point and complex leaves are checked; all others are held fixed.
        argnums: The positions of the arguments to check. The default is all but a custom rule's `nondiff_argnums`.
        wrt: The leaves to check among those: part of a path such as "layers[0].kernel", a list of such parts, or a
            boolean mask whose structure is a prefix of the first checked argument's, or of the tuple of arguments.
        kwargs: Keyword arguments for `f`, held fixed.
        has_aux: `f` returns a pair, whose second item may be anything and is ignored.
        reference: A plain version of `f`, in JAX or NumPy and called alike. The value and the rule of `f` are then held
            against it in float64, which suits kernels and callbacks that cannot be widened.
        seed: Seeds the cotangents, projections and probes.
        probe: Also try variants of the input with ties and zeros, where they are inside the function's domain.
        order: 2 also checks the derivative of the gradient.
        forward: Also check `jax.jvp`.
        reverse: False checks `jax.jvp` alone, for a function such as `lax.while_loop` that has no reverse mode.
        jit: Also check that results agree with and without `jax.jit`.
        vmap: Also check that results agree under `jax.vmap`.
        forward_rule: Check that `f` returns the same value when it is differentiated, as it does not if the forward
            half of a custom rule is wrong.
        rtol: The relative error to allow in each element. The default follows the narrowest dtype in `f`: 1e-6 for
            float64, 5e-5 for float32, 2e-3 for float16 and 1.6e-2 for bfloat16. In half precision, an error that lasts
            over nearby inputs may only be 2e-3 in float16 and 6e-3 in bfloat16, or `rtol` if that is given.
        max_elements: Inputs up to this size are checked element by element, larger ones by projections and bisection.
        float64: False does without float64, as happens on a TPU; the differences are then taken in float32.

    Returns:
        A `GradientReport`, whose `status` is "pass", "fail" or "inconclusive", and which explains itself when printed.

    Raises:
        TypeError: If an option has the wrong type, or an argument is traced.
        ValueError: If an option has an invalid value, or the arguments or the result hold no floating-point array.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> from jaxops.gradcheck import check_gradients
        >>> square = jax.custom_vjp(lambda x: x**2)
        >>> square.defvjp(lambda x: (x**2, x), lambda x, grad: (x * grad,))
        >>> report = check_gradients(square, jnp.array([1.0, 2.0, 3.0]))
        >>> report.status, report.failures[0].message
        ('fail', 'the rule is off by a constant factor of 0.5')
    """
    for name, given in (("f", f), ("reference", f if reference is None else reference)):
        if not callable(given):
            raise TypeError(f"check_gradients: {name} must be callable, got {type(given).__name__}")
    check_kwargs("check_gradients", kwargs)
    for name, value in (("seed", seed), ("max_elements", max_elements)):
        if not is_integer(value) or value < 0:
            raise ValueError(f"check_gradients: {name} must be a non-negative integer, got {value!r}")
    if order not in (1, 2):
        raise ValueError(f"check_gradients: order must be 1 or 2, got {order!r}")
    if rtol is not None and not (isinstance(rtol, numbers.Real) and 0 < rtol < 1):
        raise ValueError(f"check_gradients: rtol must lie between 0 and 1, got {rtol!r}")

    paths = leaf_paths(f, args)
    chosen = select(args, paths, positions_of("check_gradients", f, argnums, len(args)), wrt)
    mode: Mode = "reverse" if reverse else "forward"
    forward, float64 = forward or not reverse, float64 and jax.default_backend() != "tpu"
    options = Options(int(seed), probe, order, mode, forward, jit, vmap, forward_rule, rtol, max_elements, float64)

    run = Run(options)

    def called(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            result = function(*arguments, **(kwargs or {}))
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(f"check_gradients: with has_aux, {name} must return a pair (value, aux)")
            return result[0] if has_aux else result

        return call

    def check() -> GradientReport:
        function = FlatFunction(called("f", f), args, paths, chosen)
        if not reverse and function.inputs.size**order > _MOST_TANGENTS:
            raise ValueError(
                f"check_gradients: with reverse=False at order {order}, {function.inputs.size:,} elements need more "
                f"than {_MOST_TANGENTS:,} tangents; pick fewer with wrt or argnums, or use a smaller input"
            )
        if reference is None:
            return run.report(function, [])
        # Traced in half precision, the reference would have its constants rounded.
        forms = jax.tree.map(_single, args), args
        return run.report(function, [FlatFunction(called("reference", reference), x, paths, chosen) for x in forms])

    with (
        jax.default_matmul_precision("highest"),  # Accelerators round float32 products further, by no fault of a rule.
        np.errstate(all="ignore"),  # Steps that leave the domain make NaN on purpose.
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.debug_key_reuse(False),  # Every evaluation must draw the same numbers.
        jax.transfer_guard("allow"),  # The differences are taken on the host.
        mesh_of(args),
    ):
        with Progress("check_gradients") as progress:
            model, is_held = called("f", f), reference is not None
            report = with_culprits(check, model, args, paths, chosen, options, progress, has_reference=is_held)
        if NOT_FINITE not in report.unresolved and not run.met_non_finite:
            return report
        try:
            origin = locate_nan(f, *args, has_aux=has_aux, argnums=argnums, wrt=wrt, kwargs=kwargs)
        except Exception as error:  # The verdict stands without it.
            note = f"locate_nan could not follow what is not finite: it raised {type(error).__name__}"
            return replace(report, notes=(*report.notes, note))
        return replace(report, origin=origin)


def assert_gradients(f: Callable[..., Any], /, *args: Any, **options: Any) -> GradientReport:
    """Run `check_gradients`, and raise unless the check passes.

    Args:
        f: A pure function from pytrees to pytrees.
        *args: Its arguments.
        **options: Any of the keyword arguments of `check_gradients`.

    Returns:
        The `GradientReport` of a check that passed.

    Raises:
        AssertionError: If the check fails or is inconclusive. Its message is the text of the report.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jaxops.gradcheck import assert_gradients
        >>> assert_gradients(jnp.max, jnp.array([2.0, 2.0, 1.0])).kinks
        1
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    report = check_gradients(f, *args, **options)
    if not report:
        raise AssertionError(str(report))
    return report


def _single(leaf: Any) -> Any:
    is_half = isinstance(leaf, jax.Array | np.ndarray | np.generic) and leaf.dtype in (jnp.float16, jnp.bfloat16)
    return leaf.astype(np.float32) if is_half else leaf
