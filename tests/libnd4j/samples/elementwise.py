import functools

import numpy as np
from scipy import special

from tests.libnd4j.samples._sample import Sample, normal, sigmoid, uniform

BINARY = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "realdiv": np.divide,
    "reversesubtract": lambda x, y: y - x,
    "reversedivide": lambda x, y: y / x,
    "squaredsubtract": lambda x, y: (x - y) ** 2,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "mod": np.mod,
    "floormod": np.mod,
    "reversemod": lambda x, y: np.mod(y, x),
    "floordiv": np.floor_divide,
    "assign": lambda x, y: y + 0 * x,
    "truncatediv": lambda x, y: np.trunc(x / y),
    "divide_no_nan": np.divide,
    "tf_atan2": np.arctan2,
    "equals": np.equal,
    "not_equals": np.not_equal,
    **{name: getattr(np, name) for name in ("less", "less_equal", "greater", "greater_equal")},
}


def rational_tanh(x):
    u = 2 * x / 3
    return 1.7159 * np.sign(u) * (1 - 1 / (1 + abs(u) + u**2 + 1.41645 * u**4))


# With their targs.
UNARY = {
    "identity": (lambda x: x,),
    "cube": (lambda x: x**3,),
    "sigmoid": (sigmoid,),
    "tanh": (np.tanh,),
    "softplus": (lambda x: np.logaddexp(x, 0),),
    "softsign": (lambda x: x / (1 + abs(x)),),
    "relu": (lambda x: np.maximum(x, 0.5), 0.5),
    "relu6": (lambda x: np.clip(x, -1, 6), -1),
    "lrelu": (lambda x: np.maximum(x, 0.01 * x),),
    "elu": (lambda x: np.where(x < 0, 0.5 * np.expm1(x), x), 0.5),
    "selu": (lambda x: np.where(x < 0, 1.7580993408473766 * np.expm1(x), 1.0507009873554805 * x),),
    "thresholdedrelu": (lambda x: x * (x > 2), 2),
    "hardsigmoid": (lambda x: np.clip(0.2 * x + 0.5, 0, 1),),
    "hardtanh": (lambda x: np.clip(x, -1, 1),),
    "rectifiedtanh": (lambda x: np.maximum(np.tanh(x), 0),),
    "rationaltanh": (rational_tanh,),
    "crelu": (lambda x: np.hstack([x, -x]).clip(0),),
    "square": (np.square,),
    "Floor": (np.floor,),
    "rint": (np.rint,),
    "lgamma": (special.gammaln,),
    "digamma": (special.digamma,),
    "clipbyvalue": (lambda x: np.clip(x, -1, 2), -1, 2),
    "l2_loss": (lambda x: (x**2).sum() / 2,),
}


def samples():
    for name, reference in BINARY.items():
        yield Sample(name, [normal(2, 1, 3), normal(4, 1)], reference)
    for name, (reference, *targs) in UNARY.items():
        yield Sample(name, [np.linspace(-7.32, 7.9, 20).reshape(4, 5)], reference, t=targs)
    yield Sample("Pow", [3 * uniform(2, 1), normal(3)], np.power)
    yield Sample("axpy", [normal(3), normal(3)], lambda x, y: 2 * x + y, t=[2])
    yield Sample("select", [[True, False], normal(2, 2), normal(2, 2)], lambda _, x, y: np.stack([x[0], y[1]]))
    yield Sample("prelu", [normal(3, 2, 4), normal(2)], lambda x, a: np.where(x < 0, a[:, None] * x, x), i=[0])
    for name, how in (("mergeadd", np.sum), ("mergeavg", np.mean), ("mergemax", np.max), ("mergemaxindex", np.argmax)):
        yield Sample(name, list(normal(3, 2, 4)), functools.partial(lambda how, *xs: how(xs, 0), how))
    yield Sample("dropout", [normal(4, 5), [4, 1]], i=[3], t=[0.5], at=1)
    yield Sample("alpha_dropout", [normal(4, 5)], i=[3], t=[0.5, 2, 1, -1])
    yield Sample("igamma", [5 * uniform(3), 5 * uniform(2, 1)], special.gammainc)
    yield Sample("igammac", [5 * uniform(3), 5 * uniform(2, 1)], special.gammaincc)
    yield Sample("betainc", [[0.3, 2.0, 40, 90], [0.6, 7.0, 3, 95], [0.2, 0.7, 0.9, 0.49]], special.betainc)
    yield Sample("zeta", [1 + 3 * uniform(3), 3 * uniform(3)], special.zeta)
    yield Sample("polygamma", [[0, 1, 3], 3 * uniform(3)], special.polygamma)
