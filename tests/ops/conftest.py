import pytest

from jaxops.forward import _guess, _logits, _slopes


@pytest.fixture
def small_head_tiles(monkeypatch):
    """The shapes that these tests use are theirs alone, so no compiled program has other tiles."""
    for kind, rows in [("cpu", None), ("accelerator", (7, 7))]:
        tiling = getattr(_logits.TILING, kind)._replace(logits=(1, 1), rows=rows, stored=10)
        monkeypatch.setitem(vars(_logits.TILING), kind, tiling)
    for name, size in [("_FEWEST_CLASSES", 16), ("_MOST_WEIGHTS", 16), ("_NARROW", 4)]:
        monkeypatch.setattr(_logits, name, size)
    monkeypatch.setattr(_slopes, "_ROWS_FOR_A_SLAB", 8)
    monkeypatch.setattr(_guess, "_SAMPLE", 4)
