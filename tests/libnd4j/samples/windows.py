"""Convolutions, pools and patches. The references loop over every window, with the channels last."""

import math
from functools import partial

import numpy as np

from tests.libnd4j.samples._sample import Sample, normal


def taps(lengths, block):
    """The sizes of the result, and (result, tap, input) for each tap that lies inside the input."""
    *numbers, mode = block
    sizes, strides, pads, dilation = np.reshape(numbers, (4, -1))
    extents, lengths = (sizes - 1) * dilation + 1, np.array(lengths)
    outputs = -(-lengths // strides) if mode else (lengths + 2 * pads - extents) // strides + 1
    lows = (pads, np.maximum((outputs - 1) * strides + extents - lengths, 0) // 2, extents - 1)[mode]
    every = ((o, k, o * strides + k * dilation - lows) for o in np.ndindex(*outputs) for k in np.ndindex(*sizes))
    return outputs, [(o, k, tuple(at)) for o, k, at in every if (at >= 0).all() and (at < lengths).all()]


def convolve(block, x, w, bias=0, product=np.matmul):
    outputs, found = taps(x.shape[1:-1], block)
    y = np.zeros((len(x), *outputs, product(x[:, *found[0][2]], w[found[0][1]]).shape[-1]))
    for o, k, at in found:
        y[:, *o] += product(x[:, *at], w[k])
    return y + bias


def depthwise(block, x, w, bias=0):
    return convolve(block, x, w, bias, lambda x, w: (x[..., None] * w).reshape(len(x), -1))


def spread(block, lengths, y, w, bias=0):
    x = np.zeros((len(y), *lengths, w.shape[-2]))
    for o, k, at in taps(lengths, block)[1]:
        x[:, *at] += y[:, *o] @ w[k].T
    return x + bias


def pool(block, how, x):
    outputs, found = taps(x.shape[1:-1], block)
    results = [how(np.array([x[:, *at] for of, _, at in found if of == o]), 0) for o in np.ndindex(*outputs)]
    return np.stack(results, 1).reshape(len(x), *outputs, -1)


def patches(block, fill, x):
    outputs, found = taps(x.shape[1:-1], block)
    y = np.full((len(x), *outputs, *block[:2], x.shape[-1]), float(fill))
    for o, k, at in found:
        y[:, *o, *k] = x[:, *at]
    return y


def first(x):
    return np.moveaxis(x, -1, 1)


def in_layout(name, reference, x, weights=(), block=(), last=0, form=0, **fields):
    """A sample from arrays with the channels last and weights in format 0."""
    turned = [(w, np.moveaxis(w, (-1, -2), (0, 1)), np.moveaxis(w, -1, 0))[form] if w.ndim > 1 else w for w in weights]
    y = reference(x, *weights)
    return Sample(
        name, [x if last else first(x), *turned], lambda *_: y if last else first(y), [*block, last, form], **fields
    )


PADDED, SAME = [3, 2, 2, 1, 1, 0, 1, 2, 0], [2, 3, 3, 2, 9, 9, 2, 1, 1]
PADDED_3D, SAME_3D = [2, 1, 2, 2, 1, 1, 1, 0, 0, 2, 1, 1, 0], [3, 2, 1, 2, 1, 3, 0, 0, 0, 1, 2, 1, 1]


def samples():
    for name, block, last, form in (
        ("conv1d", [3, 2, 0, 2, 2], 1, 2),
        ("conv2d", PADDED, 0, 1),
        ("conv2d", SAME, 1, 0),
        ("conv3dnew", SAME_3D, 0, 2),
    ):
        rank = len(block) // 4
        x, weights = normal(2, *(5, 6, 4)[:rank], 3), [normal(*block[:rank], 3, 4), normal(4)]
        yield in_layout(name, partial(convolve, block), x, weights, block, last, form)
    for name, block, lengths, last, form in (
        ("deconv2d", PADDED, (5, 6), 0, 1),
        ("deconv2d", SAME, (9, 8), 1, 2),
        ("deconv3d", PADDED_3D, (5, 4, 3), 1, 0),
        ("deconv3d", SAME_3D, (6, 4, 6), 0, 1),
    ):
        x, weights = normal(2, *taps(lengths, block)[0], 3), [normal(*block[: len(lengths)], 2, 3), normal(2)]
        yield in_layout(name, partial(spread, block, lengths), x, weights, block, last, form)

    x, w, point = normal(2, 6, 5, 2), normal(3, 2, 2, 3), normal(1, 1, 6, 4)
    yield in_layout("depthwise_conv2d", partial(depthwise, PADDED), x, [w, normal(6)], PADDED, form=2)
    yield in_layout("sconv2d", partial(depthwise, PADDED), x, [w, normal(6)], PADDED, last=1, at=1)
    yield in_layout(
        "sconv2d", lambda x, w, p, b: depthwise(PADDED, x, w) @ p[0, 0] + b, x, [w, point, normal(4)], PADDED, at=1
    )
    yield in_layout("pointwise_conv2d", lambda x, p, b: x @ p[0, 0] + b, normal(2, 3, 2, 6), [point, normal(4)], form=1)
    y = normal(2, 3, 3, 3)
    yield Sample("deconv2d_tf", [x.shape, w, y], lambda _, w, y: spread(PADDED, (6, 5), y, w), [*PADDED, 1])
    yield Sample(
        "conv2d_input_bp", [first(x).shape, w, first(y)], lambda *_: first(spread(PADDED, (6, 5), y, w)), PADDED
    )

    for name, block, extra, how, last in (
        ("maxpool2d", PADDED, 7, np.max, 0),
        ("maxpool3dnew", SAME_3D, 0, np.max, 1),
        ("avgpool2d", SAME, 0, np.mean, 1),
        ("avgpool2d", PADDED, 2, np.sum, 0),
        ("avgpool3dnew", PADDED_3D, 1, lambda v, axis: v.sum(axis) / math.prod(PADDED_3D[:3]), 0),
        ("pnormpool2d", SAME, 3, lambda v, axis: np.linalg.norm(v, 3, axis), 0),
    ):
        images = normal(2, *(5, 6, 4)[: len(block) // 4], 3)
        yield in_layout(name, partial(pool, block, how), images, block=[*block, extra], last=last)
    largest = first(pool(PADDED, np.max, x))
    places = np.argmax(largest[..., None] == first(x).reshape(2, 1, 1, 1, -1), -1)
    yield Sample("max_pool_with_argmax", [first(x)], lambda _: [largest, places], PADDED)

    columns = patches(PADDED, 0, x).transpose(0, 5, 3, 4, 1, 2)
    counts = spread(PADDED, (6, 5), np.ones((1, 3, 3, 1)), np.ones((3, 2, 1, 1)))
    yield Sample("im2col", [first(x)], lambda _: patches(SAME, 7, x).transpose(0, 5, 3, 4, 1, 2), SAME, [7])
    yield Sample("col2im", [columns], lambda _: first(x * counts), [2, 1, 1, 0, 6, 5, 1, 2, 0])
    yield Sample(
        "extract_image_patches", [x], lambda x: patches(SAME, 0, x).reshape(2, 2, 3, -1), [2, 3, 3, 2, 2, 1, 1]
    )
    yield Sample(
        "dilation2d",
        [x, normal(2, 3, 2), [1, 2, 1, 1], [1, 3, 2, 1]],
        lambda x, w, *_: (patches(SAME, -np.inf, x) + w).max((3, 4)),
        [1],
    )
