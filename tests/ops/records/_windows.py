"""What the records of the pools and the convolutions share."""

import math

import numpy as np


def each(value, rank):
    return np.broadcast_to(1 if value is None else value, rank).tolist()


def windows(lengths, sizes, strides, padding, dilation):
    """The number of windows along each axis; and each one's position, with its taps inside and their places."""
    strides, dilation, starts = each(strides, len(sizes)), each(dilation, len(sizes)), []
    for axis, (length, size, stride, gap) in enumerate(zip(lengths, sizes, strides, dilation, strict=True)):
        extent = (size - 1) * gap + 1
        needed = max((math.ceil(length / stride) - 1) * stride + extent - length, 0)
        named = {"VALID": (0, 0), "SAME": (needed // 2, needed - needed // 2)}
        low, high = named[padding] if isinstance(padding, str) else padding[axis]
        starts.append(range(-low, length + high - extent + 1, stride))

    def inside(position):
        corner = [own[i] for own, i in zip(starts, position, strict=True)]
        places = ((tap, np.multiply(tap, dilation) + corner) for tap in np.ndindex(*sizes))
        return [(tap, tuple(place)) for tap, place in places if ((place >= 0) & (place < lengths)).all()]

    shape = tuple(map(len, starts))
    return shape, [(position, inside(position)) for position in np.ndindex(shape)]
