from jaxops._core.backend import ByBackend
from jaxops.rewrite._views import size


def attention(found):
    small = "small" if min(size(found.layout.queries), size(found.layout.keys)) < 128 else None
    return ByBackend(small, small)


def head(node, classes, calls, is_reduced):
    small = "small" if classes < 1024 else None
    return ByBackend(small, small)
