"""Judges the tools on one planted fault, and counts their scores."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax

from benchmarks import markdown
from benchmarks.gradcheck.planted import tools
from benchmarks.gradcheck.planted.faults import NAN
from benchmarks.gradcheck.planted.planting import Program, Trial, plant

HEAD = markdown.head(["Fault", "Planted", "jaxops", "`jax_debug_nans`", "checkify", "No alarm when mended"])


class Score(NamedTuple):
    """None stands for a tool that was not run."""

    kind: str
    masked: bool
    ours: bool
    debug_nans: bool | None
    checkify: bool | None
    quiet: bool
    complaints: list[str]  # what jaxops printed where it was wrong


def _afresh(tool: Callable, program: Program):
    """JAX keeps the lines of a function's first trace, which must not be those of another program."""
    jax.clear_caches()
    return tool(program)


def _message(tool: Callable[[Program], str], program: Program) -> str:
    try:
        return _afresh(tool, program)
    except Exception as error:
        return markdown.failure(error).replace(program.path.name, "the program")


def judge(trial: Trial, kind: str, *, peers: bool = True) -> Score:
    """jaxops has one try. The others are right if any of their ways is, and they cannot see a finite fault."""
    tool = tools.locate_nan if kind in NAN else tools.check_gradients
    message, alarm = _message(tool, trial.faulty), _message(tool, trial.mended)
    right = tools.first_line(message, trial.faulty) in trial.lines
    complaints = [] if right else [f"Missed {trial.faulty.path}, line {sorted(trial.lines)}:\n{message or 'no alarm'}"]
    complaints += [f"False alarm in {trial.mended.path}:\n{alarm}"] if alarm else []
    others = (
        any(line in trial.lines for line in _afresh(peer, trial.faulty)) if peers and kind in NAN else None
        for peer in (tools.debug_nans, tools.checkified)
    )
    return Score(kind, trial.masked, right, *others, not alarm, complaints)


def attempt(pair: tuple[str, str], seed: int, folder: Path, peers: bool) -> tuple[str, Score]:
    """Plant a kind of fault in a model. Return what was drawn, and the score."""
    kind, model = pair
    trial = plant(kind, model, seed, folder)
    return f"{kind} in {model} ({trial.place}; {trial.dtype})", judge(trial, kind, peers=peers)


def cells(scores: list[Score]) -> list[str]:
    columns = ([getattr(score, name) for score in scores] for name in ("ours", "debug_nans", "checkify", "quiet"))
    return [str(len(scores)), *("-" if None in column else str(sum(column)) for column in columns)]


def rows(scores: list[Score]) -> dict[str, list[str]]:
    """A row for each kind, and the totals."""
    groups = {score.kind: [other for other in scores if other.kind == score.kind] for score in scores}
    nans = [score for score in scores if score.kind in NAN]
    groups["**NaN and infinity, with a harmless one in the model**"] = [score for score in nans if score.masked]
    groups["**NaN and infinity, with none**"] = [score for score in nans if not score.masked]
    groups["**Finite but wrong gradients**"] = [score for score in scores if score.kind not in NAN]
    groups["**All**"] = scores
    return {title: cells(group) for title, group in groups.items() if group}
