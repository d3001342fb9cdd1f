import jax.numpy as jnp
import numpy as np

from tests.ops.records._record import FLOAT, Record, values


def _real_steps(shape, segment_ids, initial_id):
    """For each sequence, its index, and each real step with whether it opens a document."""
    ids = np.broadcast_to(0 if segment_ids is None else segment_ids, shape)
    firsts = np.broadcast_to(-1 if initial_id is None else initial_id, shape[:-1])
    for row in np.ndindex(shape[:-1]):
        steps, last = [], firsts[row]
        for t in np.flatnonzero(ids[row] >= 0):
            steps.append(((*row, t), last >= 0 and ids[row][t] != last))
            last = ids[row][t]
        yield row, steps


def causal_conv(x, kernel, bias=None, initial=None, segment_ids=None, initial_id=None):
    out, final = np.zeros(x.shape), np.zeros((*x.shape[:-2], len(kernel) - 1, x.shape[-1]))
    for row, steps in _real_steps(x.shape[:-1], segment_ids, initial_id):
        state = final[row] if initial is None else initial[row]
        for at, fresh in steps:
            window = np.concatenate([np.zeros(state.shape) if fresh else state, x[at][None]])
            out[at], state = (window * kernel).sum(0) + (0 if bias is None else bias), window[1:]
        final[row] = state
    return out, final


def selective_scan(x, dt, a, b, c, initial=None, segment_ids=None, initial_id=None):
    out, final = np.zeros(x.shape), np.zeros((*x.shape[:-2], *a.shape))
    for row, steps in _real_steps(x.shape[:-1], segment_ids, initial_id):
        state = final[row] if initial is None else initial[row]
        for at, fresh in steps:
            state = (0 if fresh else np.exp(dt[at][:, None] * a) * state) + np.outer(dt[at] * x[at], b[at])
            out[at] = state @ c[at]
        final[row] = state
    return out, final


def _first(reference):
    return lambda *arrays, **options: reference(*arrays, **options)[0]


def _ids(x, *_):
    """Documents of four steps, in which the second is padding."""
    steps = np.arange(x.shape[-2]) if isinstance(x, np.ndarray) else jnp.arange(x.shape[-2], dtype="int32")
    return (steps // 4 + 1) * (steps % 4 != 1).astype("int32") - 1


def _scan(length):
    x, dt, a = values(4, length, 3) / 2, abs(values(4, length, 3))[::-1] / 8, -abs(values(3, 2))
    return x, dt, a, values(4, length, 2), values(4, length, 2)[::-1] / 2, values(4, 3, 2)


RECORDS = (
    Record(
        "selective_scan",
        _first(selective_scan),
        _scan(5),
        keywords=("initial",),
        output=0,
        dtypes=FLOAT,
        bad=(
            ({0: values(3)}, "x must have rank 2 or more"),
            ({1: values(4, 5, 1)}, r"dt must have shape \(4, 5, 3\)"),
            ({2: values(2, 3)}, r"a must have shape \(3, states\)"),
            ({2: values(3)}, r"a must have shape \(3, states\)"),
            ({3: values(4, 5, 3)}, r"b must have shape \(4, 5, 2\)"),
            ({4: values(5, 2)}, r"c must have shape \(4, 5, 2\)"),
            ({5: values(4, 2, 3)}, r"initial must have shape \(4, 3, 2\)"),
        ),
        edges=tuple(dict(enumerate(_scan(length))) for length in (1, 16, 17)),
        split=(0, 1, 3, 4, 5),
        smooth_at_zero=True,
    ),
    Record(
        "selective_scan",
        _first(selective_scan),
        _scan(5),
        {"segment_ids": _ids},
        label="in documents",
        keywords=("initial",),
        output=0,
        dtypes=FLOAT,
        split=(0, 1, 3, 4, 5),
        smooth_at_zero=True,
    ),
    Record(
        "causal_conv",
        _first(causal_conv),
        (values(4, 5, 6), values(3, 6), values(6), values(4, 2, 6)),
        keywords=("initial",),
        output=0,
        dtypes=FLOAT,
        bad=(
            ({0: values(6)}, "x must have rank 2 or more"),
            ({1: values(3, 5)}, r"kernel must have shape \(taps, 6\)"),
            ({1: values(0, 6)}, "1 or more taps"),
            ({2: values(1)}, r"bias must have shape \(6,\)"),
            ({3: values(4, 3, 6)}, r"initial must have shape \(4, 2, 6\)"),
        ),
        split=(0, 3),
        fixed_sizes=(2, 3),
        smooth_at_zero=True,
    ),
    Record(
        "causal_conv",
        _first(causal_conv),
        (values(4, 5, 6), values(3, 6), values(6), values(4, 2, 6)),
        {"segment_ids": _ids},
        label="in documents",
        keywords=("initial",),
        output=0,
        dtypes=FLOAT,
        bad=(({"segment_ids": np.arange(4)}, "segment_ids must have an id for each of 5 steps"),),
        split=(0, 3),
        fixed_sizes=(2, 3),
        smooth_at_zero=True,
        exempt={"test_no_collective_stands_inside_a_loop": "it has no loop, and its taps cannot grow like its state"},
    ),
)
