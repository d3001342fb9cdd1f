"""Choosing what is differentiated: `wrt`, `kwargs` and `has_aux`."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.gradcheck.cases import with_rule
from jaxops.gradcheck import assert_gradients, check_gradients

X = np.array([0.3, -1.2, 0.8], np.float32)
PARAMS = {"layers": [{"kernel": X, "bias": X + 1}, {"kernel": X + 2, "bias": X + 3}], "kernel_scale": X + 4}
doubled = with_rule(lambda x: x, lambda x, g: 2 * g)


def all_wrong(params, x):
    return sum(doubled(leaf).sum() for leaf in jax.tree.leaves((params, x)))


def checked(*args, **options):
    return [
        re.sub(r"\W+", " ", failure.path).strip() for failure in check_gradients(all_wrong, *args, **options).failures
    ]


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({"wrt": "layers[1]"}, ["params layers 1 bias", "params layers 1 kernel"]),
        ({"wrt": "kernel"}, ["params layers 0 kernel", "params layers 1 kernel"]),
        ({"wrt": ["layers/0/bias", "x"]}, ["params layers 0 bias", "x"]),
        ({"wrt": "params['layers'][0]['bias']"}, ["params layers 0 bias"]),
        (
            {"wrt": {"layers": [False, {"kernel": True, "bias": False}], "kernel_scale": False}},
            ["params layers 1 kernel"],
        ),
        ({"wrt": ({"layers": False, "kernel_scale": np.True_}, True)}, ["params kernel_scale", "x"]),
        ({"wrt": True, "argnums": 1}, ["x"]),
    ],
)
def test_wrt_picks_leaves_by_path_or_by_mask(options, paths):
    assert checked(PARAMS, X, **options) == paths


def test_one_layer_of_an_equinox_model_is_checked_alone():
    model = eqx.nn.MLP(3, 2, 4, depth=1, activation=lambda x: doubled(jnp.tanh(x)), key=jax.random.key(0))
    mask = eqx.tree_at(lambda m: m.layers[0].bias, jax.tree.map(lambda _: False, model), True)
    assert_gradients(lambda model, x: model(x), model, X, wrt="layers[1]")
    (failure,) = check_gradients(lambda model, x: model(x), model, X, wrt=mask).failures
    assert (failure.path, failure.pattern) == ("model.layers[0].bias", "factor")


def test_one_layer_of_a_flax_model_is_checked_alone():
    nn = pytest.importorskip("flax.linen", exc_type=Exception)
    model = nn.Sequential([nn.Dense(4), doubled, nn.Dense(2)])
    variables = model.init(jax.random.key(0), X)
    assert_gradients(model.apply, variables, X, wrt="layers_2")
    (failure,) = check_gradients(model.apply, variables, X, wrt="layers_0/kernel").failures
    assert failure.path == "variables['params']['layers_0']['kernel']"


def test_kwargs_are_passed_as_they_are_and_held_fixed():
    def f(x, *, seed, scale, axis):
        assert seed == "not the checker's"
        return jnp.cumsum(x * doubled(scale), axis)

    assert_gradients(f, X, kwargs={"seed": "not the checker's", "scale": X, "axis": 0}, order=2)


def test_the_auxiliary_result_may_be_anything_and_loosens_nothing():
    def with_aux(sin):
        return lambda x: (
            sin(x),
            {"wrong": doubled(x), "half": x.astype(jnp.bfloat16), "text": "a", "object": object()},
        )

    assert_gradients(with_aux(jnp.sin), X, has_aux=True, jit=True, vmap=True, forward=False)
    report = check_gradients(with_aux(with_rule(jnp.sin, lambda x, g: 1.001 * g * jnp.cos(x))), X, has_aux=True)
    assert report.failures[0].pattern == "factor"


@pytest.mark.parametrize(
    ("args", "options", "error", "message"),
    [
        (
            (PARAMS, X),
            {"wrt": "layer"},
            ValueError,
            "wrt='layer' is in no path. The paths are params['kernel_scale'], ",
        ),
        ((PARAMS, X), {"wrt": ["kernel", ""]}, ValueError, "wrt='' is in no path"),
        ((PARAMS, X), {"wrt": "x", "argnums": 0}, ValueError, "wrt='x' is in no path"),
        ((PARAMS, X), {"wrt": {"layers": True}}, ValueError, "the mask in wrt fits neither"),
        (((X, X), X), {"wrt": (True, False)}, ValueError, "the mask in wrt fits both"),
        ((PARAMS, X), {"wrt": (False, False)}, ValueError, "no floating-point array to differentiate by"),
        ((PARAMS, X), {"wrt": 0}, TypeError, "wrt must be a path, a list of paths, or a pytree of True or False"),
        ((PARAMS, X), {"wrt": []}, TypeError, "wrt must be a path"),
        ((X, X), {"wrt": X > 0}, TypeError, "wrt must be a path"),
        ((X, X), {"kwargs": [1]}, TypeError, "kwargs must map names to values"),
        ((X, X), {"has_aux": True}, TypeError, "with has_aux, f must return a pair"),
    ],
)
def test_bad_input_names_its_cause(args, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        check_gradients(all_wrong, *args, **options)
