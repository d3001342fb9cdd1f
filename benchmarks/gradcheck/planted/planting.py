"""Writes a model with one fault into a file, beside the same model with that fault mended.

Nothing here uses the checker. A fault counts only if plain JAX shows that it spoils the step.
"""

import importlib.util
import re
import sys
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks.gradcheck.planted.faults import FAULTS, FINITE_DECOYS, MASKED_DECOYS, NAN

MODELS = {path.stem: path for path in sorted((Path(__file__).parent / "models").glob("*.py"))}
SHAPE = (2, 4, 6)  # examples, tokens and width
# A wrong rule must move a leaf's gradient by this share of its largest element, which is several times its rounding.
VISIBLE = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
_DTYPES = ("float32", "float32", "float16", "bfloat16")
_MOST_DRAWS = 40  # A draw fails if, say, it puts a wrong rule where no gradient flows. Most succeed.
_SITE, _CHOICE = re.compile(r"( *)# site: (.*)"), re.compile(r"<<(.*)\|(.*)>>")


class Program(NamedTuple):
    path: Path
    loss: Callable
    args: tuple[Any, np.ndarray]

    def step(self) -> tuple[jax.Array, Any]:
        return jax.jit(jax.value_and_grad(self.loss))(*self.args)


class Trial(NamedTuple):
    faulty: Program
    mended: Program
    lines: frozenset[int]  # to name any of these is right
    place: str  # the transforms around the fault
    dtype: str
    masked: bool  # whether a decoy holds a NaN or an infinity


def parts(snippet: str, number: int) -> tuple[list[str], list[str]]:
    """The lines of its definitions, and those of its statements."""
    definitions, _, statements = textwrap.dedent(snippet).strip().replace("$", str(number)).rpartition("\n\n")
    return definitions.splitlines(), statements.splitlines()


def mend(text: str) -> str:
    return _CHOICE.sub(r"\2", text)


def spoil(text: str) -> str:
    return _CHOICE.sub(r"\1", text)


def _fill(model: str, snippets: list[list[str]]) -> list[str]:
    """The lines of a model, with a list of snippets at each of its sites."""
    top, body, sites = [], [], iter(snippets)
    for line in model.splitlines():
        if not (site := _SITE.fullmatch(line)):
            body.append(line)
            continue
        for snippet in next(sites):
            definitions, statements = parts(snippet, len(body))
            top += definitions
            body += [site[1] + statement for statement in statements]
    start = 1 + max(i for i, line in enumerate(body) if line.startswith(("import ", "from ")))
    return body[:start] + top + body[start:]


def true_lines(lines: list[str], kind: str) -> frozenset[int]:
    """The line that the mend changes. For a wrong rule also the first line of that rule, and the line that calls it."""
    (changed,) = (i for i, line in enumerate(lines) if _CHOICE.search(line))
    found = {changed}
    if kind not in NAN and "stop_gradient" not in kind:
        first = max(i for i in range(changed) if lines[i].startswith("def "))
        call = re.sub(r"def mix_[a-z]+(\d+).*", r"h = h / 2 + mix\1(h)", lines[first])
        found |= {first, [line.strip() for line in lines].index(call)}
        found |= {first - 1} if lines[first - 1].startswith("@") else set()
    return frozenset(i + 1 for i in found)


def _load(path: Path, text: str, dtype: str, seed: int) -> Program:
    path.write_text(text, "utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    exec(compile(text, path, "exec"), vars(module))  # An import might find the bytecode of an earlier draw.
    rng, shapes = np.random.default_rng(seed), jax.eval_shape(lambda: module.parameters(SHAPE[-1]))
    params = jax.tree.map(lambda leaf: jax.device_put(rng.normal(0, 0.5, leaf.shape).astype(dtype)), shapes)
    return Program(path, module.loss, (params, jax.device_put(rng.normal(size=SHAPE).astype(dtype))))


def _leaves(program: Program) -> list[np.ndarray]:
    return [np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(program.step())]


def _finite(leaves: list[np.ndarray]) -> bool:
    return all(np.isfinite(leaf).all() for leaf in leaves)


def spoils(trial: Trial, kind: str) -> bool:
    """Whether the mended step is finite, and the faulty one is not or, for a wrong rule, has another gradient."""
    faulty = _leaves(trial.faulty)
    if _finite(faulty) == (kind in NAN) or not _finite(mended := _leaves(trial.mended)):
        return False
    pairs = zip(faulty[1:], mended[1:], strict=True)
    return kind in NAN or any(abs(got - right).max() > VISIBLE[trial.dtype] * abs(right).max() for got, right in pairs)


def draw(kind: str, model: str, rng: np.random.Generator, stem: Path) -> Trial:
    """Put the fault at one site. Its mended twin and one to three other decoys go to any sites, that one included."""

    def pick(choices):
        return choices[rng.integers(len(choices))]

    text = MODELS[model].read_text("utf-8")
    places = [place for _, place in _SITE.findall(text)]
    fault, site, dtype, masked = pick(FAULTS[kind]), rng.integers(len(places)), pick(_DTYPES), pick((False, True))
    decoys = [mend(fault), pick(MASKED_DECOYS if masked else FINITE_DECOYS)]
    decoys += [pick(FINITE_DECOYS) for _ in range(rng.integers(3))]
    snippets = [[fault] if i == site else [] for i in range(len(places))]
    for decoy in decoys:
        beside = pick(snippets)
        beside.insert(rng.integers(len(beside) + 1), decoy)
    lines, seed = _fill(text, snippets), rng.integers(2**32)
    faulty, mended = (
        _load(Path(f"{stem}_{name}.py"), form("\n".join(lines) + "\n"), dtype, seed)
        for name, form in (("faulty", spoil), ("mended", mend))
    )
    return Trial(faulty, mended, true_lines(lines, kind), places[site], dtype, masked or "jnp.inf" in fault)


def plant(kind: str, model: str, seed: int, folder: Path) -> Trial:
    """The first draw that spoils the step. It depends on no other trial."""
    number = list(FAULTS).index(kind)
    rng = np.random.default_rng([seed, number, list(MODELS).index(model)])
    for _ in range(_MOST_DRAWS):
        if spoils(trial := draw(kind, model, rng, folder / f"{model}_{number}"), kind):
            return trial
    raise RuntimeError(f"none of {_MOST_DRAWS} draws of {kind!r} spoils the step of {model}")
