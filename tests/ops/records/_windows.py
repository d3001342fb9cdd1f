"""What the records of the pools and the convolutions share."""

import math

import numpy as np

from tests.ops.records._record import normal

CHANNELS = 64  # of the images that are timed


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


def images(rng, elements, channels=CHANNELS):
    side = 2 * max(math.isqrt(elements // (64 * CHANNELS)), 2)
    return normal(rng, min(elements // (CHANNELS * side**2), 16), side, side, channels)


def channels_first(function, x, *more, **options):
    """Call one of PyTorch's functions on a view, which keeps the channels last in memory."""
    return function(x.permute(0, 3, 1, 2), *more, **options).permute(0, 2, 3, 1)
