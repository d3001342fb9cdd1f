"""Times the command's reader beside `pandas.read_csv`, on files that it writes to a temporary folder.

python -m benchmarks.reader
"""

import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks import markdown
from jaxops.cli import _read

REPEATS = 5
# Rows, columns, the format of a number, and whether each row has an id and a label.
FILES = [
    (200_000, 50, None, True),
    (200_000, 50, "%.6f", True),
    (200_000, 50, "%.3f", False),
    (20, 60_000, "%.3f", False),
]


def seconds(function: partial) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main() -> None:
    print(markdown.head(["file", "MB", "jaxops, s", "pandas, s", "ratio"]))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for rows, columns, form, has_text in FILES:
            frame = pd.DataFrame(np.random.default_rng(0).normal(size=(rows, columns))).add_prefix("g")
            if has_text:
                frame = frame.assign(id=[f"s{i}" for i in range(rows)], label=np.resize(["red", "green", "blue"], rows))
            frame.to_csv(path, index=False, float_format=form)
            readers = partial(_read.read_table, str(path), _read.Options(max_bytes=2**31)), partial(pd.read_csv, path)
            runs = [list(map(seconds, readers)) for _ in range(REPEATS)]
            ours, theirs = map(statistics.median, zip(*runs, strict=True))
            name = f"{rows:,} x {columns:,}, {form or 'every digit'}" + ", with ids and labels" * has_text
            size = path.stat().st_size / 1e6
            print(markdown.row([name, f"{size:.0f}", *(f"{value:.2f}" for value in (ours, theirs, ours / theirs))]))


if __name__ == "__main__":
    main()
