"""Every op and step keeps to its budget on H100s, and the plans of simple programs are what they must be."""

import shutil
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import jaxops
from benchmarks import markdown, report
from benchmarks.libraries import plain_conv
from benchmarks.plans import __main__ as command
from benchmarks.plans import h100, table
from benchmarks.plans.case import Like, Planned
from benchmarks.plans.cases import CASES
from benchmarks.plans.plan import Assumptions, calls_cudnn, cudnn_or_dearest

# JAX's own cache cannot load a program for a card that is not there. The plans have a cache of their own.
pytestmark = [pytest.mark.plans, pytest.mark.filterwarnings("ignore:Error reading persistent compilation cache")]


@pytest.fixture(autouse=True)
def _plugin(pytestconfig):
    """A run that asks for the plans by their marker must not pass without them."""
    if lacking := h100.lacking():
        (pytest.fail if pytestconfig.getoption("markexpr") == "plans" else pytest.skip)(lacking)


@pytest.mark.parametrize(
    ("planned", "devices"), [pytest.param(case, n, id=f"{case.title}, on {n}") for case in CASES for n in case.devices]
)
def test_it_keeps_to_its_budget(planned, devices):
    comparison = planned.compare(devices)
    assert not comparison.excesses(planned.budget_on(devices)), comparison.ours.kernels()


def _planned(function, *arrays, **options):
    return Planned("a toy", "", arrays, function, {}, **options)


@pytest.mark.parametrize(
    ("dtype", "precision", "peak"),
    [("bfloat16", None, 989e12), ("float32", None, 495e12), ("float32", "highest", 67e12)],
)
def test_a_product_takes_its_flops_at_the_peak_of_its_precision(dtype, precision, peak):
    arrays = (Like(shape, dtype).on(1) for shape in [(8192, 4096), (4096, 2048)])
    plan = h100.plan(partial(jnp.matmul, precision=precision), *arrays)
    assert plan.flops == 2 * 8192 * 4096 * 2048
    assert plan.ms == pytest.approx(1e3 * plan.flops / peak)


@pytest.mark.parametrize(("gradients", "products"), [((), 1), ([0], 2), (None, 3)])
def test_each_gradient_of_a_convolution_costs_as_much_as_its_value(gradients, products):
    case = _planned(plain_conv, Like((8, 32, 32, 64)), Like((3, 3, 64, 128)), gradients=gradients)
    assert case.compare().ours.flops == products * 2 * 8 * 32 * 32 * 3 * 3 * 64 * 128


@pytest.mark.parametrize(
    ("options", "keys"),
    [({}, 1024), ({"is_causal": True}, 512), ({"is_causal": True, "local_window_size": (99, 0)}, 100)],
)
def test_cudnns_attention_has_seven_products_over_the_keys_that_it_sees(options, keys):
    attend = partial(jax.nn.dot_product_attention, implementation="cudnn", **options)
    plan = _planned(attend, Like((2, 1024, 8, 64)), *[Like((2, 1024, 2, 64))] * 2).compare().ours
    assert plan.flops == 7 * 2 * (2 * 1024 * 8 * 64) * keys


def test_a_branch_with_cudnns_attention_counts_even_if_it_is_the_cheaper():
    def attend(x):
        forms = (partial(jax.nn.dot_product_attention, implementation=name) for name in ("cudnn", "xla"))
        return lax.cond(x.max() < 100, *forms, x, x, x)

    def plan(branch):
        return h100.plan(attend, Like((2, 1024, 8, 64)).on(1), assumed=Assumptions(branch=branch))

    assert [calls_cudnn(plan(branch).steps) for branch in (max, cudnn_or_dearest)] == [False, True]


def test_a_batch_grows_with_the_devices_and_a_shared_weights_gradient_is_reduced_once():
    case = _planned(jnp.matmul, Like((1024, 512), batch=0), Like((512, 256)))
    one, eight = (case.compare(devices).ours for devices in (1, 8))
    assert one.flops == eight.flops
    assert (one.collectives, eight.collectives, eight.exchanged, eight.depth) == (0, 1, 2 * 512 * 256, 0)


def test_a_collective_in_a_loop_counts_for_each_trip_and_is_over_budget():
    def centred(x):
        return lax.fori_loop(0, 5, lambda _, x: jnp.sin(x - x.sum(0)), x)

    case = _planned(centred, Like((64, 256), "float32", batch=0), gradients=())
    comparison = case.compare(8)
    assert (comparison.ours.collectives, comparison.ours.exchanged) == (5, 5 * 4 * 256)
    assert comparison.excesses(case.budget) == ["a collective stands inside a loop"]


def test_a_program_is_compiled_once_and_another_anew(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_PLANS", str(tmp_path))
    x = Like((4096, 4096)).on(1)
    first = h100.plan(lambda x: x + 1, x)
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda *_: 1 / 0)
    assert h100.plan(lambda x: x + 1, x).text == first.text
    with pytest.raises(ZeroDivisionError):
        h100.plan(lambda x: x + 2, x)


def test_a_program_that_calls_back_to_be_partitioned_is_kept_too(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOPS_PLANS", str(tmp_path))
    arrays = Like((64, 32), batch=0), Like((32, 128)), Like((64,), "int32", batch=0)
    for _ in range(2):
        jax.clear_caches()
        _planned(jaxops.linear_cross_entropy, *arrays, gradients=()).compare(8)
    assert len(list(tmp_path.iterdir())) == 1


def test_the_command_writes_its_tables_and_fails_for_a_row_over_its_budget(tmp_path, monkeypatch):
    x, twice = Like((8192, 8192), batch=0), lambda x: lax.optimization_barrier(x + 1) + 1
    rivals = {"two passes": twice, "one pass": lambda x: x + 2}
    cases = [Planned(title, "", [x], form, rivals, gradients=()) for title, form in rivals.items()]
    for module in (command, table):
        monkeypatch.setattr(module, "CASES", cases)
    monkeypatch.setattr(report, "PAGES", shutil.copytree(report.PAGES, tmp_path / "pages"))
    assert (command.main([]), command.main(["--only", "one"])) == (1, 0)
    for devices in command.DEVICES:
        rows = markdown.rows_of(markdown.around(report.PAGES / table.PAGE, table.name(devices))[1])
        assert [cells[1:3] for cells in rows.values()][1:] == [["2.00", "one pass"], ["1.00", "one pass"]]
        assert "OVER BUDGET" in rows["two passes"][-1]
