"""The command's flags. This module imports nothing slow, so it leaves the t-SNE defaults to the library."""

import argparse
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jaxops import __version__

REDUCE_TO = 50
MAX_SIZE_MIB = 2048

_EXAMPLES = """\
examples:
  jaxops tsne data.csv -o map.png -o map.csv       a picture and the coordinates
  jaxops tsne data.csv -o map.png --save run.npz   keep the run
  jaxops tsne --resume run.npz -o map.png          finish it, or draw it again
  jaxops tsne new.csv --into run.npz -o new.png    place new rows in its map
"""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"jaxops: error: {message} (see '{self.prog} --help')\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The arguments. Those of the groups that go to the library are also gathered in `embed` and `schedule`."""
    parser = _Parser(prog="jaxops", description="Differentiable ops, a gradient checker and t-SNE, in JAX.")
    parser.add_argument("--version", action="version", version=f"jaxops {__version__}")
    parser.set_defaults(quiet=False)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", title="commands")

    def command(name: str, summary: str, **options: Any) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", **options)

    usage = "%(prog)s [FILE] -o PATH [options]"
    tsne = command("tsne", "embed a table of vectors with t-SNE", usage=usage, epilog=_EXAMPLES)
    _add_files(tsne)
    reading, fitting, schedule = _add_reading(tsne), _add_fitting(tsne), _add_schedule(tsne)
    demo = command("demo", "optimize a transformer in plain JAX, then classify and map handwritten digits")
    demo.add_argument("-o", "--output", action="append", metavar="PATH", help="as for tsne (default: digits.png)")
    ops = command("ops", "list the op table, or describe one op")
    ops.add_argument("name", nargs="?", metavar="NAME", help="an op's name or synonym")

    args = parser.parse_args(argv)
    if args.command is None:
        parser.print_help(sys.stderr)
        parser.exit(2)
    if args.command == "tsne":
        _check_combination(tsne, args, reading, fitting, schedule)
        args.embed, args.schedule = _values(args, fitting), _values(args, schedule)
    return args


def _add_files(parser: argparse.ArgumentParser) -> None:
    formats = "CSV, TSV, NPY, NPZ, Parquet, h5ad, XLSX, JSON, safetensors, Matrix Market, svmlight or word vectors"
    parser.add_argument("file", nargs="?", metavar="FILE", help=f"{formats}, plain or gzip; - for stdin")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only warnings and errors")
    parser.add_argument("--no-cache", action="store_true", help="neither use nor keep compiled programs on disk")
    add = parser.add_argument_group("outputs").add_argument
    outputs = ".png or .svg for a picture, .csv, .tsv or .npy for coordinates, - for CSV on stdout; may be repeated"
    add("-o", "--output", action="append", default=[], metavar="PATH", help=outputs)
    add("--title", metavar="TEXT", help="the picture's title")
    add("--continuous", action=argparse.BooleanOptionalAction, help="show the labels on a colour bar, or in a legend")
    add("--point-size", type=_diameter, metavar="PT", help="the points' diameter (default: fitted to their number)")
    runs = parser.add_argument_group("saved runs")
    runs.add_argument("--save", metavar="RUN", help="save the run at its end, and when it is interrupted")
    runs.add_argument("--save-every", type=_whole(1), metavar="N", help="also save it every N iterations")
    add = runs.add_mutually_exclusive_group().add_argument
    add("--resume", metavar="RUN", help="go on with a saved run, in place of FILE")
    add("--into", metavar="RUN", help="place the rows of FILE in a saved run's map, which stays as it is")
    runs.add_argument("--devices", type=_whole(1), metavar="N", help="share the work between N devices")


