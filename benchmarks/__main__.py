"""Measure the tables of docs/benchmarks, and write each into its page as soon as it is complete.

The other benchmarks have options of their own: name one of them first to run it.
"""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Sequence

from benchmarks import machine, markdown, report
from benchmarks.revision import ROOT, Revision
from benchmarks.tables import TABLES

_GRADCHECK = ("audit", "compare", "findings", "kernels", "planted", "planted.scale", "scale", "solvers")
_MODULES = ("accelerator", "plans", "reader", "zoo.plans", *(f"gradcheck.{name}" for name in _GRADCHECK))
OTHERS = {name: ["-m", f"benchmarks.{name}"] for name in _MODULES}
OTHERS |= {f"tsne.{name}": [str(ROOT / f"benchmarks/tsne/{name}.py")] for name in ("compare", "continuous", "stages")}


def _parser() -> argparse.ArgumentParser:
    names = f"tables: {', '.join(table.name for table in TABLES)}. Other benchmarks: {', '.join(OTHERS)}."
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, epilog=names, allow_abbrev=False)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="a table, or a page such as vision.md; default: all")
    parser.add_argument("--only", default="", metavar="REGEX", help="measure only the rows that match")
    parser.add_argument("--print", action="store_true", help="write no page")
    parser.add_argument("--list", action="store_true", help="name the tables and their rows, and measure nothing")
    parser.add_argument("--base", metavar="REV", help="compare with the jaxops of a git revision, and write no page")
    parser.add_argument("--seconds", type=float, help="the least time that a row is timed for")
    parser.add_argument("--elements", type=int, help="the size of the cases in the tables of ops.md")
    parser.add_argument("--compile-pytorch", action="store_true", help="also try torch.compile, which is slow to start")
    parser.add_argument("--default-allocator", action="store_true", help="do not tune glibc's allocator")
    return parser


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    args = parser.parse_intermixed_args(argv)
    if args.elements is not None and args.elements < 10_000:
        parser.error(f"--elements must be at least 10000, got {args.elements}")
    if args.seconds is not None and not 0 <= args.seconds < float("inf"):
        parser.error(f"--seconds must be finite and 0 or more, got {args.seconds}")
    chosen = [] if args.tables else list(TABLES)
    for name in args.tables:
        if not (named := [table for table in TABLES if name in (table.name, f"{table.page}.md")]):
            parser.error(f"TABLE must be a page or one of the {parser.epilog} Got {name!r}")
        chosen += [table for table in named if table not in chosen]
    write = not (args.print or args.base or args.list)
    try:
        chosen, base = [table for table in chosen if table.cases(args.only)], args.base and Revision(args.base)
        for table in chosen if write else ():
            markdown.around(report.page(table), table.name)
    except (OSError, ValueError, re.error) as error:
        parser.error(str(error))
    if not chosen:
        parser.error(f"--only matches no row, got {args.only!r}")
    passed = True
    for table in chosen:
        if args.list:
            print(f"{table.name}, in {table.page}.md", *(case.title for case in table.cases(args.only)), sep="\n  ")
            continue
        seconds = table.seconds if args.seconds is None else args.seconds
        table = table._replace(seconds=seconds, elements=table.elements and (args.elements or table.elements))
        table = table.beside_base() if base else table
        passed &= report.run(table, args.only, write, base=base, compile_pytorch=args.compile_pytorch)
    return int(not passed)


if __name__ == "__main__":
    arguments = sys.argv[1:]
    del sys.argv[1:]  # or Tokamax would parse them too
    if arguments and arguments[0] in OTHERS:
        sys.exit(subprocess.call([sys.executable, *OTHERS[arguments[0]], *arguments[1:]]))
    if (wanted := machine.environment("--default-allocator" not in arguments)) != dict(os.environ):
        os.execve(sys.executable, [sys.executable, "-m", "benchmarks", *arguments], wanted)
    sys.exit(main(arguments))
