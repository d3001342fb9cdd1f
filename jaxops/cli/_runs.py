"""Saved runs: what the command keeps with one, and saving it on the way and when interrupted."""

import dataclasses
import math
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from jaxops.cli import _outputs
from jaxops.cli._messages import log
from jaxops.cli._read import Text, arrays

if TYPE_CHECKING:
    from jaxops.tsne import Result

# An interrupted run loses fewer iterations than this.
_STRIDE = 10


@dataclasses.dataclass(frozen=True)
class Context:
    """What a run needs besides its map, kept in its attachments. A run that was saved from Python may have none.

    Attributes:
        scale: What --standardize subtracted from each column, and divided it by.
    """

    features: list[str]
    ids: Text | None
    labels: Text | None
    scale: np.ndarray | None

    def attachments(self) -> dict[str, ArrayLike]:
        arrays: dict[str, ArrayLike | None] = {"scale": self.scale}
        arrays["features"] = np.array(self.features, object) if self.features else None
        for key, text in (("ids", self.ids), ("labels", self.labels)):
            if text is not None:
                arrays |= {key: np.array(text.cells, object), f"{key}_name": text.name}
        return {key: value for key, value in arrays.items() if value is not None}

    @classmethod
    def of(cls, result: "Result") -> "Context":
        saved, rows = result.attachments, result.affinities.shape[0]

        def text(key: str) -> Text | None:
            if key not in saved:
                return None
            if saved[key].shape != (rows,):
                raise ValueError(f"the run's {key} must be one for each of its {rows:,} rows, got {saved[key].shape}")
            return Text(str(saved.get(f"{key}_name", key.removesuffix("s"))), arrays.as_text(saved[key]))

        features = arrays.as_text(saved["features"].ravel()) if "features" in saved else []
        return cls(features, text("ids"), text("labels"), saved.get("scale"))


def descend(
    start: Callable[..., "Result"], path: str | None, every: int | None, context: Context
) -> tuple["Result", list[str]]:
    """Call `embed` or `resume` as `start`. Save to `path` at the end, every so many iterations, and on Ctrl-C.

    A failure to save does not cost the map. That of the last save is returned beside it.
    """
    if path is None:
        return start(), []
    attachments = context.attachments()
    latest: Result | None = None

    def save(result: "Result") -> list[str]:
        try:
            result.save(path, attachments=attachments)
        except (OSError, MemoryError) as error:
            return [_outputs.failure(path, error)]
        return []

    def watch(result: "Result") -> None:
        nonlocal latest
        latest = result
        if every and result.iteration % every == 0 and result.iteration < result.schedule.total:
            for failure in save(result):
                log.warning(f"{failure}; going on without the checkpoint at iteration {result.iteration}")

    try:
        result = start(callback=watch, callback_every=math.gcd(every or _STRIDE, _STRIDE))
        failures = save(result)
    except KeyboardInterrupt as interrupt:
        if latest is None:
            interrupt.add_note("the descent had made no progress to save")
        else:
            saved = f"saved iteration {latest.iteration} of {latest.schedule.total}"
            interrupt.add_note("; ".join(save(latest) or [saved, f"go on with --resume {shlex.quote(path)}"]))
        raise
    if not failures:
        log.info(f"saved {path}")
    return result, failures
