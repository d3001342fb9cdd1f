"""What to do about the common causes."""

import cmath
import math

import jax.numpy as jnp

from jaxops.gradcheck._origin.follow import Hop, Trail

# For each primitive that is singular somewhere, where it has a finite value and a finite derivative.
SINGULAR = {
    **dict.fromkeys(("sqrt", "rsqrt", "log"), "x > 0"),
    **dict.fromkeys(("asin", "acos", "atanh", "erf_inv"), "abs(x) < 1"),
    **dict.fromkeys(("div", "integer_pow", "cbrt"), "x != 0"),
    "pow": "x > 0",
    "log1p": "x > -1",
    "acosh": "x > 1",
}
_SPELLINGS = {"div": "y / x", "pow": "A fractional power of x", "integer_pow": "A negative power of x"}
_SQUARES = ("mul", "square", "integer_pow")
_ARITHMETIC = {"add", "add_any", "sub", "div", "convert_element_type", "reduce_sum", "reduce_prod", "dot_general"}
_ARITHMETIC |= {"cumsum", "cumprod", "conv_general_dilated", "scatter-add", *_SQUARES}
_EXPONENTIALS = {"exp", "exp2", "expm1", "sinh", "cosh"}
_MOVES = {"broadcast_in_dim", "convert_element_type", "reshape", "squeeze", "transpose", "stop_gradient", "max", "abs"}
_MOVES |= {"select_n"}

ARGUMENT = (
    "Mend the data or the step that wrote this array. If the element is padding, replace it before any arithmetic with "
    "jnp.where(is_real, x, 0): masking the result leaves the gradient NaN, and so does multiplying by 0."
)
_EMPTY_SOFTMAX = (
    "Every score in this row of a softmax is -inf, as when a mask hides all of it. Let each row see one element, or "
    "pass the mask as where= to jaxops.softmax or jaxops.log_softmax, or as mask= to jaxops.dot_product_attention. "
    "Those give an empty row a gradient of 0."
)
_NORM = (
    "This is the norm of a vector of zeros, such as padding or a point's distance to itself. Add a small number under "
    "the root, or use jaxops.reduce_norm2, jaxops.l2_normalize or jaxops.pairwise_distances, which are finite there."
)
_SPREAD = (
    "This is the standard deviation of equal values. Add a small number under the root, or use jaxops.reduce_stdev or "
    "jaxops.layer_norm, which are finite there."
)
_EXP = (
    "The exponential overflows above {limit:.4g} in {dtype}. Subtract the maximum first, or stay with logarithms: "
    "jaxops.softmax, jaxops.reduce_logsumexp, jaxops.softplus and jaxops.log_sigmoid do not overflow."
)
_LOG = (
    "If this is a probability that rounded to 0, work from the logits with jaxops.log_softmax, jaxops.cross_entropy or "
    "jaxops.sigmoid_cross_entropy. For p * log(p), use jax.scipy.special.xlogy."
)
_EMPTY_SUM = (
    "Every exponential in this sum is 0. If they underflowed, use jaxops.reduce_logsumexp. If a mask hides the whole "
    "row, leave that row out."
)
_REFUSED = (
    "The op gives NaN on purpose for an input that it cannot take, such as a label beyond the last class. Within "
    "jaxops.checking(), an index out of range raises an error that names it."
)
_EMPTY_MEAN = (
    "This divides by a sum of 0, as in a mean over nothing. Divide by jnp.maximum(count, 1), or pass the mask as "
    "where= to jaxops.reduce_mean or jaxops.softmax."
)
_MASKED = (
    "The gradient meets a factor of 0 here, as it does where a jnp.where or a maximum discards an element, and a 0 "
    "cancels no NaN or infinity. Guard the operand as well as the result: jnp.where(ok, f(jnp.where(ok, x, safe)), 0)."
)
_MULTIPLIED = "Multiplying by 0 does not mask a NaN or an infinity. Select with jnp.where, on the operand too."
_OVERFLOW = "The result is beyond {limit:.5g}, the largest {dtype}. {advice}"
_HALF = (
    "Compute this step in float32 or bfloat16, or scale it down. jaxops.rms_norm, jaxops.layer_norm and "
    "jaxops.dot_product_attention take half precision, and keep their sums in float32."
)
_GATHER = (
    "An index is out of range, and JAX fills its place with NaN. Mend or clip it; a label of padding needs a mask."
)
_TIES = (
    "The derivative of eigenvectors and singular vectors is infinite where two values are equal. For a function of the "
    "whole matrix, use jaxops.matrix_function, jaxops.sqrtm or jaxops.polar, which are finite at ties."
)
_SINGULAR_MATRIX = "The matrix is singular or not positive definite. Add a small multiple of the identity to it."


