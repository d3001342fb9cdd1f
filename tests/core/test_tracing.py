import jax
import jax.numpy as jnp
import numpy as np

import jaxops


def test_each_call_is_recorded_with_its_shapes():
    with jaxops.record_ops() as log:
        jaxops.eye(2)
        for _ in range(2):
            jaxops.scatter_add_bp([1.0, 2.0], [0], [3.0], [1.0, 1.0])
        jaxops.execute("reduce_sum", [np.ones((2, 3))], [1])
    jaxops.eye(2)
    rule = ("scatter_add_bp", ((2,), (1,), (1,), (2,)), ((2,), (1,)))
    assert log == [("eye", (), ((2, 2),)), rule, rule, ("reduce_sum", ((2, 3),), ((2,),))]


def test_a_function_that_is_already_compiled_is_recorded_in_each_block():
    step = jax.jit(jax.grad(lambda x: jaxops.reduce_sum(x) * jaxops.reduce_sum(x)))
    step(jnp.ones(2))
    for _ in range(2):
        with jaxops.record_ops() as log:
            assert step(jnp.ones(2)).tolist() == [4, 4]
        assert [entry.name for entry in log] == ["reduce_sum"] * 2 + ["reduce_sum_bp"] * 2


def test_blocks_nest():
    with jaxops.record_ops() as outer:
        jaxops.eye(2)
        with jaxops.record_ops() as inner:
            jaxops.eye(2)
        jaxops.eye(2)
    assert (len(outer), len(inner)) == (3, 1)
