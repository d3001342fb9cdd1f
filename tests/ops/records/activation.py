from functools import partial

import numpy as np
from scipy import special

from tests.ops.records._record import FLOAT, Record, values


def _gelu(x, approximate=True):
    if not approximate:
        return x * special.ndtr(x)
    return x * special.expit(2 * np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))


def _activation(name, reference, **fields):
    return Record(name, reference, (values(4, 2),), dtypes=FLOAT, smooth_at_zero=True, **fields)


_ALWAYS_STRONG = {"test_a_result_is_weakly_typed_where_that_of_plain_jax_is": "jax.nn.gelu alone loses a weak type"}
_softplus = partial(np.logaddexp, 0)

RECORDS = (
    _activation("gelu", _gelu, exempt=_ALWAYS_STRONG),
    _activation("silu", lambda x: x * special.expit(x)),
    _activation("softplus", _softplus),
    _activation("log_sigmoid", special.log_expit),
    _activation("mish", lambda x: x * np.tanh(_softplus(x))),
)
