"""A Sphinx extension that writes the API reference into `api/`, from the ops' declarations and the public names."""

import ast
import dataclasses
import functools
import inspect
import re
import sys
import textwrap
import types
from pathlib import Path
from typing import NamedTuple

from links import DOCS, replace_folder

import jaxops
from jaxops import gradcheck, plot, tsne
from jaxops._core.op import op_of
from jaxops.ops import _bp

# Their constructors are internal.
MADE_BY_THE_LIBRARY = (tsne.Affinities, tsne.Result)
# Napoleon would take what stands before a colon in these for a type, or does not know them.
_PROSE = ("Returns", "Yields", "Gradient", "Kinks")


class Page(NamedTuple):
    """A page of the reference. Its `text` is a title and an introduction, as in the docstring of a module."""

    text: str
    module: object
    names: list[str]

    @property
    def title(self):
        return self.text.partition("\n")[0].removesuffix(".")


def families():
    """A page for each module of `jaxops.ops`, on which each op is followed by its `_bp`."""
    pages = {}
    ops = (name for name in jaxops.__all__ if op_of(getattr(jaxops, name)))
    for name in sorted(ops, key=lambda name: op_of(getattr(jaxops, name)).body.__code__.co_firstlineno):
        home = sys.modules[getattr(jaxops, name).__module__]
        page = pages.setdefault(home.__name__.rpartition(".")[2], Page(inspect.getdoc(home), jaxops, []))
        page.names.extend(key for key in (name, f"{name}_bp") if key in jaxops.__all__)
    return dict(sorted(pages.items(), key=lambda item: item[1].title))


def tools():
    """The pages of all that is not an op."""
    shared = [name for name in gradcheck.__all__ if name in jaxops.__all__]
    ops = [name for page in families().values() for name in page.names]
    others = [name for name in jaxops.__all__ if name not in (*ops, *shared) and callable(getattr(jaxops, name))]
    table = [name for name in others if getattr(jaxops, name).__module__.startswith("jaxops.libnd4j")]
    rewriter = [name for name in others if getattr(jaxops, name).__module__.startswith("jaxops.rewrite")]
    also = ", ".join(f"`{name}`" for name in shared)
    pages = {
        "optimize": Page("Optimizing a model.\n\n:doc:`/optimize` is the guide.", jaxops, rewriter),
        "gradcheck": Page(
            f"Gradient checker.\n\n:doc:`/gradcheck` is the guide. These are also in `jaxops` itself: {also}.",
            gradcheck,
            gradcheck.__all__,
        ),
        "tsne": Page("t-SNE.\n\n:doc:`/tsne` is the guide.", tsne, [*tsne.__all__, "TSNE"]),
        "plot": Page(f"Plots.\n\n{plot.__doc__}", plot, plot.__all__),
        "libnd4j": Page("The op table.\n\n:doc:`/libnd4j` is the guide.", jaxops, table),
        "debugging": Page(
            "Checking indices and logging ops.", jaxops, [n for n in others if n not in table + rewriter]
        ),
    }
    return {key: page._replace(names=_functions_first(page)) for key, page in pages.items()}


def _functions_first(page):
    return sorted(page.names, key=lambda name: (inspect.isclass(getattr(page.module, name)), name))


def _source_of(page):
    module, introduction = page.module.__name__, page.text.partition("\n")[2]
    blocks = [f"{page.title}\n{'=' * len(page.title)}", f".. currentmodule:: {module}", introduction.strip()]
    for name in page.names:
        value = getattr(page.module, name)
        if not inspect.isclass(value):
            blocks.append(f".. autofunction:: {name}")
            continue
        members = f"\n   :members: {', '.join(members_of(value))}" if members_of(value) else ""
        blocks.append(f".. autoclass:: {name}{members}")
    return "\n\n".join(blocks) + "\n"


def members_of(kind):
    """The public methods and properties that a class defines itself."""
    routines = (classmethod, staticmethod, property, types.FunctionType)
    return [name for name, member in vars(kind).items() if not name.startswith("_") and isinstance(member, routines)]


