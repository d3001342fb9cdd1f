"""Writes files so that a failure leaves the old one whole."""

import contextlib
import io
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


class _Checked(io.BufferedWriter):
    """Hides its descriptor. Given one, NumPy writes through C's buffers, and misses a failure to empty them."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation("fileno")


@contextlib.contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a new file beside `path`, which takes its place once the block has ended well and the data are on disk.

    At no time can anyone read the new file who could not read the old one.
    """
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    if (replaces := target.exists()) and not target.is_file():
        raise OSError(f"cannot write {path}: it exists and is not a regular file")
    partial, mode = target.with_name(f".{secrets.token_hex(8)}.partial"), 0o600 if replaces else 0o666
    try:
        with _Checked(raw := io.FileIO(partial, "x", opener=lambda name, flags: os.open(name, flags, mode))) as file:
            yield file
            file.flush()
            os.fsync(raw.fileno())
        if target.exists():
            _copy_access(target, partial)
        partial.replace(target)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(old: Path, new: Path) -> None:
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):
            os.chown(new, owner, group)
    if new.stat().st_gid == status.st_gid:
        shutil.copystat(old, new)  # with its access control list
        os.utime(new)
    else:
        # What one group was allowed does not pass to another.
        new.chmod(stat.S_IMODE(status.st_mode) & ~stat.S_IRWXG)
