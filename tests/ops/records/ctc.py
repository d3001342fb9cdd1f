import numpy as np
from scipy import special

from tests.ops.records._record import FLOAT, Record, values
from tests.ops.records.loss import LABELLED


def paths(logarithms, labels, blank):
    """The logarithm of the weight of all the paths into each state, for each frame; and the class of each state."""
    states = np.insert(labels, np.arange(len(labels) + 1), blank)
    skips = (np.arange(len(states)) % 2 == 1) & (states != np.roll(states, 2))
    rows = [np.where(np.arange(len(states)) == 0, 0.0, -np.inf)]
    for frame in logarithms:
        before = np.concatenate([[-np.inf] * 2, rows[-1]])
        rows.append(
            np.logaddexp.reduce([before[2:], before[1:-1], np.where(skips, before[:-2], -np.inf)]) + frame[states]
        )
    return np.array(rows), states


def ctc_loss(logits, logit_paddings, labels, label_paddings, blank_id=0):
    def one(logits, frame_paddings, labels, paddings):
        labels = labels[~paddings & (labels >= 0)]
        if ((labels >= logits.shape[1]) | (labels == blank_id)).any():
            return np.nan
        logits = logits[~frame_paddings]
        rows, _ = paths(special.log_softmax(logits, 1) if len(logits) else logits, labels, blank_id)
        return -np.logaddexp.reduce(rows[-1, -2:])

    return np.array([one(*example) for example in zip(logits, logit_paddings, labels, label_paddings, strict=True)])


_FRAMES = np.array([[0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]], bool)
_LABELS, _PADDINGS = np.array([[0, 0], [2, 0], [-7, 2], [2, 0]]), np.array([[0, 0], [0, 0], [0, 0], [1, 1]], bool)

RECORDS = (
    Record(
        "ctc_loss",
        ctc_loss,
        (values(4, 3, 3), _FRAMES, _LABELS, _PADDINGS),
        {"blank_id": 1},
        dtypes=FLOAT,
        widens=True,
        smooth_at_zero=True,
        bad=(
            ({0: values(4, 3)}, "logits must have shape"),
            ({1: _FRAMES[:, :2]}, "logit_paddings must have shape"),
            ({2: _LABELS[:3]}, "labels must have shape"),
            ({3: _FRAMES}, "label_paddings must have shape"),
            ({"blank_id": 3}, "blank_id must be one of the 3 classes"),
        ),
        split=(0, 1, 2, 3),
        fixed_sizes=(3,),
        exempt=LABELLED,
    ),
)