def is_empty_softmax(hop: Hop) -> bool:
    return hop.step.name == "sub" and hop.operands == (-math.inf, -math.inf)


def remedy_for(hop: Hop, trail: Trail, derivative_of: str | None, within: str | None, in_gradient: bool) -> str | None:
    """The cause's own remedy, and then that for a mask which failed to hide it."""
    name = derivative_of or hop.step.name
    own = _of_cause(hop, trail, name, within or "")
    is_masked = trail.zeroed is not None and (in_gradient or trail.zeroed.step.name == "mul")
    if not is_masked or own in (_NORM, _SPREAD, _EMPTY_SOFTMAX, _TIES):
        return own
    return " ".join(filter(None, (own, _MASKED if in_gradient else _MULTIPLIED)))


def _of_cause(hop: Hop, trail: Trail, name: str, within: str) -> str | None:
    dtype, before = hop.result.dtype, _before(hop)
    is_zero = 0 in hop.operands[-1:] or (hop.step.name == "pow" and hop.operands[0] == 0)
    if trail.turn is not None and is_empty_softmax(trail.turn):
        return _EMPTY_SOFTMAX
    if name in _EXPONENTIALS:
        return _EXP.format(limit=math.log(jnp.finfo(dtype).max), dtype=dtype.name)
    if name in ("eigh", "svd", "eig") and name != hop.step.name:
        return _TIES
    if name in ("cholesky", "triangular_solve", "lu") or "cholesky" in within:
        return _SINGULAR_MATRIX
    if hop.step.name == "gather":
        return _GATHER
    if is_zero and {"sqrt", "rsqrt", "pow"} & {name, *before[:1]}:
        if within.endswith("std") or before[-3:] in (["div", "reduce_sum", x] for x in _SQUARES):
            return _SPREAD
        if within.endswith("norm") or before[-2:] in (["reduce_sum", x] for x in _SQUARES):
            return _NORM
    if is_zero and name == "log":
        return _EMPTY_SUM if before[:2] == ["reduce_sum", "exp"] else _LOG
    if within.startswith("jaxops.") and hop.step.name == "select_n" and cmath.isnan(hop.result):
        return _REFUSED
    if is_zero and name == hop.step.name == "div" and before[:1] == ["reduce_sum"]:
        return _EMPTY_MEAN
    finite = [x for x in hop.operands if x is not None and cmath.isfinite(x)]
    is_arithmetic = hop.step.name in _ARITHMETIC and len(finite) == len(hop.operands)
    if is_arithmetic and not is_zero:
        advice = (
            _HALF if jnp.finfo(dtype).maxexp < jnp.finfo(jnp.float32).maxexp else "See what made the operands grow."
        )
        return _OVERFLOW.format(limit=float(jnp.finfo(dtype).max), dtype=dtype.name, advice=advice)
    if name in SINGULAR:
        return f"{_SPELLINGS.get(name, f'{name}(x)')} and its derivative are finite only where {SINGULAR[name]}."
    return None


def _before(hop: Hop) -> list[str]:
    """The primitives that led to a step's divisor or operand, the nearest first, back to a square."""
    found: list[str] = []
    step = hop.program.maker(hop.step.reads[-1 if hop.step.name == "div" else 0]) if hop.step.reads else None
    while step is not None and step.reads and len(found) < 4 and not {*_SQUARES} & {*found}:
        if step.name not in _MOVES:
            found.append(step.name)
        step = hop.program.maker(step.reads[-1 if step.name == "select_n" else 0])
    return found
