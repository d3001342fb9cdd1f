from functools import partial

import numpy as np
from scipy import special

from tests.ops.records._record import FLOAT, Record, values


def cross_entropy(logits, labels, label_smoothing=0.0, where=True):
    """One row at a time, which reads only the classes that are present."""
    where, out = np.broadcast_to(where, logits.shape), np.zeros(logits.shape[:-1])
    for i in np.ndindex(out.shape):
        target = (labels[i] if labels.dtype.kind == "f" else np.arange(logits.shape[-1]) == labels[i])[where[i]]
        if len(target) and labels.dtype.kind != "f" and labels[i] >= logits.shape[-1]:
            out[i] = np.nan
        elif len(target) and (labels.dtype.kind == "f" or target.any()):
            target = target * (1 - label_smoothing) + label_smoothing / len(target)
            out[i] = -target @ special.log_softmax(logits[i][where[i]])
    return out


def linear_cross_entropy(x, w, labels, bias=0, label_smoothing=0.0, logit_cap=None, transposed=False):
    logits = x @ (w.T if transposed else w) + bias
    return cross_entropy(logit_cap * np.tanh(logits / logit_cap) if logit_cap else logits, labels, label_smoothing)


def _sigmoid(logits, labels):
    return -labels * special.log_expit(logits) - (1 - labels) * special.log_expit(-logits)


_record = partial(Record, dtypes=FLOAT, smooth_at_zero=True)
_LABELS = np.array([2, -100, 0, -1])
LABELLED = {"test_padding_raises_when_indices_are_checked": "a negative label is padding on purpose"}
_NO_INDICES = dict.fromkeys(["test_float_indices_are_refused"], "float labels are probabilities")

RECORDS = (
    _record(
        "cross_entropy",
        cross_entropy,
        (values(4, 3), _LABELS),
        {"label_smoothing": 0.25},
        bad=(
            ({1: np.zeros((4, 3), int)}, r"labels must have shape \(4,\)"),
            ({1: np.zeros(4)}, r"labels must have shape \(4, 3\)"),
            ({0: values(4, 0)}, "1 or more classes"),
            ({"where": np.ones(4, bool)}, "where must broadcast"),
            ({"label_smoothing": -0.1}, "label_smoothing must be from 0 to 1"),
        ),
        split=(0, 1),
        exempt=_NO_INDICES | LABELLED,
    ),
    _record(
        "cross_entropy",
        cross_entropy,
        (*values(2, 4, 3) / [[[1]], [[4]]], np.array([[1, 1, 1], [1, 0, 1], [0, 0, 0], [0, 1, 1]], bool)),
        {"label_smoothing": 0.25},
        label="of probabilities",
        keywords=("where",),
        split=(0, 1, 2),
        exempt=_NO_INDICES | {"test_padding_raises_when_indices_are_checked": "it has no indices"},
    ),
    _record(
        "sigmoid_cross_entropy",
        _sigmoid,
        (values(4, 2), abs(values(2)) / 2),
        bad=(({0: values(4, 1)}, "labels must broadcast"),),
    ),
    _record(
        "linear_cross_entropy",
        linear_cross_entropy,
        (values(4, 2), values(2, 3), _LABELS, values(3)),
        {"label_smoothing": 0.25, "logit_cap": 3.0},
        keywords=("bias",),
        widens=True,
        bad=(
            ({1: values(3, 2)}, r"w must have shape \(2, classes\)"),
            ({"transposed": True}, r"w must have shape \(classes, 2\)"),
            ({2: _LABELS[:3]}, "labels must have shape"),
            ({3: values(2)}, "bias must have shape"),
            ({"weights": values(3)}, "weights must have shape"),
            ({"reduce": "max"}, "reduce must be one of"),
            ({"z_loss": -1}, "z_loss must be finite and 0 or more"),
            ({"precision": "exact"}, "precision must be one that"),
            ({"logit_cap": -1}, "logit_cap must be finite and above 0"),
        ),
        split=(0, 2),
        exempt=LABELLED,
    ),
)
