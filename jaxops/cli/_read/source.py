"""Gets a file's bytes, within a size limit, and finds their encoding."""

import codecs
import contextlib
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO

from jaxops.cli._messages import log

_BLOCK = 2**24
_FOREIGN = {
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"PAR1[\x00-\x1f]": "a Parquet file",
    rb"ARROW1\x00": "an Arrow file",
    rb"\x89HDF": "an HDF5 file",
    rb"\x89PNG": "a picture",
    rb"%PDF-": "a PDF file",
    rb"\x80[\x02-\x05]": "a pickle, which could run code if it were loaded",
    rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed with something other than gzip",
    rb"(?s).{257}ustar[\x00 ]": "a tar archive",
    rb'\s*(\[\s*[\[{]|\{\s*")': "JSON",
}
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}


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


def read(path: str, limit: int) -> bytes:
    """The contents of a file, or of standard input for "-", unpacked if they are gzip."""
    if path == "-":
        if sys.stdin is None or sys.stdin.isatty():
            raise ValueError("nothing is piped into it")
        data = _bounded(sys.stdin.buffer, limit)
    else:
        with open(path, "rb") as file:
            check_size(os.fstat(file.fileno()).st_size, limit)
            data = _bounded(file, limit)
    if data.startswith(b"\x1f\x8b"):
        data = _unpacked(data, limit)
    if not data:
        raise ValueError("it is empty")
    for signature, kind in _FOREIGN.items():
        if re.match(signature, data):
            raise ValueError(f"it is {kind}; save the table as CSV, TSV, NPY or NPZ")
    return data


def check_size(size: int, limit: int, subject: str = "it is") -> None:
    if size > limit:
        raise ValueError(
            f"{subject} over the limit of {round(limit / 2**20, 4):,g} MiB; raise --max-size if there is the memory"
        )


def _bounded(file: IO[bytes] | gzip.GzipFile, limit: int, subject: str = "it is") -> bytes:
    data = io.BytesIO()
    while block := file.read(min(_BLOCK, limit + 1)):
        check_size(data.tell() + len(block), limit, subject)
        data.write(block)
    return data.getvalue()


def _unpacked(data: bytes, limit: int) -> bytes:
    # The trailer holds the size modulo 2**32, which spares unpacking. In a file that was cut short it is noise, and
    # often more than deflate, at 1032 to 1 at best, could have packed.
    stated = int.from_bytes(data[-4:], "little")
    if stated <= 1032 * len(data):
        check_size(stated, limit, "it is cut short, or unpacked it is")
    try:
        return _bounded(gzip.GzipFile(fileobj=io.BytesIO(data)), limit, "unpacked, it is")
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"its gzip data are damaged or cut short ({error})") from error


def as_utf8(data: bytes, encoding: str | None) -> bytes:
    """Text in UTF-8 without a byte-order mark, which takes a quarter of the memory that a `str` may."""
    encoding = encoding or _declared_encoding(data)
    if encoding is None and re.search(rb"[\x01-\x08\x0e-\x19]", data[:4096]):
        raise ValueError("it is neither text nor NumPy data; save the table as CSV, TSV, NPY or NPZ")
    if encoding is None and data.isascii():
        return data
    try:
        return data.decode(encoding or "utf-8").encode().removeprefix(codecs.BOM_UTF8)
    except UnicodeDecodeError as error:
        # One damaged byte among good UTF-8 is no reason to garble every other accent.
        if encoding is None and data.decode("utf-8", "ignore").isascii():
            text = as_utf8(data, "windows-1252")
            log.info("encoding: not UTF-8, so read as Windows-1252; --encoding names another")
            return text
        line = data[: error.start].decode(encoding or "utf-8", "replace").count("\n") + 1
        raise ValueError(f"line {line} is not valid {encoding or 'utf-8'}; mend it, or give --encoding") from error


def _declared_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # A table is mostly digits, which in UTF-16 have a zero for every other byte.
    for encoding, high in (("utf-16-le", data[1:4096:2]), ("utf-16-be", data[:4096:2])):
        if high.count(0) > len(high) / 2 and b"\0\0\0" not in data[:4096]:
            return encoding
    return None