def _add_reading(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    about = "These override what is found in the file. A COLUMN is a name, or a number from 1; -1 is the last."
    add = parser.add_argument_group("reading", about).add_argument
    return [
        add("--label", metavar="COLUMN", help="the column to colour by; with --label-file, one of that file"),
        add("--label-file", metavar="PATH", help="an NPY vector, a label on each line, or a table with a header"),
        add("--id", metavar="COLUMN", help="the column that identifies the rows"),
        add("--drop", action="append", metavar="COLUMN", help="ignore columns; repeat it, or use commas"),
        add("--keep", action="append", metavar="COLUMN", help="use columns as features, whatever they look like"),
        add("--separator", type=_separator, metavar="SEP", help="comma, semicolon, tab, space, or one character"),
        add("--decimal", type=_decimal, metavar="MARK", help="point or comma"),
        add("--encoding", type=_encoding, metavar="NAME", help="if not Unicode, such as cp1252 or shift_jis"),
        add("--header", action=argparse.BooleanOptionalAction, help="whether a line names the columns"),
        add("--skip-lines", type=_whole(0), metavar="N", help="ignore the first N lines"),
        add("--summary-rows", choices=["drop", "keep"], help="for first and last rows with names like Total or SD"),
        add("--array", metavar="NAME", help="the array, layer, sheet or column of lists that holds the features"),
        add("--transpose", action="store_const", const=True, help="embed the columns, such as cells below genes"),
        add("--max-size", type=_size, metavar="MIB", help=f"the most to read, unpacked (default: {MAX_SIZE_MIB})"),
    ]


def _add_fitting(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    add = parser.add_argument_group("t-SNE", "The meanings and defaults are those of jaxops.tsne.embed.").add_argument
    reduce = f"first project wider data on N principal components; 0 for never (default: {REDUCE_TO})"
    return [
        add(
            "--perplexity",
            type=_perplexities,
            metavar="P",
            help="the effective number of neighbours, or several: 30,300",
        ),
        add("--components", dest="n_components", type=_whole(1), metavar="N", help="the map's dimensions"),
        add("--seed", type=_whole(0), metavar="N", help="seeds the start"),
        add("--metric", metavar="NAME", help="euclidean, cosine, correlation, manhattan or precomputed"),
        add("--standardize", action="store_const", const=True, help="first scale each column to deviation 1"),
        add("--reduce-to", type=_whole(0), metavar="N", help=reduce),
        add("--neighbors", dest="n_neighbors", type=_whole(1), metavar="K", help="the neighbours of each row"),
        add("--search", metavar="NAME", help="the neighbour search: auto, exact or approximate"),
        add("--init", metavar="START", help="auto, geodesic, spectral, pca, random, or a file of coordinates"),
        add("--method", metavar="NAME", help="the repulsion: auto, exact, fft or barnes_hut"),
        add("--dof", type=_positive, metavar="X", help="the kernel's degrees of freedom; below 1 shows finer clusters"),
        add("--angle", type=float, metavar="X", help="the accuracy of barnes_hut, from 0 (exact) to 1"),
    ]


def _add_schedule(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    about = (
        "These are the fields of jaxops.tsne.Schedule. One that you do not give keeps the value that suits\n"
        "the start and the data or, with --resume, the saved run's."
    )
    add = parser.add_argument_group("schedule", about).add_argument
    return [
        add("--early-iterations", type=_whole(0), metavar="N", help="the early phase, which gathers clusters"),
        add("--early-exaggeration", type=_positive, metavar="X", help="what it multiplies the attraction by"),
        add("--iterations", type=_whole(0), metavar="N", help="the main phase"),
        add("--exaggeration", type=_positive, metavar="X", help="its factor; 2 to 4 give compact clusters"),
        add("--late-iterations", type=_whole(0), metavar="N", help="the late phase, which tightens clusters"),
        add("--late-exaggeration", type=_positive, metavar="X", help="its factor"),
        add("--learning-rate", type=_rate, metavar="X", help="a number, or auto"),
        add("--momentum", type=float, metavar="X", help="from 0 to below 1"),
        add("--max-step", type=_positive, metavar="X", help="the farthest that a point moves in one iteration"),
        add("--inflation", type=float, metavar="X", help="the most that the whole map grows in one, such as 0.03"),
    ]


def _values(args: argparse.Namespace, flags: list[argparse.Action]) -> dict[str, Any]:
    return {flag.dest: value for flag in flags if (value := getattr(args, flag.dest)) is not None}


def _check_combination(
    parser: argparse.ArgumentParser,
    args: argparse.Namespace,
    reading: list[argparse.Action],
    fitting: list[argparse.Action],
    schedule: list[argparse.Action],
) -> None:
    """Refuse a flag that would have no effect."""
    if args.resume is not None and args.file is not None:
        parser.error("--resume takes no FILE, since the run holds its data; --into places new rows")
    if args.resume is None and args.file is None:
        parser.error("give a FILE to read, or - for standard input")
    if not args.output and args.save is None:
        parser.error("give an output, such as -o map.png, or -o - to print the coordinates")
    if args.save_every is not None and args.save is None:
        parser.error("--save-every needs --save")
    if args.into is not None and args.save is not None:
        parser.error("--into leaves the run as it is, so there is nothing to --save")
    for mode, idle in (("resume", reading + fitting), ("into", fitting + schedule)):
        for flag in idle:
            if getattr(args, mode) is not None and getattr(args, flag.dest) is not None:
                parser.error(f"{flag.option_strings[0]} cannot be used with --{mode}: the saved run has settled it")


def _typed(expected: str, convert: Callable[[str], Any], test: Callable[[Any], bool] = bool) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if test(value := convert(text)):
                return value
        except (ValueError, LookupError):
            pass
        raise argparse.ArgumentTypeError(f"expected {expected}, got {text!r}")

    return parse


def _whole(minimum: int) -> Callable[[str], int]:
    return _typed(f"a whole number, {minimum} or more", int, lambda value: value >= minimum)


_NAMED_SEPARATORS = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " "}
_positive = _typed("a number above 0", float, lambda value: 0 < value < math.inf)
_size = _typed("a number above 0 and below 1e300", float, lambda value: 0 < value < 1e300)
_diameter = _typed("a number above 0, up to 10000", float, lambda value: 0 < value <= 10_000)
_rate = _typed("a number above 0, or auto", lambda text: text if text == "auto" else _positive(text))
_decimal = _typed("point or comma", {"point": ".", ".": ".", "comma": ",", ",": ","}.get)
_encoding = _typed("the name of a text encoding", str, lambda name: bool("0".encode(name)))
_perplexities = _typed(
    "numbers of 1 or more, separated by commas",
    lambda text: [float(part) for part in text.split(",")],
    lambda values: all(1 <= value < math.inf for value in values),
)
_separator = _typed(
    "comma, semicolon, tab, space or one character",
    lambda text: _NAMED_SEPARATORS.get(text, text),
    lambda value: len(value) == 1 and value not in '"\r\n',
)
