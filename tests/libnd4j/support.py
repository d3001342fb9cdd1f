"""Calls of the op table, written out with what they should give."""

import jax
import numpy as np
import pytest

import jaxops


def call(name, *inputs, i=(), t=(), b=(), op=None):
    return {"name": name, "inputs": list(inputs), "iargs": i, "targs": t, "bargs": b, "op_num": op}


def cases(rows):
    return pytest.mark.parametrize(("arguments", "expected"), rows, ids=[row[0]["name"] for row in rows])


def assert_outputs(arguments, expected, rtol=1e-6, atol=0):
    outputs = jaxops.execute(**arguments)
    for output, values in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(np.asarray(output, float), np.asarray(values, float), rtol, atol, strict=True)
    assert jaxops.output_shapes(**arguments) == [jax.ShapeDtypeStruct(out.shape, out.dtype) for out in outputs]
