"""Plan every op and training step for H100s beside the best plain JAX, and write the tables of the manual.

It needs no card. Compiled programs are kept in the user's cache folder, or in $JAXOPS_PLANS, so a second run only
traces what has not changed. The exit status is 1 if a case fails or is over its budget.
"""

import argparse
import re
import sys
from collections.abc import Sequence

import jax

from benchmarks.plans import h100, table
from benchmarks.plans.cases import CASES

DEVICES = (1, 8)


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.plans", description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default="", metavar="REGEX", help="plan only the rows that match")
    parser.add_argument("--devices", type=int, choices=DEVICES, help="plan for only this many")
    parser.add_argument("--print", action="store_true", help="write no page")
    parser.add_argument("--kernels", action="store_true", help="also print the dearest kernels of each plan")
    args = parser.parse_args(argv)
    try:
        cases = [case for case in CASES if re.search(args.only, case.title)]
    except re.error as error:
        parser.error(f"--only must be a regular expression, got {args.only!r}: {error}")
    chosen = {n: own for n in DEVICES if args.devices in (None, n) and (own := [c for c in cases if n in c.devices])}
    if not chosen:
        parser.error(f"--only matches no row, got {args.only!r}")
    if lacking := h100.lacking():
        parser.error(lacking)
    passed = [table.run(own, n, write=not args.print, kernels=args.kernels) for n, own in chosen.items()]
    return int(not all(passed))


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # or the plugin would look for a driver
    sys.exit(main(sys.argv[1:]))
