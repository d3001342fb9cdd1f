import numpy as np

from tests.libnd4j.samples._sample import Sample, normal


def in_blocks(x, axis):
    return np.concatenate([x[:, i::2, j::2] for i, j in np.ndindex(2, 2)], axis)


def reversed_starts(x, lengths):
    y = x.copy()
    for row, length in enumerate(lengths):
        y[row, :, :length] = x[row, :, :length][:, ::-1]
    return y


def samples():
    x, y, image = normal(2, 3, 4), normal(2, 3, 4), normal(2, 4, 6, 3)
    yield Sample("reshape", [x], lambda x: x.reshape(4, 6), [-102, 4, -1])
    yield Sample("permute", [x, [1, -1, 0]], lambda x, _: x.transpose(1, 2, 0))
    yield Sample("transpose", [x], np.transpose)
    yield Sample("squeeze", [x[:1, :1]], lambda x: x[:, 0], [1, 2])
    yield Sample("expand_dims", [x], lambda x: x[..., None], [-1])
    yield Sample("flatten", [x, y[0]], lambda x, y: np.r_[x.ravel("F"), y.ravel("F")], [102])
    yield Sample("reverse", [x, [0, -1]], lambda x, _: x[::-1, :, ::-1])
    yield Sample("reverse_sequence", [x, [3, 4]], reversed_starts, [2, 0])
    yield Sample("roll", [x, [-1, 7], [1, 2]], lambda x, *_: np.roll(x, (-1, 7), (1, 2)))
    yield Sample("roll", [x], lambda x: np.roll(x, -5), [-5])
    yield Sample("space_to_depth", [image], lambda x: in_blocks(x, -1), [2, 1])
    yield Sample(
        "depth_to_space", [np.moveaxis(in_blocks(image, -1), -1, 1)], lambda _: np.moveaxis(image, -1, 1), [2, 0]
    )
    margins = [[1, 1], [0, 2]]
    batch = in_blocks(np.pad(image, [(0, 0), *margins, (0, 0)]), 0)
    yield Sample("space_to_batch", [image, margins], lambda *_: batch, [2])
    yield Sample("batch_to_space", [batch, margins], lambda *_: image, [2])
    thirds = np.concatenate([np.pad(image, [(0, 0), (2, 0), (0, 0), (0, 0)])[:, i::3] for i in range(3)])
    yield Sample("space_to_batch_nd", [image, [3], [[2, 0]]], lambda *_: thirds)
    yield Sample("batch_to_space_nd", [thirds, [3], [[2, 0]]], lambda *_: image)

    yield Sample("slice", [x, [1, 0, 1], [1, 2, -1]], lambda x, *_: x[1:, :2, 1:])
    yield Sample(
        "strided_slice",
        [image, [-1, 0, 0, 4, 1], [0, 0, 0, 0, 2], [1, 1, 1, -2, 1]],
        lambda x, *_: x[-1, None, ..., 4::-2, :2],
        [16, 4, 8, 2, 1],
        at=1,
    )
    yield Sample("concat", [x, y[:, :1], -2], lambda x, y, _: np.hstack([x, y]), b=[True], at=2)
    yield Sample("concat", [1.0, np.zeros((0, 2)), x[0, 0]], lambda a, _, c: np.r_[a, c], [0])
    yield Sample("stack", [x, y], lambda *xs: np.stack(xs, -2), [-2])
    yield Sample("parallel_stack", [x, y], lambda *xs: np.stack(xs), [1])
    yield Sample("unstack", [x], lambda x: list(x.swapaxes(0, 1)), [1])
    yield Sample("split", [2, x], lambda _, x: np.split(x, 2, 2), [2])
    yield Sample("split_v", [x, [1, -1, 0], 2], lambda x, *_: np.split(x, [1, 4], 2))
    yield Sample("pad", [x[0], margins, 7.0], lambda x, widths, value: np.pad(x, widths, constant_values=value), [0])
    yield Sample("pad", [x[0], margins], lambda x, widths: np.pad(x, widths, "reflect"), [1])
    yield Sample("mirror_pad", [x[0], margins], lambda x, widths: np.pad(x, widths, "symmetric"), [1])

    ids = np.array([[2, 0, 2], [0, 0, 2]])
    yield Sample("dynamic_partition", [x, ids], lambda x, ids: [x[ids == k] for k in range(3)], [3], of=[0, None])
    yield Sample(
        "dynamic_stitch", [[3, 0, 1], 3, x[0], y[0, 0]], lambda i, j, x, y: np.stack([x[1], x[2], np.zeros(4), y])
    )
    yield Sample("embedding_lookup", [x[0], ids], lambda x, ids: x[ids], [0])
    yield Sample("embedding_lookup", [*x, [[1, 0, 1]]], lambda *_: x[[1, 0, 1]], [0])
    yield Sample("onehot", [[2, -1, 0], 3, 5.0, 7.0], lambda ids, *_: np.where(np.c_[:3] == ids, 5, 7), [0])
