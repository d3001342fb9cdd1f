"""Those of libnd4j's gradient ops that are a public `_bp`. The records of the public ops have their references."""

from tests.libnd4j.samples._sample import Sample, normal


def samples():
    x = normal(4, 3, 2)
    for kind in ("sum", "mean", "prod", "max", "min", "norm1", "norm2", "norm_max", "sqnorm", "variance", "stdev"):
        yield Sample(f"reduce_{kind}", [x, [0, -1]], b=[False, True], at=1)
    for kind in ("sum", "mean", "prod", "max", "min"):
        yield Sample(f"segment_{kind}", [x, [0, 0, 2, 2]], of=[0, None])
    for kind in ("sum", "mean", "prod", "max", "min", "sqrt_n"):
        yield Sample(f"unsorted_segment_{kind}", [x, [1, 0, 1, 1]], i=[2], of=[0, None])
    yield Sample("cumsum", [x], i=[1, 1, 0])
    yield Sample("cumprod", [x], i=[1, 0, 0, 2])
    yield Sample("tile", [x], i=[1, 2, 3])
    yield Sample("tile_to_shape", [x[:, :1]], i=[2, 4, 3, 2])
    yield Sample("softmax", [x], i=[1])
    yield Sample("log_softmax", [x], i=[0])
    yield Sample("layer_norm", [x, *normal(2, 3)], i=[1, 2])
