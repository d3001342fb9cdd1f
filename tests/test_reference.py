"""Every public callable is documented in full, and is in the API reference. A failure lists all that are not."""

import ast
import builtins
import doctest
import functools
import importlib
import inspect
import re
import typing
from pathlib import Path

import numpy as np
import pytest

import jaxops
from jaxops import gradcheck, plot, tsne
from jaxops._core.docstrings import entries_of, sections_of
from jaxops.forward.linalg import SlogdetResult
from jaxops.forward.log_probs import LogProbs
from jaxops.tsne import barnes
from tests.ops.records import BY_NAME
from tests.ops.support import DIFFERENTIABLE

_STEP = 1e-7  # far below the root of any `eps`, within which a norm layer bends


@pytest.fixture(scope="module")
def reference():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "docs/_ext")
        return importlib.import_module("reference")


@functools.cache
def _exported():
    """The public functions and classes, by their full names."""
    found = {
        f"{m.__name__}.{name}": getattr(m, name) for m in (jaxops, gradcheck, plot, tsne, barnes) for name in m.__all__
    }
    return {name: value for name, value in found.items() if callable(value)} | {"jaxops.tsne.TSNE": tsne.TSNE}


@pytest.fixture(scope="module")
def public(reference):
    """The same, with the methods and properties of the classes."""
    classes = {name: kind for name, kind in _exported().items() if inspect.isclass(kind)}
    members = {
        f"{name}.{key}": getattr(kind, key) for name, kind in classes.items() for key in reference.members_of(kind)
    }
    return _exported() | members


def _sections(value):
    return sections_of(inspect.cleandoc(value.__doc__ or ""))


def _is_named_tuple(value):
    return inspect.isclass(value) and issubclass(value, tuple)


def test_each_has_a_summary_of_one_line(public):
    summaries = {name: (value.__doc__ or "").partition("\n\n")[0] for name, value in public.items()}
    assert [name for name, summary in summaries.items() if not re.fullmatch(r".+\.", summary)] == []


def test_each_parameter_is_described_and_nothing_else_is(public, reference):
    wrong = {}
    for name, value in public.items():
        if isinstance(value, property) or value in reference.MADE_BY_THE_LIBRARY:
            continue
        sections, parameters = _sections(value), set(inspect.signature(value).parameters) - {"self"}
        described = set(entries_of(sections.get("Args", sections.get("Attributes", ""))))
        if _is_named_tuple(value):  # a sentence may do for a few fields
            described |= parameters & set(re.findall(r"`(\w+)`", value.__doc__))
        if described != parameters:
            wrong[name] = described ^ parameters
    assert wrong == {}


def test_each_result_is_described(public):
    functions = {name: value for name, value in public.items() if inspect.isroutine(value)}
    silent = [name for name, value in functions.items() if not _sections(value).keys() & {"Returns", "Yields"}]
    assert [name for name in silent if inspect.signature(functions[name]).return_annotation is not None] == []


def test_each_has_an_example_that_calls_it(public):
    def has_one(name, value):
        called = r"\w" if inspect.isclass(value) else rf"\b{name.rpartition('.')[2]}\b"
        return re.search(rf"^(>>>|\.\.\.) .*{called}", _sections(value).get("Examples", ""), re.MULTILINE)

    callables = {name: x for name, x in public.items() if not (isinstance(x, property) or _is_named_tuple(x))}
    assert [name for name, value in callables.items() if not has_one(name, value)] == []


def _has_a_kink(record):
    """Whether the NumPy reference jumps or bends where values are 0 or equal. It may miss a kink, but invents none.

    Over a step of h, a function with a slope moves by about h, and departs from its tangent by far less.
    """
    x = record.point
    step = _STEP * np.random.default_rng(0).standard_normal(len(x))
    for point in (np.zeros_like(x), np.ones_like(x), np.maximum(x, 0)):
        try:
            below, at, above = (record.expected(point + sign * step) for sign in (-1, 0, 1))
        except np.linalg.LinAlgError:
            return True
        if (np.isfinite(at) != np.isfinite(above)).any():
            return True
        below, at, above = (values[np.isfinite(at)] for values in (below, at, above))
        if (abs(above - at) > 1e5 * _STEP).any() or (abs(above - 2 * at + below) > 1e-2 * _STEP).any():
            return True
    return False


