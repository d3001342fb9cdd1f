"""What an op and its methods can say: roles, several outputs, precision, and the signature of the `_bp`."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxops
from jaxops._core.method import Method
from jaxops._core.roles import Integer, Key, Mask, Values
from jaxops._core.shapes import Output
from tests.core.toys import toy

X = np.float32([1, 2, 3, 4, 5, 6, 7, 8])


def test_the_rule_draws_what_the_kernel_drew():
    def drop(x, key):
        return x * jax.random.bernoulli(key, 0.5, x.shape)

    op, _ = toy(Method(drop, lambda x, key, grad: drop(grad, key)), {"x": Values(), "key": Key()})
    both = jax.jit(lambda key: (op(X, key), jax.grad(lambda x: op(x, key).sum())(X)))
    kept = np.asarray(jax.random.bernoulli(jax.random.key(1), 0.5, X.shape))
    assert 0 < kept.sum() < len(X)
    for key in (jax.random.key(1), jax.random.PRNGKey(1)):
        np.testing.assert_array_equal(both(key), [X * kept, kept])
    with pytest.raises(TypeError, match=r"toy: key must be one key from jax\.random\.key, got int"):
        op(X, 1)


def test_optional_integers_and_masks():
    def select(x, length, where):
        x = x if length is None else jnp.where(jnp.arange(len(x)) < length, x, 0)
        return x if where is None else jnp.where(where, x, 0)

    roles = {"x": Values(), "length": Integer(), "where": Mask()}
    op, bp = toy(Method(select, lambda x, length, where, grad: select(grad, length, where), linear=True), roles)
    assert op(X, None, None).sum() == 36
    assert jax.grad(lambda x: op(x, 3, X > 1).sum())(X).tolist() == [0, 1, 1, 0, 0, 0, 0, 0]
    assert bp(X, 1, None, grad=X).sum() == 1
    with pytest.raises(TypeError, match="toy: length must have an integer dtype, got float"):
        op(X, 1.5, None)
    with pytest.raises(TypeError, match="toy: where must have dtype bool, got float32"):
        op(X, None, X)


def test_several_outputs_of_which_one_is_an_integer_and_one_is_unused():
    upstream = []

    def rule(x, grad):
        upstream.append({key: part is not None for key, part in grad.items()})
        return sum(factor * grad[key] for key, factor in {"twice": 2, "thrice": 3}.items() if grad[key] is not None)

    def out(x):
        return {"twice": Output.like(x), "thrice": Output.like(x), "place": Output((), dtype=np.int32, discrete=True)}

    method = Method(lambda x: {"twice": 2 * x, "thrice": 3 * x, "place": x.argmax()}, rule)
    op, bp = toy(method, out=out, several=True)
    assert jax.grad(lambda x: op(x)["twice"][op(x)["place"]])(X).tolist() == [0] * 7 + [2]
    assert upstream[-1] == {"twice": True, "thrice": False, "place": False}
    out, slopes = jax.vmap(lambda x: jax.jvp(op, (x,), (x,)))(np.stack([X, -X]))
    assert (out["place"].tolist(), slopes["thrice"][1, 0], slopes["place"].dtype) == ([7, 0], -3, jax.dtypes.float0)
    assert bp(X, grad={"twice": X, "thrice": X, "place": None})[0] == 5
    with pytest.raises(ValueError, match="toy_bp: grad must be one array or have the structure"):
        bp(X, grad=(X, X))


def test_a_tree_of_values():
    def double(tree):
        return jax.tree.map(lambda x: 2 * x, tree)

    op, _ = toy(Method(double, lambda tree, grad: double(grad)), {"tree": Values(tree=True)})
    gradient = jax.grad(lambda tree: sum(x.sum() for x in jax.tree.leaves(op(tree))))({"a": X[:2], "b": [X[:1], 1.0]})
    assert jax.tree.map(lambda x: x.tolist(), gradient) == {"a": [2, 2], "b": [[2], 2]}


@pytest.mark.parametrize(
    ("precision", "dtypes"),
    [("wide", "float32 float32"), ("wide rule", "bfloat16 float32"), ("own", "bfloat16 bfloat16")],
)
def test_the_precision_of_the_kernel_and_of_the_rule(precision, dtypes):
    seen = {}
    method = Method(
        lambda x: seen.setdefault("kernel", x) * 1,
        lambda x, grad: seen.setdefault("rule", x) * grad,
        precision=precision,
    )
    out, gradient = jax.eval_shape(jax.value_and_grad(toy(method)[0]), jnp.bfloat16(1))
    assert f"{seen['kernel'].dtype} {seen['rule'].dtype}" == dtypes
    assert out.dtype == gradient.dtype == jnp.bfloat16


def test_a_half_precision_product_with_a_float32_result_copies_no_operand():
    def dot(a, b):
        return jnp.dot(a, b, preferred_element_type=jnp.float32)

    method = Method(dot, lambda a, b, grad: (grad * b, grad * a), argnums=(0, 1), precision="own")
    op, _ = toy(method, "ab", lambda a: Output((), dtype=np.float32))
    ones = jnp.ones(501, jnp.bfloat16)
    value, gradient = jax.value_and_grad(op)(ones, ones)
    assert (value.dtype, value, gradient.dtype) == (jnp.float32, 501, jnp.bfloat16)
    assert "501xf32" not in jax.jit(op).trace(ones, ones).lower(lowering_platforms=("tpu",)).as_text()


def test_a_bp_has_the_signature_of_its_op_with_grad_after_the_arrays():
    def shown(function):
        return [(name, p.default) for name, p in inspect.signature(function).parameters.items()]

    assert shown(jaxops.gather_bp) == [
        *shown(jaxops.gather)[:2],
        ("grad", inspect.Parameter.empty),
        *shown(jaxops.gather)[2:],
    ]
    assert jaxops.gather_bp(grad=[5.0], indices=[1], x=[0.0, 0.0], axis=0).tolist() == [0, 5]
    with pytest.raises(TypeError, match="gather_bp: grad must be given once, after x, indices"):
        jaxops.gather_bp([0.0], [0])
    with pytest.raises(TypeError, match="unexpected keyword argument 'axes'"):
        jaxops.gather_bp([0.0], [0], [1.0], axes=0)
