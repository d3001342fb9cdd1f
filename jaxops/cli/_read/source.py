"""Gets a file's bytes, within a size limit, and its text."""

import codecs
import contextlib
import gzip
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import charset_normalizer

from jaxops.cli._messages import log

_BLOCK, _UNPACKED = 2**20, "unpacked, it is"
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_FOREIGN = {
    rb"\xd0\xcf\x11\xe0|ARROW1|%PDF-|\x89PNG": "an old Excel workbook, an Arrow file, a PDF file or a picture",
    rb"(?s)BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar[\x00 ]": "a tar archive, or compressed but not by gzip",
    rb"\x80[\x02-\x05]": "a pickle, which could run code if it were loaded",
    rb"\s*\[\s*[\[{]": "JSON, but not JSON Lines",
}


class TooLargeError(ValueError):
    """A refusal that `parsing` must not report as damage."""


@contextlib.contextmanager
def blamed(path: str) -> Iterator[None]:
    """Put the file's name before the errors of a block."""
    name = "standard input" if path == "-" else path
    try:
        yield
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror or error}") from error
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from error


@contextlib.contextmanager
def parsing(kind: str) -> Iterator[None]:
    """Goes round the call of a library, which may raise anything at a damaged file."""
    try:
        yield
    except (TooLargeError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"it is damaged or cut short, or is no {kind} file ({str(error)[:200]})") from error


def read(path: str, limit: int) -> bytes:
    """The contents of a file, or of standard input for "-", unpacked if they are gzip."""
    if path == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise ValueError("nothing is piped into it")
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        check_size(size := 0 if path == "-" else os.fstat(file.fileno()).st_size, limit, "it is")
        data = b"".join(bounded(iter(lambda: file.read(size or _BLOCK), b""), len, limit, "it is"))
    if data.startswith(b"\x1f\x8b"):
        # The trailer holds the size modulo 2**32, which spares unpacking. In a file that was cut short it is noise,
        # and often more than deflate, at 1032 to 1 at best, could have packed.
        if (stated := int.from_bytes(data[-4:], "little")) <= 1032 * len(data):
            check_size(stated, limit, "it is cut short, or unpacked it is")
        with parsing("gzip"), gzip.GzipFile(fileobj=io.BytesIO(data)) as packed:
            data = b"".join(bounded(iter(lambda: packed.read(_BLOCK), b""), len, limit))
    if not data:
        raise ValueError("it is empty")
    if kind := next((kind for start, kind in _FOREIGN.items() if re.match(start, data)), None):
        raise ValueError(f"it is {kind}; save the table as CSV, Parquet or NPY")
    return data


def check_size(size: int, limit: int, subject: str = _UNPACKED) -> None:
    if size > limit:
        raise TooLargeError(f"{subject} over the limit of {round(limit / 2**20, 4):,g} MiB; --max-size raises it")


def bounded(parts: Iterable[Any], size: Callable[[Any], int], limit: int, subject: str = _UNPACKED) -> list[Any]:
    """Gather parts, but only until they pass the limit."""
    taken, total = [], 0
    for part in parts:
        check_size(total := total + size(part), limit, subject)
        taken.append(part)
    return taken


def as_utf8(data: bytes, encoding: str | None) -> bytes:
    """Text in UTF-8 without a byte-order mark, which takes a quarter of the memory that a `str` may."""
    if encoding is not None:
        return data.decode(encoding).encode().removeprefix(codecs.BOM_UTF8)
    # Beside prose a table looks like noise, so no reading is ruled out for that, and valid UTF-8 has a head start.
    readings = charset_normalizer.from_bytes(data, threshold=100, cp_isolation=_ENCODINGS)
    best = min(readings, key=lambda reading: reading.chaos - (reading.encoding == "utf_8"), default=None)
    if best is None or re.search("[\x01-\x08\x0e-\x19]", data[:4096].decode(best.encoding, "ignore")):
        raise ValueError("it is neither text nor a known format; if it is text, give --encoding")
    if best.encoding == "cp1252":
        log.info("encoding: not UTF-8, so read as Windows-1252; --encoding names another")
    return (data if best.encoding == "utf_8" else str(best).encode()).removeprefix(codecs.BOM_UTF8)
