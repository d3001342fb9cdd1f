"""Recurrent layers and attention. The references take one sequence and one step at a time."""

from functools import partial

import numpy as np
from scipy.special import softmax

from tests.libnd4j.samples._sample import Sample, normal, sigmoid

TIME, BATCH, INPUTS, UNITS = 5, 4, 2, 3
LENGTHS = [5, 0, 2, 4]
# By number, each with the targs that it takes.
ACTIVATIONS = [
    (np.tanh,),
    (lambda x: x.clip(0),),
    (sigmoid,),
    (lambda x: 0.3 * x + 0.2, 0.3, 0.2),
    (lambda x: np.maximum(x, 0.4 * x), 0.4),
    (lambda x: x * (x > -0.5), -0.5),
    (lambda x: 0.6 * np.tanh(0.7 * x), 0.6, 0.7),
    (lambda x: (0.2 * x + 0.5).clip(0, 1),),
    (lambda x: np.where(x > 0, x, 0.8 * np.expm1(x)), 0.8),
    (lambda x: x / (1 + abs(x)),),
    (lambda x: np.logaddexp(0, x),),
]


def lstm_step(sums, c, peepholes, acts=(2, 0, 0), bound=0.9, forget=0.0):
    gate, cell, out = (ACTIVATIONS[k][0] for k in acts)
    (i, f, g, o), (pi, pf, po) = np.split(sums, 4, -1), np.split(peepholes, 3)
    i, f, g = gate(i + pi * c), gate(f + pf * c + forget), cell(g)
    c = (f * c + i * g).clip(-bound, bound)
    o = gate(o + po * c)
    return i, c, f, o, g, out(c), o * out(c)


def lstm_layer(direction, acts, x, wx, wr, bias, lengths, h0, c0, peepholes):
    """Weights and states have an axis of directions, and so do the results."""
    every, last = np.zeros((len(wx), TIME, BATCH, UNITS)), np.zeros((2, len(wx), BATCH, UNITS))
    for d, row in np.ndindex(len(wx), BATCH):
        steps = range(TIME - lengths[row], TIME) if direction == 1 else range(lengths[row])
        h, c = h0[d, row], c0[d, row]
        for t in reversed(steps) if direction == 1 or d else steps:
            _, c, *_, h = lstm_step(x[t, row] @ wx[d] + h @ wr[d] + bias[d], c, peepholes[d], acts)
            every[d, t, row], last[:, d, row] = h, (h, c)
    return every, *last


def layer_sample(form, direction, acts, given, wanted):
    count = 1 + (direction > 1)
    shapes = (INPUTS, 4 * UNITS), (UNITS, 4 * UNITS), (4 * UNITS,), None, (BATCH, UNITS), (BATCH, UNITS), (3 * UNITS,)
    x, flags = normal(TIME, BATCH, INPUTS), [1, 1, *given]
    arrays = [
        flag * normal(count, *of) / 2 if of else LENGTHS if flag else [TIME] * BATCH
        for of, flag in zip(shapes, flags, strict=True)
    ]
    every, *last = lstm_layer(direction, acts, x, *arrays)
    every = (every[0], every[0], every.sum(0), np.concatenate(every, -1), every.swapaxes(0, 1))[direction]
    order = {1: (1, 0, 2), 2: (1, 2, 0)}.get(form)
    outputs = [every.transpose(order) if order else every, *(y if count > 1 else y[0] for y in last)]
    inputs = [x.transpose(order) if order else x]
    inputs += [y[0] if of and count == 1 else y for y, of, flag in zip(arrays, shapes, flags, strict=True) if flag]
    return Sample(
        "lstmLayer",
        inputs,
        lambda *_: [y for y, flag in zip(outputs, wanted, strict=True) if flag],
        [form, direction, *acts],
        [0.9, *(parameter for k in acts for parameter in ACTIVATIONS[k][1:])],
        [*given, *wanted],
        of=[None if y is LENGTHS else k for k, y in enumerate(inputs)],
    )


def unrolled(cell, states, x, *others):
    """Stacks the outputs of a cell, whose first two inputs after x are those at the positions `states`."""
    steps = []
    for now in x:
        steps.append(cell(now, *others))
        others = (*(steps[-1][k] for k in states), *others[2:])
    return [np.array(outputs) for outputs in zip(*steps, strict=True)]


