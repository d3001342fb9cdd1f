from tests.ops.records._record import values
from tests.ops.records._slices import reduction


def _position(name, find, **options):
    empty = ({0: values(4, 0, 3)}, "axis of size 0")
    return reduction(name, lambda v: find(v, 0), options=options, bad=(empty,), result=int)


RECORDS = (
    _position("argmax", lambda x, axis: x.argmax(axis)),
    _position("argmin", lambda x, axis: x.argmin(axis), axis=1),
    _position("argamax", lambda x, axis: abs(x).argmax(axis), axis=1),
    _position("argamin", lambda x, axis: abs(x).argmin(axis)),
)
