"""Programs that are drawn from the grammars keep their values, gradients and tangents."""

import jax
import jax.numpy as jnp
import pytest

from jaxops.rewrite._plan import Context, Plan
from jaxops.rewrite._tracing import traced
from tests.rewrite import attention_grammar, head_grammar
from tests.rewrite.support import assert_same, replaced


def _seeds(quick, slow):
    return [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1000, 1000 + slow))]


def _is_matched(program):
    """Without tracing the ops, which takes far longer."""
    plans = []
    jax.eval_shape(lambda a: plans.append(Plan(traced(program, (a,), {})[0], Context())), program.arrays("float32"))
    return plans[0].is_changed()


def test_every_spelling_of_attention_is_found_and_no_near_miss():
    for program in map(attention_grammar.draw, range(150)):
        assert _is_matched(program) == program.is_attention, program


def test_every_spelling_of_a_head_is_found_and_no_near_miss():
    for program in map(head_grammar.draw, range(150)):
        assert _is_matched(program) == (program.miss is None), program


@pytest.mark.parametrize("seed", _seeds([2, 3], 60))
def test_attention_keeps_its_meaning(seed, x64):
    program = attention_grammar.draw(seed)
    arrays = program.arrays(jnp.float64)
    assert replaced(program, arrays) == ["attention"] * program.is_attention
    assert_same(program, arrays, tolerance=1e-6)  # a score beside -1e9 keeps seven digits


@pytest.mark.parametrize("seed", _seeds([2, 3], 60))
def test_a_head_keeps_its_meaning(seed, x64):
    program = head_grammar.draw(seed)
    arrays = program.arrays(jnp.float64)
    assert replaced(program, arrays) == ["head"] * (program.miss is None)
    assert_same(program, arrays, tolerance=1e-8, tangents=program.has_tangents)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_float32_rounds_a_low_fill_as_it_did(seed, tuning):
    """A row of -1e9 absorbs the scores that are added to it, and so attends evenly."""
    program = attention_grammar.draw(seed, miss=None, offset=0, fill=("min", -1e9)[seed % 2], bias=None, scale=None)
    assert_same(program, program.arrays(jnp.float32))
