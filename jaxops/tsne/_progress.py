"""A progress bar for each stage of a run."""

import contextlib
from collections.abc import Callable, Iterator

Report = Callable[[float], None]


def silent(done: float) -> None:
    """Report progress to nobody."""


def bar_class() -> type:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        raise ImportError("tsne: progress=True needs tqdm; install jaxops with its 'cli' extra") from None
    return tqdm


@contextlib.contextmanager
def bar(label: str, enabled: bool) -> Iterator[Report]:
    """Yield a function that takes the fraction of the stage that is done."""
    if not enabled:
        yield silent
        return
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    with bar_class()(total=1000, desc=label, bar_format=layout) as shown:
        yield lambda done: shown.update(round(1000 * done) - shown.n)