def _contents(groups):
    """The tables of `api.md`, in Markdown, and its tree of pages."""
    lines = []
    for heading, pages in groups.items():
        lines += [f"## {heading}", "", "| Page | Names |", "|---|---|"]
        for key, page in pages.items():
            names = [name for name in page.names if not name.endswith("_bp")]
            links = ", ".join(f"{{py:obj}}`~{page.module.__name__}.{name}`" for name in names)
            lines.append(f"| {{doc}}`/api/{key}` | {links} |")
        lines += ["", "```{toctree}", ":hidden:", "", *(f"/api/{key}" for key in pages), "```", ""]
    return "\n".join(lines)


def sources():
    """The text of each file in `api/`, by its name."""
    groups = {"Ops": families(), "Tools": tools()}
    files = {f"{key}.rst": _source_of(page) for pages in groups.values() for key, page in pages.items()}
    return files | {"contents.txt": _contents(groups)}


def _write(app):
    replace_folder(DOCS / "api", {name: text.encode() for name, text in sources().items()})


@functools.cache
def _stubs():
    tree = ast.parse(Path(_bp.__file__).with_suffix(".pyi").read_text("utf-8"))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


class _Verbatim(str):
    __repr__ = str.__str__


def _spelled(annotation):
    """An annotation without quotes, and without the modules and underscores that tell a reader nothing."""
    if annotation is None:
        return inspect.Parameter.empty
    is_quoted = isinstance(annotation, ast.Constant) and isinstance(annotation.value, str)
    return _Verbatim(re.sub(r"\b(_\w+\.|_|lax\.)", "", annotation.value if is_quoted else ast.unparse(annotation)))


def signature_of(function):
    """The signature with its annotations as the source spells them. Python has expanded each alias to a long union."""
    node = _stubs().get(function.__name__) or ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    annotations = {arg.arg: arg.annotation for arg in ast.walk(node.args) if isinstance(arg, ast.arg)}

    def shown(parameter):
        default = parameter.default
        if default is not parameter.empty and callable(default):
            default = _Verbatim(default.__name__)
        return parameter.replace(annotation=_spelled(annotations[parameter.name]), default=default)

    parameters = [shown(p) for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")]
    return inspect.Signature(parameters, return_annotation=_spelled(node.returns))


def _signature(app, what, name, value, options, arguments, result):
    if what == "class":
        if value in MADE_BY_THE_LIBRARY:
            return "", None
        if dataclasses.is_dataclass(value) or issubclass(value, tuple):
            return None
        value = value.__init__
    elif what not in ("function", "method"):
        return None
    signature = signature_of(value)
    result = None if what == "class" or signature.return_annotation is signature.empty else signature.return_annotation
    return str(signature.replace(return_annotation=signature.empty)), result


def _prose_as_fields(app, what, name, value, options, lines):
    for i, line in enumerate(lines):
        if line.removesuffix(":") in _PROSE:
            lines[i] = f":{line}"
        if line == "Gradient:":
            lines[i + 1] = f"    `{value.__name__}_bp`: {lines[i + 1].lstrip()}"


@functools.cache
def explained_types():
    """The names in the first column of the last table of `api.md`."""
    table = (DOCS / "api.md").read_text("utf-8").partition("## Types in signatures")[2]
    return {name for row in re.findall(r"^\|([^|]*)", table, re.MULTILINE) for name in re.findall(r"`(\w+)`", row)}


def _link_to_the_types(app, env, node, content):
    from sphinx.util.nodes import make_refnode  # only here, since the tests read this module without Sphinx

    # The `Axes` and the `ArrayLike` of a plot are Matplotlib's and NumPy's.
    if node["reftype"] == "class" and node["reftarget"] in explained_types() and node["py:module"] != plot.__name__:
        return make_refnode(app.builder, node.get("refdoc", "api"), "api", "types-in-signatures", content)
    return None


def setup(app):
    app.connect("builder-inited", _write)
    app.connect("autodoc-process-signature", _signature)
    app.connect("autodoc-process-docstring", _prose_as_fields, priority=400)  # before Napoleon
    app.connect("missing-reference", _link_to_the_types)
    return {"parallel_read_safe": True}
