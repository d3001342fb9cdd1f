import logging

import pytest

from jaxops.cli import _advice, _read


@pytest.fixture
def quietly(tmp_path, caplog):
    """Reads a file's contents as the command does, and gives the table with what `--quiet` would still print."""

    def quietly(contents, **flags):
        (path := tmp_path / "data").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        caplog.clear()
        table = _read.read_table(str(path), options := _read.Options(**{"max_bytes": 2**24} | flags))
        _advice.on_reading(table, options, None)
        _advice.on_distances(table)
        return table, "\n".join(record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)

    return quietly