def lstm_cell(x, h, c, wx, wh, peepholes, projection, bias):
    _, c, *_, h = lstm_step(x @ wx + h @ wh + bias, c, peepholes, forget=1.5)
    return [(h @ projection).clip(-0.2, 0.2), c]


def block_cell(x, c, y, w, pi, pf, po, bias):
    i, g, f, o = np.split(np.hstack([x, y]) @ w + bias, 4, -1)
    return list(lstm_step(np.hstack([i, f, g, o]), c, np.hstack([pi, pf, po]), forget=1.5))


def gru_cell(x, h, w, wc, bias, bias_c):
    r, z = np.split(sigmoid(x @ w[:INPUTS] + h @ w[INPUTS:] + bias), 2, -1)
    candidate = np.tanh(x @ wc[:INPUTS] + (r * h) @ wc[INPUTS:] + bias_c)
    return [r, z, candidate, z * h + (1 - z) * candidate]


def gru(x, h, wx, wh, bias):
    steps = []
    for now in x:
        r, z = np.split(sigmoid(now @ wx + h @ wh + bias)[:, : 2 * UNITS], 2, -1)
        steps.append(h := z * h + (1 - z) * np.tanh((now @ wx + bias)[:, -UNITS:] + r * (h @ wh)[:, -UNITS:]))
    return np.array(steps)


def sru_cell(x, c, w, bias, mask=1):
    candidate, f, r = np.split(x @ w, 3, -1)
    f, r = sigmoid(f + np.split(bias, 2)[0]), sigmoid(r + np.split(bias, 2)[1])
    c = f * c + (1 - f) * candidate
    return [r * np.tanh(c) * mask + (1 - r) * x, c]


def sru_steps(x, c, *others):
    steps = []
    for now in x:
        steps.append(sru_cell(now, c, *others))
        c = steps[-1][1]
    return np.array(steps).swapaxes(0, 1)


def sru(x, w, bias, c0, mask):
    return list(sru_steps(x.transpose(2, 0, 1) * mask, c0, w.T, bias).transpose(0, 2, 3, 1))


def sru_bi(x, w, bias, c0, mask):
    others = c0, np.hstack([w[:, k::3] for k in range(3)]), bias, mask
    forward, backward = sru_steps(x * mask, *others), sru_steps(x[::-1] * mask, *others)[:, ::-1]
    return list(np.concatenate([forward[..., :UNITS], backward[..., UNITS:]], -1))


def rnn(x, wx, wh, bias, h0=0, lengths=(TIME,) * BATCH, reverse=False):
    every, last = np.zeros((TIME, BATCH, UNITS)), np.zeros((BATCH, UNITS)) + h0
    for row, length in enumerate(lengths):
        for t in range(length)[:: -1 if reverse else 1]:
            every[t, row] = last[row] = np.tanh(x[t, row] @ wx + last[row] @ wh + bias[:UNITS] + bias[UNITS:])
    return [every, last]


def attention(q, k, v, mask):
    scores = np.einsum("b...fk,b...fq->b...kq", k, q) / np.sqrt(q.shape[-2])
    weights = softmax(scores - 1e9 * (1 - mask).reshape(len(mask), *[1] * (q.ndim - 3), -1, 1), -2)
    return [v @ weights, weights]


def multi_head(q, k, v, wq, wk, wv, wo, mask):
    heads, weights = zip(
        *(attention(a @ q, b @ k, c @ v, mask) for a, b, c in zip(wq, wk, wv, strict=True)), strict=True
    )
    return [wo.T @ np.concatenate(heads, 1), np.stack(weights, 1)]


