import numpy as np
from scipy import special

from tests.ops.records._record import FLOAT, Record, values
from tests.ops.records.loss import LABELLED


def linear_log_probs(x, w, labels, bias=0, temperature=1.0, logit_cap=None, transposed=False):
    """All four results, one row at a time."""
    named = labels if labels.ndim == x.ndim else labels[..., None]
    log_probs, (entropy, total, best) = np.zeros(named.shape), np.zeros((3, *x.shape[:-1]))
    for i in np.ndindex(x.shape[:-1]):
        if (named[i] >= 0).any():
            logits = x[i] @ (w.T if transposed else w) + bias
            capped = logit_cap * np.tanh(logits / logit_cap) if logit_cap else logits
            logits = np.where(logits == -np.inf, logits, capped) / temperature
            log_probs[i] = np.where(named[i] >= 0, special.log_softmax(logits)[np.maximum(named[i], 0)], 0)
            entropy[i], total[i] = special.entr(special.softmax(logits)).sum(), special.logsumexp(logits)
            best[i] = logits.argmax()
    return log_probs.reshape(labels.shape), entropy, total, best


_LABELS = np.array([2, -100, 0, -1])

RECORDS = (
    Record(
        "linear_log_probs",
        lambda *arrays, **options: linear_log_probs(*arrays, **options)[0],
        (values(4, 2), values(2, 3), _LABELS, values(3)),
        {"temperature": 1.5, "logit_cap": 3.0},
        keywords=("bias",),
        output=0,
        dtypes=FLOAT,
        widens=True,
        bad=(
            ({1: values(3, 2)}, r"w must have shape \(2, classes\)"),
            ({2: _LABELS[:3]}, r"labels must have shape \(4,\) or one more axis"),
            ({2: np.zeros((4, 2, 2), int)}, "labels must have shape"),
            ({3: values(2)}, "bias must have shape"),
            ({"temperature": 0}, "temperature must be finite and above 0"),
        ),
        split=(0, 2),
        smooth_at_zero=True,
        exempt=LABELLED,
    ),
)
