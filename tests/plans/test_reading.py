"""Plans of programs whose costs are known. These are compiled for the CPU, so they need no plugin."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.sharding import NamedSharding

from benchmarks import markdown, report
from benchmarks.cases import tagged
from benchmarks.plans import __main__ as command
from benchmarks.plans import blank, h100, hlo, roofline, table
from benchmarks.plans.budgets import ASSUMED, BUDGETS
from benchmarks.plans.case import Budget, Comparison
from benchmarks.plans.cases import CASES
from benchmarks.plans.plan import Assumptions, Plan, cudnn_or_dearest
from tests.ops.support import HURRY, OPS, mesh

pytestmark = pytest.mark.usefixtures("repeatable")

SIDE = 256
PRODUCT, BYTES = 2 * SIDE**3, 4 * SIDE**2


def like(*shape, dtype="float32", spec=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=spec and NamedSharding(mesh(x=4), spec))


def planned(function, *arrays, **assumed):
    return Plan.of(jax.jit(function).lower(*arrays).compile(HURRY).as_text(), assumed=Assumptions(**assumed))


def moved(plan):
    return sum(step.runs * step.cost.bytes for step in plan.steps)


def test_a_product_has_two_flops_for_each_term():
    assert planned(jnp.matmul, like(3, 40, 50), like(3, 50, 60)).flops == 2 * 3 * 40 * 50 * 60


def test_a_pass_over_an_array_takes_as_long_as_its_traffic_and_a_small_one_as_a_launch():
    large, small = (planned(lambda x: 2 * x + 1, like(size)) for size in (2**26, 8))
    assert (large.launches, small.launches) == (1, 1)
    assert (large.ms, small.ms) == pytest.approx((1e3 * 2 * 4 * 2**26 / 3.35e12, 2e-3))


def test_a_slice_reads_and_an_update_in_place_writes_only_its_part():
    def update(x, i):
        return lax.dynamic_update_index_in_dim(x, 2 * lax.dynamic_index_in_dim(x, i), i, 0)

    plan = planned(lambda x: lax.fori_loop(0, 64, lambda i, x: update(x, i), x), like(64, SIDE, SIDE))
    copy = 2 * 64 * BYTES  # of the argument, which is not donated
    assert moved(plan) - copy == pytest.approx(64 * 2 * BYTES, rel=1e-2)


def test_loops_multiply_their_trips():
    def nested(x):
        return lax.fori_loop(0, 3, lambda _, x: lax.fori_loop(0, 7, lambda _, x: x @ x, x), x)

    plan = planned(nested, like(SIDE, SIDE))
    assert (plan.flops, plan.has("while")) == (21 * PRODUCT, False)


@pytest.mark.parametrize("trips", [0, 1, 9])
def test_a_loop_that_data_ends_has_the_assumed_trips(trips):
    plan = planned(lambda x: lax.while_loop(lambda x: x[0, 0] < 1, lambda x: x @ x, x), like(SIDE, SIDE), trips=trips)
    assert (plan.flops, plan.has("while")) == (trips * PRODUCT, True)


@pytest.mark.parametrize(("branch", "products"), [(max, 3), (min, 1), (cudnn_or_dearest, 3)])
def test_a_conditional_takes_the_assumed_branch(branch, products):
    def either(x):
        return lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: x @ x @ x @ x)

    plan = planned(either, like(SIDE, SIDE), branch=branch)
    assert (plan.flops, plan.has("conditional")) == (products * PRODUCT, True)


def test_collectives_count_for_each_trip_with_the_bytes_of_the_whole_array():
    def centred(x):
        x = lax.fori_loop(0, 5, lambda _, x: jnp.sin(x - x.sum(0)), x)
        return lax.with_sharding_constraint(x, NamedSharding(mesh(x=4), P()))

    plan = planned(centred, like(8, 2**22, spec=P("x")))
    row = 4 * 2**22
    assert (plan.collectives, plan.exchanged, plan.depth) == (5 + 1, 5 * row + 8 * row, 1)
    seconds = {step.instruction.collective: step.cost.seconds for step in plan.steps if step.instruction.collective}
    ring = 3 / 4 * row / roofline.LINK_BYTES
    assert seconds == pytest.approx({"all-reduce": 2 * ring, "all-gather": 8 * ring})


def test_only_a_compiled_program_is_read():
    with pytest.raises(ValueError, match="has no entry"):
        hlo.parse(jax.jit(jnp.sin).lower(1.0).as_text())


def test_a_budget_holds_time_and_memory_and_must_say_why_it_is_not_level():
    text = {size: planned(jnp.sin, like(size)).text for size in (2**26, 2**27)}
    comparison = Comparison(Plan.of(text[2**27], 300), "plain", Plan.of(text[2**26], 1000))
    assert comparison.excesses(Budget(2.01, "It reads twice as much.", memory=0.3)) == []
    time, memory = comparison.excesses(Budget(memory=0.2))
    assert time == "2.000 times the time of plain, not 1.15"
    assert memory == "300 bytes, over 0.2 times plain's 1,000"
    with pytest.raises(ValueError, match="must give its reason"):
        Budget(1.2)


def test_blank_arrays_have_the_shapes_of_real_ones():
    for case in tagged("op"):
        real, blanks = (case.inputs(rng, 2**13)[0] for rng in (np.random.default_rng(0), blank.Generator()))
        assert [(x.shape, x.dtype) for x in blanks] == [(x.shape, x.dtype) for x in real], case.title


def test_every_op_is_planned_and_every_budget_has_its_case():
    titles = {case.title for case in CASES}
    assert len(titles) == len(CASES)
    assert {name for case in CASES for name in case.name.split()} == OPS.keys()
    assert BUDGETS.keys() | ASSUMED.keys() <= titles


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["--only", "nothing"], "matches no row"), (["--only", "("], "unterminated"), ([], "plans need JAX 0.0")],
)
def test_the_command_refuses_bad_arguments_and_another_jax(capsys, monkeypatch, arguments, words):
    monkeypatch.setattr(h100, "VERSION", "0.0")
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert words in capsys.readouterr().err


def test_the_page_gives_the_budgets_that_the_tests_hold():
    text = markdown.around(report.PAGES / table.PAGE, "plans-budgets")[1]
    assert text.strip() == table.exceptions(), "run python -m benchmarks.plans"
