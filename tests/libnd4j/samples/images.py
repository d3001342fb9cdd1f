"""Resizing, beside SciPy's interpolation and Pillow's filters."""

from functools import partial

import numpy as np
from PIL import Image
from scipy import ndimage

from tests.libnd4j.samples._sample import Sample, normal


def at_places(rows, columns, order, x, *_):
    grid = np.meshgrid(*map(np.arange, x.shape[:-3]), rows, columns, np.arange(x.shape[-1]), indexing="ij")
    return ndimage.map_coordinates(x, grid, order=order, mode="nearest")


def by_pillow(method, x, size):
    return np.asarray(Image.fromarray(np.float32(x[..., 0])).resize(tuple(size[::-1]), method))[..., None]


def by_area(x, *_):
    """To 3 x 6, through a multiple of both sizes."""
    return x.repeat(3, -3).repeat(6, -2).reshape(len(x), 3, 5, 6, 4, -1).mean((2, 4))


def by_kernel(kernel, x, size):
    def matrix(old, new):
        weights = kernel(abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new))
        return weights / weights.sum(1, keepdims=True)

    return np.einsum("ij,kl,jlc->ikc", matrix(x.shape[0], size[0]), matrix(x.shape[1], size[1]), x)


def mitchell(d, b=1 / 3, c=1 / 3):
    near = (12 - 9 * b - 6 * c) * d**3 + (12 * b + 6 * c - 18) * d**2 + 6 - 2 * b
    far = (-b - 6 * c) * d**3 + (6 * b + 30 * c) * d**2 - (12 * b + 48 * c) * d + 8 * b + 24 * c
    return np.select([d < 1, d < 2], [near, far]) / 6


def doubled_by_keys(x, *_):
    """Every other row, between the old ones and with clamped edges."""
    padded = np.pad(x, [(0, 0), (1, 2), (0, 0), (0, 0)], "edge")
    between = sum(w * padded[:, k : k + 5] for k, w in enumerate(np.array([-3, 19, 19, -3]) / 32))
    return np.stack([x, between], 2).reshape(2, 10, 4, 3)


def crops(order, x, boxes, indices, size):
    def crop(box, image):
        rows, columns = (np.linspace(box[k], box[k + 2], size[k]) * (x.shape[1 + k] - 1) for k in (0, 1))
        return np.where((rows > 4)[:, None, None], 7, at_places(rows, columns, order, x[image]))

    return np.array([*map(crop, boxes, indices)])


def samples():
    x, gray, volume = normal(2, 5, 4, 3), normal(9, 5, 1), normal(2, 3, 1, 2, 2)
    plain = np.arange(3) * 5 / 3, np.arange(7) * 4 / 7
    aligned, half = (np.linspace(0, 4, 3), np.linspace(0, 3, 8)), (plain[0] + 1 / 3, plain[1] - 3 / 14)
    yield Sample("upsampling2d", [x], lambda x: x.repeat(2, 1).repeat(3, 2), [2, 3], bp_i=[])
    yield Sample("upsampling3d", [volume], lambda x: x.repeat(2, 2).repeat(3, 4), [2, 1, 3, 1], bp_i=[1])
    yield Sample("resize_bilinear", [x], partial(at_places, *plain, 1), [3, 7])
    yield Sample("resize_bilinear", [x[0], [3, 7]], partial(at_places, *half, 1), b=[False, True])
    yield Sample("resize_nearest_neighbor", [x], partial(at_places, *map(np.floor, plain), 0), [3, 7])
    yield Sample("resize_nearest_neighbor", [x], partial(at_places, *aligned, 0), [3, 8], b=[True])
    yield Sample("resize_bicubic", [x, [10, 4]], doubled_by_keys)
    yield Sample("resize_area", [x], by_area, [3, 6])
    yield Sample("resize_images", [x, [3, 6], 3], by_area)
    yield Sample("resize_images", [x], partial(at_places, aligned[0], [0, 1.5, 3], 1), [3, 9, 0], b=[True, True])
    yield Sample("image_resize", [x, [3, 7]], partial(at_places, *half, 1))
    yield Sample("image_resize", [x, [3, 6]], by_area, [3])
    for number, method in ((0, Image.BILINEAR), (2, Image.BICUBIC), (5, Image.LANCZOS)):
        yield Sample("image_resize", [gray, [4, 7]], partial(by_pillow, method), [number], b=[0, 1], tolerance=1e-5)
    for number, kernel in (
        (4, lambda d: (d < 1.5) * np.exp(-((d / 0.5) ** 2) / 2)),
        (6, lambda d: (d < 5) * np.sinc(d) * np.sinc(d / 5)),
        (7, mitchell),
    ):
        yield Sample("image_resize", [gray, [4, 7]], partial(by_kernel, kernel), [number])
    boxes = [[0.11, 0.93, 0.82, 0.21], [0.43, 0.05, 1.3, 0.77]]
    for order in (1, 0):
        yield Sample("crop_and_resize", [x, boxes, [1, 0], [3, 4]], partial(crops, order), [1 - order], [7])
