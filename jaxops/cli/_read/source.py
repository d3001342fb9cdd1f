"""Gets a file's bytes, within a size limit, and its text."""

import codecs
import contextlib
import gzip
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

from jaxops.cli._messages import log, rows_at

_BLOCK, _UNPACKED = 2**20, "unpacked, it is"
# A byte that does not decode is shown by its code, as in "caf⟨e9⟩", so that different labels stay different.
codecs.register_error("jaxops", lambda at: (f"⟨{cast(Any, at).object[at.start : at.end].hex()}⟩", at.end))
_CODE = re.compile("⟨(?:[0-9a-f]{2})+⟩")
# A PDF file, a pickle, a tar archive, or more control characters than damage would leave in text.
_FOREIGN = rb"(?s)%PDF-|\x80[\x02-\x05]|.{257}ustar[\0 ]|(?:[^\x02-\x08\x0e-\x19]{0,400}+[\x02-\x08\x0e-\x19]){6}"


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
def parsing(kind: str, subject: str = "it") -> Iterator[None]:
    """Goes round the call of a library, which may raise anything at a damaged file."""
    try:
        yield
    except (TooLargeError, MemoryError, ImportError):
        raise
    except Exception as error:
        raise ValueError(f"{subject} is damaged or cut short, or is no {kind} file ({str(error)[:200]})") from error


def read(path: str, limit: int) -> bytes:
    """The contents of a file, or of standard input for "-", unpacked if they are gzip."""
    if path == "-" and (sys.stdin is None or sys.stdin.isatty()):
        raise ValueError("nothing is piped into it")
    with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
        check_size(size := 0 if path == "-" else os.fstat(file.fileno()).st_size, limit, "it is")
        data = b"".join(bounded(iter(lambda: file.read(size or _BLOCK), b""), len, limit, "it is"))
    if data.startswith(b"\x1f\x8b"):
        with parsing("gzip"), gzip.GzipFile(fileobj=io.BytesIO(data)) as packed:
            data = b"".join(bounded(iter(lambda: packed.read(_BLOCK), b""), len, limit))
    if not data:
        raise ValueError("it is empty")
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
    if (encoding := encoding or json.detect_encoding(data)) == "utf-8" and re.match(_FOREIGN, data):
        raise ValueError("it is neither text nor a known format; unpack an archive, convert a pickle or see --encoding")
    if damaged := "⟨" in (text := data.decode(encoding, "jaxops")) and _CODE.search(text):
        where = rows_at([i for i, row in enumerate(io.StringIO(text, None)) if _CODE.search(row)], range(1, len(text)))
        remedy = "if the file has another encoding, give --encoding, such as cp1252 for Excel in Western Europe"
        log.warning(f"{where}: bytes that are not {encoding} are shown as codes, so labels may be wrong; {remedy}")
    return (data if encoding == "utf-8" and not damaged else text.encode()).removeprefix(codecs.BOM_UTF8)
