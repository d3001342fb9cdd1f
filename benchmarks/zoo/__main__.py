"""List what `jaxops.optimize` finds in the models of the zoo. Nothing is timed."""

import argparse
import sys
import traceback
from collections.abc import Sequence

import jaxops
from benchmarks.zoo.model import chosen
from benchmarks.zoo.models import MODELS


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.zoo", description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", default="", metavar="REGEX", help="take only the models that match")
    args = parser.parse_args(argv)
    passed = True
    for model in chosen(MODELS, args.only, parser):
        print(f"\n## {model.title}, which holds {model.patterns} patterns\n", flush=True)
        try:
            jaxops.explain(*model.build())
        except Exception:
            traceback.print_exc()
            passed = False
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
