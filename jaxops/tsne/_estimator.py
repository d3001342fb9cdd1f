"""t-SNE as a scikit-learn estimator."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

try:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.neighbors import NearestNeighbors
    from sklearn.utils import Tags, check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("tsne.TSNE needs scikit-learn; install jaxops with its 'sklearn' extra") from error

from jaxops.tsne import _descent, _start
from jaxops.tsne._descent import placement
from jaxops.tsne._embed import through_stages
from jaxops.tsne._input import checks, frames, options, source
from jaxops.tsne._input.graph import Neighbors
from jaxops.tsne._input.schedule import Schedule
from jaxops.tsne._input.source import Features
from jaxops.tsne._input.space import METRICS, Space
from jaxops.tsne._result import Callback, Result
from jaxops.tsne._shards import Shards
from jaxops.tsne._types import Dense, DenseLike, Table, TableLike

_SYNONYMS = {"l2": "euclidean", "l1": "manhattan", "cityblock": "manhattan"}
_CHECK_EVERY = 50


def _completed(metric: object, params: dict[str, object] | None, x: Table) -> dict[str, object] | None:
    """SciPy takes these metrics' scales from the data, but scikit-learn's search wants them given."""
    if metric == "seuclidean" and not params:
        return {"V": np.var(x, 0, ddof=1)}
    if metric == "mahalanobis" and not params:
        return {"VI": np.linalg.inv(np.atleast_2d(np.cov(x.T)))}
    return params


class TSNE(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """`sklearn.manifold.TSNE`, computed by `embed`, with a `transform` for new rows. It needs the `sklearn` extra.

    Args:
        n_components: The map's dimensions.
        perplexity: The effective number of neighbours. One that is too high for the number of rows is lowered with a
            warning; from 11,586 rows on, it is refused.
        early_exaggeration: The factor of the attraction in the early phase. None takes the one that `embed` would.
        learning_rate: A number, or "auto" for that of `Schedule`.
        max_iter: The iterations of the early and the main phase together. None takes the length that `embed` would,
            which converges further than scikit-learn's 1,000 at the automatic rate.
        n_iter_without_progress: The main phase ends once the divergence has not fallen for more iterations than this.
            It is checked after every 50.
        min_grad_norm: It also ends once the norm of the gradient is at most this.
        metric: One of those of `nearest_neighbors`, or "precomputed". Any other, or a callable, goes to scikit-learn's
            search.
        metric_params: More arguments of the metric. Giving any selects scikit-learn's search.
        init: "pca", "random" or an (n, n_components) array; or, beyond scikit-learn, "spectral", "geodesic" or "auto",
            which unrolls curves and sheets.
        verbose: Unless it is 0, the divergence is printed after every 50 iterations.
        random_state: Seeds the start. None draws from NumPy's global generator.
        method: "exact", which uses all pairs for the affinities too, or "barnes_hut"; or, beyond scikit-learn, "fft" or
            "auto".
        angle: The accuracy of "barnes_hut", from 0 (exact) to 1.
        n_jobs: The workers of scikit-learn's search. It has no other effect.
        exaggeration: The factor of the attraction in the main phase, as in `Schedule`.
        dof: As for `embed`. None gives scikit-learn's kernel.

    Attributes:
        embedding_: The map, as a float32 NumPy array.
        kl_divergence_: Its KL divergence.
        n_iter_: The number of iterations that ran.
        learning_rate_: The learning rate of the early phase.
        result_: The `Result`. In 3 or more dimensions its map differs from `embedding_` by a constant factor.

    Examples:
        >>> blobs = np.random.default_rng(0).normal(size=(120, 20)) + 7 * np.eye(20)[np.arange(120) // 40]
        >>> TSNE(perplexity=10).fit_transform(blobs).shape
        (120, 2)
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        perplexity: float = 30.0,
        early_exaggeration: float | None = None,
        learning_rate: float | str = "auto",
        max_iter: int | None = None,
        n_iter_without_progress: int = 300,
        min_grad_norm: float = 1e-7,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: dict[str, object] | None = None,
        init: str | DenseLike = "auto",
        verbose: int = 0,
        random_state: int | np.random.RandomState | None = None,
        method: str = "auto",
        angle: float = 0.5,
        n_jobs: int | None = None,
        exaggeration: float = 1.0,
        dof: float | None = None,
    ) -> None:
        self.n_components = n_components
        self.perplexity = perplexity
        self.early_exaggeration = early_exaggeration
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.n_iter_without_progress = n_iter_without_progress
        self.min_grad_norm = min_grad_norm
        self.metric = metric
        self.metric_params = metric_params
        self.init = init
        self.verbose = verbose
        self.random_state = random_state
        self.method = method
        self.angle = angle
        self.n_jobs = n_jobs
        self.exaggeration = exaggeration
        self.dof = dof

    def fit(self, X: TableLike, y: object = None) -> "TSNE":
        """Embed the rows of `X`.

        Args:
            X: A dense or sparse table of shape (n, columns); or, with `metric="precomputed"`, distances of shape (n,
                n).
            y: Ignored.

        Returns:
            The estimator itself, with its fitted attributes.

        Examples:
            >>> x = np.random.default_rng(0).normal(size=(120, 20))
            >>> TSNE(perplexity=10).fit(x).embedding_.shape
            (120, 2)
        """
        x = self._validated(X, ensure_min_samples=2)
        n, n_components = x.shape[0], checks.count("TSNE", "n_components", self.n_components, 1)
        # scikit-learn's kernel is (1 + d² / v) ** -((v + 1) / 2), which is ours on a map of another scale.
        freedom = max(n_components - 1, 1)
        self._scale = math.sqrt(2 * freedom / (freedom + 1)) if self.dof is None else 1.0
        metric = _SYNONYMS.get(self.metric, self.metric) if isinstance(self.metric, str) else self.metric
        is_foreign = metric != "precomputed" and (metric not in METRICS or bool(self.metric_params))
        init = self.init if isinstance(self.init, str) else np.asarray(checks.unwrapped(self.init)) / self._scale
        checks.number("TSNE", "perplexity", self.perplexity, above=0)
        perplexities = options.perplexities("embed", self.perplexity)
        watch = options.Watch(self._convergence_check(), _CHECK_EVERY, progress=False)
        plan = options.plan(
            "embed",
            n,
            # Under scikit-learn's metrics the table gives a start only on request.
            has_features=isinstance(init, str) and init == "pca" if is_foreign else metric != "precomputed",
            perplexity=perplexities[0],
            n_components=n_components,
            init=init,
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
            phases=self._given_schedule(),
            method=self.method,
            dof=(freedom + 1) / 2 if self.dof is None else self.dof,
            angle=self.angle,
        )
        plan, self._search = plan._replace(schedule=self._of_max_iter(plan.schedule)), None
        k = source.neighbor_count(
            "embed", n, perplexities, n - 1 if self.method == "exact" else math.ceil(3 * perplexities[0])
        )
        if is_foreign:
            self._search = NearestNeighbors(
                metric=metric, metric_params=_completed(metric, self.metric_params, x), n_jobs=self.n_jobs
            ).fit(x)
            if isinstance(plan.init, str) and plan.init == "pca":
                noise = np.random.default_rng(plan.seed).standard_normal(plan.shape, np.float32)
                plan = plan._replace(init=_start.from_components(Features(*Space.fit("TSNE", x, "euclidean")), noise))
            near = self._search.kneighbors(n_neighbors=k)
            x, metric = source.converted("embed", Neighbors(*near[::-1]), "precomputed")[0], "precomputed"
        rows = source.for_affinities(
            "embed", x, perplexities, metric=str(metric), n_neighbors=None if is_foreign else k
        )
        self.result_ = through_stages(rows, "auto", plan, watch, Shards())
        self.embedding_ = self._rescaled(self.result_.embedding)
        self.kl_divergence_, self.n_iter_ = self.result_.kl_divergence, self.result_.iteration
        auto = _descent.auto_learning_rate(n, plan.schedule.early_exaggeration)
        self.learning_rate_ = auto if self.learning_rate == "auto" else self.learning_rate
        self._n_features_out = n_components
        return self

    def fit_transform(self, X: TableLike, y: object = None) -> np.ndarray:
        """Embed the rows of `X`, and return the map.

        Args:
            X, y: As for `fit`.

        Returns:
            `embedding_`, a float32 NumPy array of shape (n, n_components).

        Examples:
            >>> x = np.random.default_rng(0).normal(size=(120, 20))
            >>> TSNE(perplexity=10).fit_transform(x).dtype
            dtype('float32')
        """
        return self.fit(X).embedding_

    def transform(self, X: TableLike) -> np.ndarray:
        """Place new rows in the fitted map, which does not move.

        Args:
            X: A table with the fitted columns; or, with `metric="precomputed"`, the distances to the fitted rows.

        Returns:
            A float32 NumPy array of shape (new rows, n_components).

        Examples:
            >>> x = np.random.default_rng(0).normal(size=(120, 20))
            >>> TSNE(perplexity=10).fit(x).transform(x[:3] + 0.1).shape
            (3, 2)
        """
        check_is_fitted(self)
        x = self._validated(X, reset=False)
        if self._search is not None:
            x = Neighbors(*self._search.kneighbors(x, min(3 * int(placement.PERPLEXITY), len(self.embedding_)))[::-1])
        return self._rescaled(self.result_.transform(x))

    def __setstate__(self, state: dict[str, object]) -> None:
        """A pickle from the time of format 1 lacks these two arguments."""
        super().__setstate__({"exaggeration": 1.0, "dof": None} | state)

    def _validated(self, X: TableLike, **rules: object) -> Table:
        """scikit-learn's own check, since its users expect its errors and its record of the columns' names."""
        return validate_data(
            self,
            frames.unpacked("TSNE", checks.unwrapped(X)),
            accept_sparse="csr",
            dtype=[np.float64, np.float32],
            **rules,
        )

    def _rescaled(self, y: Dense) -> np.ndarray:
        return np.asarray(y) * np.float32(self._scale)

    def _given_schedule(self) -> Schedule:
        rate = self.learning_rate
        if not isinstance(rate, str):
            rate = checks.number("TSNE", "learning_rate", rate, above=0) / self._scale**2
        given = Schedule(exaggeration=self.exaggeration, learning_rate=rate)
        early = self.early_exaggeration
        return given if early is None else dataclasses.replace(given, early_exaggeration=early)

    def _of_max_iter(self, schedule: Schedule) -> Schedule:
        """The main phase takes up the difference. The early one shrinks only to leave it half, or its own length."""
        if self.max_iter is None:
            return schedule
        total = checks.count("TSNE", "max_iter", self.max_iter, 1)
        early = min(schedule.early_iterations, max(total // 2, total - schedule.iterations))
        return dataclasses.replace(schedule, early_iterations=early, iterations=total - early)

    def _convergence_check(self) -> Callback:
        """A callback that ends the main phase once the gradient is small or the divergence has stopped falling."""
        patience = checks.count("TSNE", "n_iter_without_progress", self.n_iter_without_progress, -1)
        min_norm = checks.number("TSNE", "min_grad_norm", self.min_grad_norm)
        best = math.inf, 0

        def has_converged(result: Result) -> bool:
            nonlocal best
            if self.verbose:
                print(f"[t-SNE] Iteration {result.iteration}: KL divergence {result.kl_divergence:.4f}")
            if result.iteration <= result.schedule.early_iterations:
                return False
            best = min(best, (result.kl_divergence, result.iteration))
            return result.iteration - best[1] > patience or float(result._run.state.gradient_norm) <= min_norm

        return has_converged

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.pairwise = tags.input_tags.positive_only = self.metric == "precomputed"
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
