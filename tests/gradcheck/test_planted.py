"""The benchmark of planted faults plants what it says, and judges rightly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import markdown
from benchmarks.gradcheck.planted import __main__ as command
from benchmarks.gradcheck.planted import faults, planting, score, tools

pytestmark = pytest.mark.slow


def _value_and_slopes(snippet):
    """Of a random projection in float64: the value, JAX's slope along a direction, and a central difference."""
    definitions, statements = planting.parts(snippet, 0)
    names = {"jax": jax, "jnp": jnp}
    exec("\n".join([*definitions, "def f(h):", *(f"    {line}" for line in statements), "    return h"]), names)
    h, weights, direction = np.random.default_rng(0).normal(size=(3, 8, *planting.SHAPE[1:]))
    with jax.enable_x64():
        f = jax.jit(jax.value_and_grad(lambda h: (30 * names["f"](h) * weights).mean()))
        (value, gradient), above, below = f(h), f(h + 1e-6 * direction)[0], f(h - 1e-6 * direction)[0]
        return float(value), float((gradient * direction).sum()), float(above - below) / 2e-6


@pytest.mark.parametrize("kind", faults.RULES)
def test_a_wrong_rule_keeps_the_value_and_only_its_mended_form_has_the_true_slope(kind):
    for fault in faults.RULES[kind]:
        value, slope, difference = _value_and_slopes(planting.mend(fault))
        same, wrong, _ = _value_and_slopes(planting.spoil(fault))
        assert slope == pytest.approx(difference, rel=1e-6)
        assert same == pytest.approx(value, rel=1e-12)
        assert wrong != pytest.approx(difference, rel=1e-3)


def test_the_decoys_are_harmless():
    rules = map(planting.mend, faults.NAN["A NaN in a backward rule"])
    for decoy in (*faults.MASKED_DECOYS, *faults.FINITE_DECOYS, *rules):
        _, slope, difference = _value_and_slopes(decoy)
        assert slope == pytest.approx(difference, rel=1e-6), decoy


@pytest.mark.parametrize("kind", faults.FAULTS)
def test_the_two_files_differ_in_the_true_line_alone(kind, tmp_path):
    for seed in range(4):
        trial = planting.draw(kind, "integrator", np.random.default_rng(seed), tmp_path / "model")
        faulty, mended = (program.path.read_text().splitlines() for program in (trial.faulty, trial.mended))
        (changed,) = (i for i, pair in enumerate(zip(faulty, mended, strict=True), 1) if len(set(pair)) > 1)
        others = [faulty[line - 1] for line in trial.lines - {changed}]
        assert changed in trial.lines
        assert bool(others) == ("rule" in kind and kind not in faults.NAN)
        assert all("mix" in line for line in others)


def test_only_the_first_line_named_counts(tmp_path, monkeypatch):
    trial = planting.plant("0 / 0", "integrator", 0, tmp_path)
    assert planting.spoils(trial, "0 / 0")
    assert not planting.spoils(trial._replace(faulty=trial.mended), "0 / 0")
    assert not planting.spoils(trial._replace(mended=trial.faulty), "0 / 0")
    (line,) = trial.lines
    right, wrong = (f"{trial.faulty.path}:{number}" for number in (line, line + 1))
    for message, expected in ((f"lib.py:1, {right}, {wrong}", True), (f"{wrong}, {right}", False), ("", False)):
        monkeypatch.setattr(tools, "locate_nan", lambda _, message=message: message)
        result = score.judge(trial, "0 / 0", peers=False)
        assert (result.ours, result.quiet) == (expected, not message)


def test_every_tool_is_credited_with_a_plain_nan(tmp_path):
    path = tmp_path / "plain.py"
    path.write_text(text := "import jax.numpy as jnp\ndef loss(w, x):\n    h = jnp.log(w * x)\n    return h.sum()\n")
    exec(compile(text, path, "exec"), names := {})
    faulty, mended = (planting.Program(path, names["loss"], (jnp.ones(2), sign * jnp.ones(2))) for sign in (-1, 1))
    for line, expected in ((3, ["1", "1", "1", "1", "1"]), (4, ["1", "0", "0", "0", "1"])):
        trial = planting.Trial(faulty, mended, frozenset({line}), "top level", "float32", masked=False)
        assert score.cells([score.judge(trial, "The logarithm of zero")]) == expected


def test_the_command_writes_its_table(tmp_path, monkeypatch):
    (page := tmp_path / "page.md").write_text(command.PAGE.read_text("utf-8"), "utf-8")
    monkeypatch.setattr(command, "PAGE", page)
    monkeypatch.setattr(command, "MODELS", ["integrator"])
    monkeypatch.setattr(command, "FAULTS", ["The logarithm of zero"])
    assert command.main(["--jobs", "1"], tmp_path) == 0
    rows = markdown.rows_of(markdown.around(page, command.NAME)[1])
    assert rows["The logarithm of zero"][:2] == rows["**All**"][:2] == ["1", "1"]
