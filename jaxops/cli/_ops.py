"""`jaxops ops`: lists the op table, or describes one op."""

import inspect
import re
import shutil
import sys
from argparse import Namespace

from jaxops.libnd4j import table


def run(args: Namespace) -> None:
    text = _listing() if args.name is None else _description(args.name)
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))


def _listing() -> str:
    """A line for each op, on which its `_bp` is a mark."""
    names = {entry.name for entry in table.ENTRIES}
    width = max(len(name) for name in names if not name.endswith("_bp"))
    lines = [f"{'NAME':<{width}}  _BP  SUMMARY"]
    for entry in sorted(table.ENTRIES, key=lambda entry: entry.name):
        if not entry.name.endswith("_bp"):
            synonyms = f" (also {', '.join(entry.synonyms)})" if entry.synonyms else ""
            rule = "yes" if f"{entry.name}_bp" in names else "-"
            lines.append(f"{entry.name:<{width}}  {rule:<3}  {entry.summary}{synonyms}")
    if sys.stdout.isatty():
        columns = shutil.get_terminal_size().columns
        lines = [line if len(line) <= columns else f"{line[: columns - 3]}..." for line in lines]
    return "\n".join(lines)


def _description(name: str) -> str:
    try:
        entry = table.lookup(name)
    except ValueError as error:
        raise ValueError(str(error).replace("list_ops()", "'jaxops ops'")) from error
    signature = inspect.signature(entry.function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    parameters = re.sub(r"<class '(?:\w+\.)*(\w+)'>", r"\1", str(inspect.Signature(bare)))
    rule = f"{entry.name}_bp"
    facts = {
        "synonyms": ", ".join(entry.synonyms),
        "inputs": entry.inputs,
        "arguments": entry.arguments,
        "gradient": rule if rule in table.list_ops() else "",
        "function": f"jaxops.{entry.function.__name__}{parameters}",
        "except": entry.differences,
    }
    rows = [f"  {key:<10} {value}" for key, value in facts.items() if value]
    return "\n".join([entry.name, *rows, "", inspect.getdoc(entry.function) or ""])