@pytest.mark.parametrize(
    ("title", "expected"),
    [("reduce_max", True), ("reduce_norm2", True), ("l2_normalize", True), ("reduce_prod", False), ("softmax", False)],
)
def test_kinks_are_told_from_curves(title, expected):
    assert _has_a_kink(BY_NAME[title]) == expected


def test_an_op_with_a_kink_says_what_its_derivative_is_there():
    silent = [record for record in DIFFERENTIABLE if "Kinks" not in _sections(getattr(jaxops, record.name))]
    assert [record.title for record in silent if _has_a_kink(record)] == []


def test_a_bp_is_described_by_derivation():
    sections = _sections(jaxops.aggregate_bp)
    arguments, of_the_op = entries_of(sections["Args"]), _sections(jaxops.aggregate)
    assert list(arguments) == list(inspect.signature(jaxops.aggregate_bp).parameters)
    assert arguments["senders"] == entries_of(of_the_op["Args"])["senders"]
    assert "follows from the shape of `grad`" in arguments["num_nodes"]
    assert re.search(r"tuple of the gradients of `x` and `weights`.*`weights` is None", sections["Returns"], re.DOTALL)
    assert sections["Kinks"] == of_the_op["Kinks"]
    assert "aggregate(" not in sections["Examples"]
    assert "only floats" in entries_of(_sections(jaxops.gather_bp)["Args"])["x"]
    assert "`logabsdet`" in entries_of(_sections(jaxops.slogdet_bp)["Args"])["grad"]


def test_the_examples_of_a_bp_define_the_names_that_they_use():
    undefined = {}
    for name in (name for name in jaxops.__all__ if name.endswith("_bp")):
        examples = doctest.DocTestParser().get_examples(getattr(jaxops, name).__doc__)
        nodes = list(ast.walk(ast.parse("".join(example.source for example in examples))))
        names = [node for node in nodes if isinstance(node, ast.Name)]
        known = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        known |= {node.arg for node in nodes if isinstance(node, ast.arg)}
        if missing := {node.id for node in names} - known - {"jax", "jnp", "np", *jaxops.__all__, *vars(builtins)}:
            undefined[name] = missing
    assert undefined == {}
    assert "selective_scan(" not in _sections(jaxops.selective_scan_bp)["Examples"]


def test_each_is_in_the_reference_once(reference):
    listed = []
    for text in reference.sources().values():
        if module := re.search(r"currentmodule:: (\S+)", text):
            names = re.findall(r"^\.\. auto(?:function|class):: (\w+)", text, re.MULTILINE)
            listed += [getattr(importlib.import_module(module[1]), name) for name in names]
    assert [name for name, value in _exported().items() if listed.count(value) != 1] == []


def test_the_reference_explains_each_alias_in_a_signature(public, reference):
    functions = [value for name, value in public.items() if inspect.isroutine(value) and value is not plot.scatter]
    used = {
        name for function in functions for name in re.findall(r"\b[A-Z][a-z]\w+", str(reference.signature_of(function)))
    }
    of_python = {"None", "True", "False", "Any", "Callable", "Hashable", "Iterator", "Literal", "Mapping", "Sequence"}
    of_jax = {"Array", "Mesh", "NamedSharding", "PartitionSpec", "ShapeDtypeStruct"}
    assert (
        used - of_python - of_jax - {name.rpartition(".")[2] for name in public} - reference.explained_types() == set()
    )


def test_users_can_name_each_class_that_they_are_handed(public, reference):
    def classes(hint):
        arguments = hint if isinstance(hint, list) else typing.get_args(hint)
        return {hint} if inspect.isclass(hint) else {kind for argument in arguments for kind in classes(argument)}

    hints = []
    for value in public.values():
        if not inspect.isclass(value):
            hints.append(inspect.signature(getattr(value, "fget", value)).return_annotation)
        elif value not in reference.MADE_BY_THE_LIBRARY:
            hints += inspect.get_annotations(value).values()
    ours = {kind for kind in classes(hints) if kind.__module__.startswith("jaxops")}
    assert gradcheck.Failure in ours
    # Those are used as plain tuples, and JAX does not export its own either.
    assert ours - set(_exported().values()) == {SlogdetResult, LogProbs}
