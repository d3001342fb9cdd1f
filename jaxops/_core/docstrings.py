"""Reads an op's docstring, and derives that of its `_bp`."""

import inspect
import itertools
import re
import textwrap
from collections.abc import Iterable, Mapping

from jaxops._core.dtypes import FLOAT
from jaxops._core.op import Op
from jaxops._core.roles import Labels, Values

_SECTION = re.compile(r"^(\w+):\n((?: .*\n|\n)+)", re.MULTILINE)
_ARGUMENT = re.compile(r"^([\w*, ]+): (.*(?:\n .*)*)", re.MULTILINE)
_EXAMPLE = re.compile(r"^>>> .*(?:\n(?!>>>).+)*", re.MULTILINE)
_ASSIGNMENT = re.compile(r">>> ([\w, ]+) = ")
_WIDTH = 106  # of derived text, which with its indent and the name of an argument then fits 120 columns


def sections_of(doc: str) -> dict[str, str]:
    """The sections of a Google-style docstring that `inspect.cleandoc` has been through, by their titles."""
    return {title: textwrap.dedent(text).strip() for title, text in _SECTION.findall(f"{doc}\n")}


def entries_of(section: str) -> dict[str, str]:
    """What a section such as `Args:` says of each name. Several names may share an entry."""
    return {name.lstrip("*"): text for names, text in _ARGUMENT.findall(section) for name in names.split(", ")}


def of_bp(core: Op, signature: inspect.Signature, implied: Iterable[str], doc: str) -> str:
    """The op's `Gradient:` section, its arguments and kinks, and those of its examples that call the `_bp`.

    A paragraph of `Gradient:` that begins "`grad` is" describes that argument, where it is not simply shaped like the
    result. What is returned follows from the roles of the op's arrays.
    """
    values = {key: role for key, role in core.inputs.items() if isinstance(role, Values)}
    name, sections = core.name, sections_of(doc)
    arguments, paragraphs = entries_of(sections.get("Args", "")), []
    arguments["grad"] = f"The upstream gradient: floats in the shape of the result of `{name}`."
    for paragraph in sections["Gradient"].split("\n\n"):
        if paragraph.startswith("`grad` is "):
            arguments["grad"] = _wrapped(f"The upstream gradient: {paragraph.removeprefix('`grad` is ')}", "    ")
        else:
            paragraphs.append(paragraph)
    for key, role in values.items():
        if role.dtypes is not FLOAT and not isinstance(role, Labels):
            arguments[key] = f"As in `{name}`, but only floats."
    for key in implied:
        arguments[key] = f"As in `{name}`, but by default it follows from the shape of `grad`."
    derived = {
        "Args": "\n".join(f"{key}: {arguments[key]}" for key in signature.parameters if key in arguments),
        "Returns": _wrapped(_returned(values, core.optional)),
        "Kinks": sections.get("Kinks"),
        "Examples": _examples_of(f"{name}_bp", sections["Examples"]),
    }
    paragraphs.append(f"This is the rule of `{name}`. All but `grad` are the arguments of the call to differentiate.")
    leading = itertools.takewhile(lambda key: key != "grad", signature.parameters)
    if any(key in core.optional for key in leading):
        paragraphs[-1] += "\nGive None for an array before `grad` that the call leaves out."
    paragraphs += [f"{title}:\n{textwrap.indent(text, '    ')}" for title, text in derived.items() if text]
    return "\n\n".join(paragraphs)


def _examples_of(name: str, section: str) -> str:
    """The examples that use `name`, after the assignments that they need."""
    kept: list[str] = []
    for text in reversed(_EXAMPLE.findall(section)):
        assigned = _ASSIGNMENT.match(text)
        used = set(re.findall(r"\w+", " ".join(kept)))
        if name in text or (assigned and used.intersection(assigned[1].split(", "))):
            kept.insert(0, text)
    return "\n".join(kept)


def _returned(values: Mapping[str, Values], may_be_none: set[str]) -> str:
    if len(values) == 1:
        [(key, role)] = values.items()
        return (
            f"The gradient of `{key}`, with its {'structure, shapes and dtypes' if role.tree else 'shape and dtype'}."
        )
    text = f"A tuple of the gradients of {_listed(values)}, each with the shape and dtype of its argument."
    if optional := [key for key in values if key in may_be_none]:
        text += f" That of {_listed(optional, 'or')} is None if the argument is."
    if labels := [key for key, role in values.items() if isinstance(role, Labels)]:
        text += f" That of {_listed(labels, 'or')} is None for integers."
    return text


def _listed(names: Iterable[str], conjunction: str = "and") -> str:
    *first, last = (f"`{name}`" for name in names)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(text, _WIDTH, subsequent_indent=indent)
