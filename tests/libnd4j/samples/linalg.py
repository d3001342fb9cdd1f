import numpy as np
import scipy.linalg

from tests.libnd4j.samples._sample import Sample, normal


def each(function):
    return lambda *arrays: np.array([*map(function, *arrays)])


def lu(x):
    rows, lower, upper = scipy.linalg.lu(x, p_indices=True)
    return [lower + upper - np.eye(len(x)), np.argsort(rows)]


def samples():
    a, b, tall, wide = normal(2, 4, 4), normal(2, 4, 3), normal(2, 4, 2), normal(2, 4, 6)
    definite, x, w, bias = a @ a.mT + np.eye(4), normal(2, 3), normal(4, 3), normal(4)
    yield Sample("matmul", [b, tall], lambda x, y: 2 * y.mT @ x, [1, 0, 1], [2, 5])
    yield Sample("matmul", [x[0], w], lambda x, y: y @ x, [1, 1])
    yield Sample("tensormmul", [b, normal(3, 5, 2)], lambda a, b: np.einsum("ijk,kli->jl", a, b), [2, -1, 0, 2, 0, 2])
    yield Sample("xw_plus_b", [x, w, bias], lambda x, w, b: x @ w.T + b, [1])
    yield Sample("relu_layer", [x, w.T, bias], lambda x, w, b: (x @ w + b).clip(0))
    yield Sample("biasadd", [b, bias], lambda x, b: x + b[:, None], b=[True])
    yield Sample("triu", [b], lambda x: np.triu(x, -1), [-1])
    yield Sample("triu", [bias], np.triu)
    yield Sample("tri", [], lambda: np.tri(2, 4, 1), [2, 4, 1])
    yield Sample("cross", [x, w[:2]], np.cross)
    yield Sample("solve", [a, b], lambda a, b: np.linalg.solve(a.mT, b), b=[True])
    yield Sample("triangular_solve", [a, b], lambda a, b: np.linalg.solve(np.triu(a).mT, b), b=[False, True])
    yield Sample("lstsq", [tall, b], lambda a, b: np.linalg.solve(a.mT @ a + np.eye(2) / 2, a.mT @ b), t=[0.5])
    yield Sample("solve_ls", [wide, b], each(lambda a, b: np.linalg.lstsq(a, b)[0]))
    yield Sample(
        "lstsq", [wide, b], lambda a, b: np.pad(np.linalg.solve(a[..., :4], b), [(0, 0), (0, 2), (0, 0)]), b=[False]
    )
    yield Sample("svd", [wide], lambda x: np.linalg.svd(x, compute_uv=False), [0, 0, 16])
    yield Sample("svd", [wide], i=[0, 1, 16])
    yield Sample("lu", [a[0]], lu)
    yield Sample("cholesky", [definite], np.linalg.cholesky)
    yield Sample("matrix_inverse", [a], np.linalg.inv)
    yield Sample("matrix_determinant", [a], np.linalg.det)
    yield Sample("log_matrix_determinant", [a], lambda x: np.linalg.slogdet(x)[1])
    yield Sample("logdet", [definite], lambda x: np.linalg.slogdet(x)[1])
    yield Sample("sqrtm", [np.array([definite[0], a[1] + 4 * np.eye(4)])], each(scipy.linalg.sqrtm))
    yield Sample("det", [a], np.linalg.det)
    yield Sample("slogdet", [a], lambda x: list(np.linalg.slogdet(x)), seen=lambda outputs: outputs[1:])
    yield Sample("polar", [wide[0]], lambda x: list(scipy.linalg.polar(x, "left")), b=[True])
    yield Sample("matrix_function", [definite], each(scipy.linalg.logm), [1])
