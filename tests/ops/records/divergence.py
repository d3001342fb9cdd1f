import numpy as np
from scipy import special

from tests.ops.records._record import FLOAT, Record, values


def linear_divergence(x, w, teacher_x, teacher_w, where=True, kind="kl", temperature=1.0, reduce=None):
    q, p = (special.softmax(logits / temperature, -1) for logits in (x @ w, teacher_x @ teacher_w))
    pairs = {"kl": [(p, q)], "reverse_kl": [(q, p)], "js": [(p, (p + q) / 2), (q, (p + q) / 2)]}[kind]
    rows = np.mean([special.rel_entr(*pair).sum(-1) for pair in pairs], 0)
    present = np.broadcast_to(where, rows.shape)
    return np.where(present, rows, 0) if reduce is None else np.asarray(getattr(rows[present], reduce)())


RECORDS = (
    Record(
        "linear_divergence",
        linear_divergence,
        (values(4, 2), values(2, 3) / 2, values(4, 5), values(5, 3) / 4, np.array([1, 0, 1, 1], bool)),
        {"temperature": 1.5},
        keywords=("where",),
        dtypes=FLOAT,
        widens=True,
        bad=(
            ({1: values(3, 2)}, r"w must have shape \(2, classes\)"),
            ({"transposed": (False, True)}, r"teacher_w must have shape \(classes, 5\) for teacher_x's"),
            ({3: values(5, 4)}, "teacher_w must have the 3 classes of w"),
            ({2: values(3, 5)}, r"teacher_x must have shape \(4, 5\)"),
            ({4: np.ones(3, bool)}, "where must broadcast"),
            ({"kind": "forward"}, "kind must be one of"),
            ({"reduce": "max"}, "reduce must be one of"),
            ({"temperature": -1.0}, "temperature must be finite and above 0"),
        ),
        split=(0, 2, 4),
        smooth_at_zero=True,
    ),
)
