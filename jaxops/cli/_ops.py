"""`jaxops ops`: lists the op table, or describes one op."""

import inspect
import re
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable

from jaxops.libnd4j import table
from jaxops.libnd4j._composite import Composite
from jaxops.libnd4j._entry import Entry

_NAME_WIDTH = 32  # a few names are far longer, and would push every summary off the screen


def run(args: Namespace) -> None:
    text = _listing() if args.name is None else _description(args.name)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))


def _listing() -> str:
    """A line for each op, on which its `_bp` is a mark. A gradient op of another name has a line of its own."""
    entries = {entry.name: entry for entry in table.entries()}
    marks = {name: entries[entry.gradient] for name, entry in entries.items() if entry.gradient == f"{name}_bp"}
    names = sorted(entries.keys() - {rule.name for rule in marks.values()}, key=str.lower)
    lines = [f"{'NAME':<{_NAME_WIDTH}}  _BP  SUMMARY"]
    for name in names:
        synonyms = ", ".join(entries[name].synonyms + (marks[name].synonyms if name in marks else ()))
        summary = entries[name].summary + (synonyms and f" (also {synonyms})")
        lines.append(f"{name:<{_NAME_WIDTH}}  {'yes' if name in marks else '-':<3}  {summary}")
    if sys.stdout.isatty():
        columns = shutil.get_terminal_size().columns
        lines = [line if len(line) <= columns else f"{line[: columns - 3]}..." for line in lines]
    return "\n".join(lines)


def _description(name: str) -> str:
    try:
        entry = table.lookup(name)
    except ValueError as error:
        raise ValueError(str(error).replace("list_ops()", "'jaxops ops'")) from error
    facts = {
        "synonyms": ", ".join(entry.synonyms),
        "inputs": entry.inputs,
        "arguments": re.sub(r"; (?=\w+args\b)", "\n" + " " * 13, entry.arguments),
        "gradient": entry.gradient,
    }
    if isinstance(entry, Entry):
        facts |= {"function": _signature(entry.function), "except": entry.differences}
        text = inspect.getdoc(entry.function) or ""
    else:
        assert isinstance(entry, Composite)
        facts |= {"concrete": ", ".join(name for name in entry.concrete if name in entry.inputs)}
        text = entry.about
    return "\n".join([entry.name, *(f"  {key:<10} {value}" for key, value in facts.items() if value), "", text])


def _signature(function: Callable[..., object]) -> str:
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    return f"jaxops.{function.__name__}" + re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(bare))
