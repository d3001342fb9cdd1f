import numpy as np

from tests.ops.records._record import FLOAT, Record, values


def rope(x, positions, frequencies=None, base=10000.0, interleaved=False):
    """Each pair is a complex number."""
    if frequencies is None:
        frequencies = base ** -np.linspace(0, 1, x.shape[-1] // 2, endpoint=False)
    i, out = np.arange(len(frequencies)), np.array(x, np.float64)
    first, second = (2 * i, 2 * i + 1) if interleaved else (i, i + len(i))
    angles = np.float64(positions)[..., None, None] * np.float64(frequencies)
    turned = (out[..., first] + 1j * out[..., second]) * np.exp(1j * angles)
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


RECORDS = (
    Record(
        "rope",
        rope,
        (values(4, 3, 2, 6), np.array([[0, 1, 2], [5, 0, -3], [7, 8, 9], [0, 0, 40]])),
        {"base": 100.0},
        dtypes=FLOAT,
        bad=(
            ({0: values(3, 6)}, "x must have rank 3 or more"),
            ({0: values(4, 3, 2, 5)}, "even number of features"),
            ({1: np.arange(4)}, r"positions must broadcast to shape \(4, 3\)"),
            ({"base": 0}, "base must be above 0"),
            ({"frequencies": np.ones(4)}, "frequencies must be a vector of at most 3"),
            ({"frequencies": np.ones((1, 3))}, "frequencies must be a vector"),
            ({"frequencies": [1.0, np.nan]}, "frequencies must be finite"),
        ),
        split=(0, 1),
        fixed_sizes=(6,),
        smooth_at_zero=True,
    ),
)
