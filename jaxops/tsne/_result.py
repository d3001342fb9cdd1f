"""The result of a run, and what can be done with it: place new points, save, load and resume."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np
from jax import Array
from jax.sharding import Mesh

from jaxops.tsne import _affinities, _neighbors, _progress, _storage
from jaxops.tsne._affinities import Affinities
from jaxops.tsne._descent import placement
from jaxops.tsne._descent.run import Run
from jaxops.tsne._input import options, source
from jaxops.tsne._input.graph import GraphLike
from jaxops.tsne._input.options import Watch
from jaxops.tsne._input.schedule import Schedule, completed
from jaxops.tsne._types import DenseLike, TableLike

Callback = Callable[["Result"], bool | None]


class Result:
    """A t-SNE map, finished or not. It never changes; get one from `embed` or `load`.

    Examples:
        >>> import numpy as np
        >>> from jaxops import tsne
        >>> x = np.random.default_rng(0).normal(size=(120, 20))
        >>> result = tsne.embed(x, perplexity=10)
        >>> result.embedding.shape, result.iteration == result.schedule.total
        ((120, 2), True)
    """

    def __init__(
        self, run: Run, kl_divergence: float | None = None, attachments: Mapping[str, np.ndarray] | None = None
    ) -> None:
        self._run, self._kl_divergence, self._attachments = run, kl_divergence, dict(attachments or {})

    def __repr__(self) -> str:
        return f"Result(shape={self._run.shape}, iteration={self.iteration} of {self.schedule.total})"

    @property
    def embedding(self) -> Array:
        """The map, of shape (n, n_components), in float32."""
        return self._run.embedding()

    @property
    def kl_divergence(self) -> float:
        """KL(P || Q) of the map, without exaggeration. Reading it first costs about two iterations."""
        if self._kl_divergence is None:
            with self._run.shards.active():
                self._kl_divergence = self._run.divergence()
        return self._kl_divergence

    @property
    def iteration(self) -> int:
        """How many iterations have run. The run is finished at `schedule.total`."""
        return self._run.iteration

    @property
    def schedule(self) -> Schedule:
        """The schedule that the run follows, with every value: those that were given and the automatic ones."""
        return self._run.schedule

    @property
    def affinities(self) -> Affinities:
        """The affinities, which `embed` accepts for another run on the same data."""
        return _affinities.trimmed(self._run.affinities)

    @property
    def attachments(self) -> dict[str, np.ndarray]:
        """The arrays that were saved along with the run."""
        return dict(self._attachments)

    def transform(self, x: TableLike | GraphLike, *, perplexity: float = placement.PERPLEXITY) -> Array:
        """Place new rows in the map. The fitted points do not move, and no new row affects another.

        Args:
            x: A table with the fitted data's columns, by name where both have names; or a `Neighbors` graph from the
                new rows to the fitted ones. If the map was fitted on distances or affinities, a matrix here holds
                distances to the fitted rows.
            perplexity: The effective number of fitted neighbours that place each row.

        Returns:
            Their places: a float32 array of shape (new rows, n_components).

        Examples:
            >>> import numpy as np
            >>> from jaxops import tsne
            >>> x = np.random.default_rng(0).normal(size=(120, 20))
            >>> result = tsne.embed(x, perplexity=10)
            >>> result.transform(x[:3] + 0.1).shape
            (3, 2)
        """
        run = self._run
        with run.shards.active():
            new = source.for_placement("transform", x, perplexity, run.space, run.shape[0])
            return placement.positions(run, new, _neighbors.among_fitted(new, run.points))

    def resume(
        self,
        schedule: Schedule | None = None,
        *,
        callback: Callback | None = None,
        callback_every: int = 50,
        progress: bool = False,
    ) -> "Result":
        """Go on to the end of the schedule. On a CPU the result has the bits of a run that was never stopped.

        Args:
            schedule: What to change, such as `Schedule(iterations=1000)`. What it leaves out keeps this run's value.
                The changed schedule takes over from the current iteration, and must reach beyond it.
            callback, callback_every, progress: As for `embed`.

        Returns:
            A new `Result`. This one stays as it is.

        Examples:
            >>> import numpy as np
            >>> from jaxops import tsne
            >>> x = np.random.default_rng(0).normal(size=(120, 20))
            >>> stopped = tsne.embed(x, perplexity=10, callback=lambda result: True)
            >>> stopped.iteration, stopped.resume().iteration
            (50, 300)
        """
        watch, run = options.watch("resume", callback, callback_every, progress), self._run
        schedule = completed("resume", schedule, run.schedule)
        if schedule != run.schedule and schedule.total <= run.iteration:
            raise ValueError(
                f"resume: {run.iteration} iterations have run and the new schedule has {schedule.total}, so it "
                "would change nothing; raise its iterations or late_iterations"
            )
        return self._at(dataclasses.replace(run, schedule=schedule))._finished(watch)

    def _finished(self, watch: Watch) -> "Result":
        run, total, (callback, every, progress) = self._run, self.schedule.total, watch
        with run.shards.active(), _progress.bar("descent", progress) as report:
            while (done := run.iteration) < total:
                due = total if callback is None else min(done - done % every + every, total)
                run = run.advanced(stop := min(done + run.burst, due))
                if not run.is_finite():
                    raise FloatingPointError(
                        f"tsne: the gradient is not finite by iteration {stop}; "
                        "start from a smaller map, or lower the learning rate or the exaggeration"
                    )
                report(stop / total)
                if callback is not None and stop == due and run.shards.any(_stops(callback(self._at(run)))):
                    break
            # Between processes it is a collective, so it cannot wait until one of them asks.
            return self._at(run, run.divergence() if run.shards.spans_processes else None)

    def save(self, path: _storage.Path, *, attachments: Mapping[str, DenseLike] | None = None) -> None:
        """Write all that `transform` and `resume` need to `path`, atomically. On several hosts, all must call it.

        The file holds the fitted data.

        Args:
            path: The file to write, a NumPy archive. It is replaced if it exists.
            attachments: Named arrays of numbers or text to keep with the run, such as labels, beside those that it has.

        Examples:
            >>> import tempfile
            >>> import numpy as np
            >>> from jaxops import tsne
            >>> x = np.random.default_rng(0).normal(size=(120, 20))
            >>> result = tsne.embed(x, perplexity=10)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     result.save(f"{folder}/run.npz", attachments={"labels": np.arange(120) % 3})
            ...     list(tsne.load(f"{folder}/run.npz").attachments)
            ['labels']
        """
        arrays = options.attachments("save", {**self._attachments, **dict(attachments or {})})
        _storage.save(path, self._run, self.kl_divergence, arrays)

    def _at(self, run: Run, kl_divergence: float | None = None) -> "Result":
        return Result(run, kl_divergence, self._attachments)


def load(path: _storage.Path, *, mesh: Mesh | None = None) -> Result:
    """Read what `Result.save` wrote, without pickle.

    Args:
        path: The file.
        mesh: Share the run between all the devices of this mesh, as `embed` does.

    Returns:
        The `Result`, which can be resumed and can place new rows.

    Raises:
        ValueError: If the file is damaged, or of a newer format.

    Examples:
        >>> import tempfile
        >>> import numpy as np
        >>> from jaxops import tsne
        >>> x = np.random.default_rng(0).normal(size=(120, 20))
        >>> result = tsne.embed(x, perplexity=10)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     result.save(f"{folder}/run.npz")
        ...     tsne.load(f"{folder}/run.npz")
        Result(shape=(120, 2), iteration=300 of 300)
    """
    shards = options.shards(mesh)
    with shards.active():
        return Result(*_storage.load(path, shards))


def _stops(answer: object) -> bool:
    """Only True stops a run, so that a callback may end in a call that returns something else."""
    return getattr(answer, "dtype", type(answer)) == bool and bool(answer)  # noqa: E721 (dtypes compare by ==)