def samples():
    yield layer_sample(0, 0, (2, 0, 0), (1, 1, 1, 1, 1), (1, 1, 1))
    yield layer_sample(1, 1, (7, 3, 6), (0, 1, 1, 0, 1), (1, 0, 1))
    yield layer_sample(2, 2, (9, 4, 8), (1, 0, 0, 1, 0), (1, 1, 0))
    yield layer_sample(2, 3, (2, 5, 10), (0, 1, 0, 0, 0), (1, 0, 0))
    yield layer_sample(3, 4, (6, 1, 3), (1, 1, 1, 1, 1), (1, 1, 1))

    x, (h, c), peepholes, bias = normal(TIME, BATCH, INPUTS), normal(2, BATCH, UNITS), normal(9), normal(12)
    wx, wh = normal(INPUTS, 12), normal(UNITS, 12)
    for rows in (slice(None), 0):
        yield Sample(
            "lstmLayerCell",
            [x[0, rows], wx, wh, bias, h[rows], c[rows], peepholes],
            lambda x, wx, wh, b, h, c, p: [lstm_step(x @ wx + h @ wh + b, c, p)[k] for k in (6, 1)],
            [2, 0, 0],
            [0.9],
            [True, True],
            seen=lambda outputs: outputs[:1],
        )
    others = [h[:, :2], c, wx, wh[:2], peepholes, normal(UNITS, 2), bias]
    yield Sample("lstmCell", [x[0], *others], lstm_cell, [1, 1], [0.9, 0.2, 1.5])
    yield Sample("lstm", [x, *others], partial(unrolled, lstm_cell, (0, 1)), [1, 1], [0.9, 0.2, 1.5])
    block = [c, h, np.vstack([wx, wh]), *np.split(peepholes, 3), bias]
    yield Sample("lstmBlockCell", [x[0], *block], block_cell, [1], [1.5, 0.9])
    every = [y.transpose(1, 2, 0) for y in unrolled(block_cell, (1, 6), x, *block)]
    yield Sample("lstmBlock", [1, x.transpose(1, 2, 0), *block], lambda *_: every, [1, 1], [1.5, 0.9])

    yield Sample("gruCell", [x[0], h, normal(5, 6), normal(5, 3), normal(6), normal(3)], gru_cell)
    yield Sample("gru", [x, h, normal(INPUTS, 9), normal(UNITS, 9), normal(9)], gru)
    yield Sample("sruCell", [h, c, normal(3, 9), normal(6)], sru_cell)
    fields = {"at": 4, "keeps": [1], "of": range(4)}
    inputs = [normal(BATCH, UNITS, TIME), normal(9, 3), normal(6), c, h]
    yield Sample("sru", inputs, sru, seen=lambda y: [y[1][..., -1], y[0]], **fields)
    inputs = [normal(TIME, BATCH, 6), normal(6, 18), normal(12), *normal(2, BATCH, 6)]
    yield Sample(
        "sru_bi", inputs, sru_bi, seen=lambda y: [np.hstack([y[1][-1, :, :3], y[1][0, :, 3:]]), y[0]], **fields
    )

    one, two = ([normal(INPUTS, UNITS), normal(UNITS, UNITS), normal(6)] for _ in range(2))
    yield Sample("static_rnn", [x, *one, h], rnn)
    alone = rnn(x, *one, 0, LENGTHS)
    yield Sample("dynamic_rnn", [x.swapaxes(0, 1), *one, LENGTHS], lambda *_: [alone[0].swapaxes(0, 1), alone[1]])
    (a, b), (d, e) = rnn(x, *one, h, LENGTHS), rnn(x, *two, c, LENGTHS, reverse=True)
    yield Sample("static_bidirectional_rnn", [x, *one, *two, h, c, LENGTHS], lambda *_: [np.dstack([a, d]), b, e])
    yield Sample("dynamic_bidirectional_rnn", [x, *one, *two, h, c, LENGTHS], lambda *_: [a, d, b, e], [1])

    mask, fields = [[1, 0, 1, 1], [0, 1, 1, 0]], {"i": [1, 1], "bp_i": [1], "seen": lambda outputs: outputs[:1]}
    for heads in ((), (3,)):
        inputs = [normal(2, *heads, *shape) for shape in ((3, 5), (3, 4), (2, 4))]
        yield Sample("dot_product_attention", [*inputs, mask], attention, at=3, **fields)
    inputs = [normal(2, 3, 5), normal(2, 2, 4), normal(2, 4, 4), *(normal(2, 3, f) for f in (3, 2, 4)), normal(6, 7)]
    yield Sample("multi_head_dot_product_attention", [*inputs, mask], multi_head, at=7, **fields)
