"""Draws a two-dimensional map. Needs matplotlib, from the `cli` extra."""

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = ["scatter"]

_Labels: TypeAlias = ArrayLike | Sequence[object]

_UNLABELLED = (0.72, 0.72, 0.72, 1.0)
_MAX_PALETTE = 20
_MAX_LEGEND = 30
_MAX_NAMES_ON_MAP = 120
_MAX_TEXT = 32
# Far wider than any page.
_MAX_SIZE = 10_000
# Above this, an SVG or PDF holds the points as an image; as shapes they would take 100 bytes each.
_MAX_VECTOR_POINTS = 5000
# Matplotlib's own font has no Chinese, Japanese or Korean.
_FALLBACK_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic")


def scatter(
    embedding: ArrayLike,
    labels: _Labels | None = None,
    *,
    ax: "Axes | None" = None,
    title: str | None = None,
    label_name: str | None = None,
    continuous: bool | None = None,
    highlight: ArrayLike | None = None,
    size: float | None = None,
) -> "Axes":
    """Draw a map with equal aspect, points sized for their number, and a legend or a colour bar.

    The points are drawn in a fixed shuffled order, so that no class hides another. Text is never read as math markup.

    Args:
        embedding: The points, of shape (n, 2).
        labels: A class or a number for each point. None, NaN and "" are missing, and grey.
        ax: Where to draw; by default in a new pyplot figure.
        title: Goes above the map.
        label_name: Goes on the legend or the colour bar.
        continuous: Whether the labels lie on a colour bar. By default numbers do if they take more than 20 values, or
            more than 10 of which some are not whole.
        highlight: A boolean mask of points to draw larger and on top, such as new points. The others turn pale.
        size: The points' diameter, in typographic points.

    Returns:
        The axes. `ax.figure.savefig(path, bbox_inches="tight")` saves them with their legend.

    Examples:
        >>> from matplotlib.figure import Figure
        >>> ax = scatter([[0, 0], [1, 2], [3, 1]], ["b", "a", "b"], ax=Figure().add_subplot())
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['a', 'b']
    """
    try:
        import matplotlib.colors
    except ImportError:
        raise ImportError("jaxops.plot needs matplotlib; install jaxops with its 'cli' extra") from None
    points = _checked_points(embedding)
    n = len(points)
    labels = None if labels is None else _one_each("labels", labels, n)
    front = np.zeros(n, bool) if highlight is None else _one_each("highlight", highlight, n)
    if front.dtype != bool:
        raise TypeError(f"scatter: highlight must be a boolean mask, got dtype {front.dtype}")
    if size is not None and not 0 < size <= _MAX_SIZE:
        raise ValueError(f"scatter: size must be above 0 and at most {_MAX_SIZE:,}, got {size}")
    if continuous and (labels is None or labels.dtype.kind not in "biuf"):
        raise TypeError(f"scatter: continuous labels must be numbers, got {None if labels is None else labels.dtype}")

    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=(7.5, 6), layout="compressed").add_subplot()
    _frame(ax, points, title)
    if labels is None:
        colours = np.tile(matplotlib.colors.to_rgba("C0"), (n, 1))
    elif _is_continuous(labels) if continuous is None else continuous:
        colours = _colour_bar(ax, labels.astype(float), label_name)
    else:
        colours = _legend(ax, points, labels, label_name)
    _draw(ax, points, colours, front, size)
    return ax


def _checked_points(embedding: ArrayLike) -> np.ndarray:
    points = np.asarray(embedding, float)
    if points.ndim != 2 or points.shape[1] != 2 or not len(points):
        raise ValueError(f"scatter: embedding must have shape (n, 2) with n of 1 or more, got {points.shape}")
    if not (finite := np.isfinite(points).all(1)).all():
        raise ValueError(f"scatter: embedding must be finite, got {points[finite.argmin()]} at row {finite.argmin()}")
    return points


def _one_each(name: str, values: _Labels, n: int) -> np.ndarray:
    array = np.asarray(values)
    if array.shape != (n,):
        raise ValueError(f"scatter: {name} must have shape ({n},), one for each point, got {array.shape}")
    if array.dtype == object and all(item is None or isinstance(item, int | float) for item in array):
        return array.astype(float)
    # NumPy would turn the NaN in a list of strings into "nan".
    return np.array(values, object) if array.dtype.kind == "U" else array


def _is_continuous(labels: np.ndarray) -> bool:
    if labels.dtype.kind not in "iuf":
        return False
    values = np.unique(labels[np.isfinite(labels)])
    return len(values) > (10 if (values % 1).any() else _MAX_PALETTE)


def _plain() -> dict[str, Any]:
    """The properties of text that is shown as it is."""
    from matplotlib import font_manager, rcParams

    installed = set(font_manager.get_font_names())
    family = [*rcParams["font.family"], *(name for name in _FALLBACK_FONTS if name in installed)]
    return {"parse_math": False, "usetex": False, "fontfamily": family}


def _printable(text: str, limit: int = _MAX_TEXT) -> str:
    text = "".join(char if char.isprintable() else " " for char in text)
    # The middle goes, since long names tend to differ at their ends.
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[1 - limit // 2 :]}"


def _frame(ax: "Axes", points: np.ndarray, title: str | None) -> None:
    """A square around the points, without ticks: a map's coordinates mean nothing."""
    low, high = points.min(0), points.max(0)
    (x, y), reach = (low + high) / 2, 0.53 * (high - low).max() or 1.0
    ax.set(xlim=(x - reach, x + reach), ylim=(y - reach, y + reach), aspect="equal", xticks=[], yticks=[])
    ax.spines[:].set_color("0.85")
    if title is not None:
        ax.set_title(_printable(title, 100), **_plain())


def _colour_bar(ax: "Axes", values: np.ndarray, name: str | None) -> np.ndarray:
    from matplotlib import cm, colormaps, colors

    known = values[np.isfinite(values)]
    low, high = (known.min(), known.max()) if len(known) else (0, 1)
    # A few outliers would leave every other point one colour.
    inner = np.percentile(known, [1, 99], method="nearest") if len(known) else (low, high)
    span = inner[1] - inner[0]
    below, above = bool(0 < span < inner[0] - low), bool(0 < span < high - inner[1])
    norm = colors.Normalize(inner[0] if below else low, inner[1] if above else high)
    scale = cm.ScalarMappable(norm, colormaps["viridis"].with_extremes(bad=_UNLABELLED))
    extend = ("neither", "min", "max", "both")[below + 2 * above]
    bar = ax.figure.colorbar(scale, cax=ax.inset_axes((1.03, 0.15, 0.03, 0.7)), extend=extend)
    bar.set_label(_printable(name or ""), **_plain())
    return scale.to_rgba(np.ma.masked_invalid(values))


def _classes(labels: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The classes' names in natural order, and each point's class; -1 where the label is missing."""

    def name(label: object) -> str:
        if label is None or repr(label) in ("nan", "<NA>", "NaT"):
            return ""
        return f"{label:.15g}" if isinstance(label, float) else str(label)

    def natural(text: str) -> tuple[object, ...]:
        if re.fullmatch(r"-?\d+(\.\d+)?", text):
            return 0, float(text), text
        return (
            1,
            [(len(part), part) if i % 2 else part.casefold() for i, part in enumerate(re.split(r"(\d+)", text))],
            text,
        )

    # Through text, a float32 of 0.1 stays 0.1.
    cells = (labels.astype(str).astype(float) if labels.dtype.kind == "f" else labels).tolist()
    texts = [cell if type(cell) is str else name(cell) for cell in cells]
    names = sorted(set(texts) - {""}, key=natural)
    codes = {text: code for code, text in enumerate(names)} | {"": -1}
    return names, np.array([codes[text] for text in texts])


def _palette(count: int) -> np.ndarray:
    from matplotlib import colormaps, colors

    if count <= _MAX_PALETTE:
        # The strong colours first; and for a grey, which stands for a missing label, two others.
        paired = colormaps["tab20"](np.arange(20))
        paired[14:16] = colors.to_rgba_array(["#1b2a6b", "#00875a"])
        return np.concatenate([paired[::2], paired[1::2]])[:count]
    # Steps of the golden ratio keep the hues of nearby classes far apart.
    i = np.arange(count)
    hsv = np.stack([i * 0.618034 % 1, np.take([0.85, 0.55, 0.9], i % 3), np.take([0.9, 0.85, 0.6], i % 3)], 1)
    return colors.to_rgba_array(colors.hsv_to_rgb(hsv))


def _legend(ax: "Axes", points: np.ndarray, labels: np.ndarray, name: str | None) -> np.ndarray:
    from matplotlib.lines import Line2D

    names, codes = _classes(labels)
    palette = np.concatenate([_palette(len(names)), [_UNLABELLED]])
    largest = np.argsort(-np.bincount(codes[codes >= 0], minlength=len(names)), kind="stable")
    entries: list[tuple[str, Any]] = [(names[i], palette[i]) for i in sorted(largest[:_MAX_LEGEND])]
    if len(names) > _MAX_LEGEND:
        entries.append((f"and {len(names) - _MAX_LEGEND:,} more", "none"))
    if (codes < 0).any():
        entries.append(("(no label)", _UNLABELLED))
    legend = ax.legend(
        [Line2D([], [], linestyle="", marker="o", color=colour) for _, colour in entries],
        ["-"] * len(entries),  # set below, since matplotlib may skip a label that starts with "_"
        loc="center left",
        bbox_to_anchor=(1, 0.5),
        frameon=False,
        fontsize="medium" if len(entries) <= 12 else "small",
        labelspacing=0.5 if len(entries) <= 20 else 0.25,
        handletextpad=0.2,
        alignment="left",
        title=_printable(name or ""),
    )
    plain = _plain()
    legend.get_title().set(**plain)
    for text, (entry, _) in zip(legend.get_texts(), entries, strict=True):
        text.set(text=_printable(entry), **plain)
    if len(names) > _MAX_PALETTE:
        _name_clusters(ax, [(names[i], points[codes == i]) for i in largest[:_MAX_NAMES_ON_MAP]])
    return palette[codes]


def _name_clusters(ax: "Axes", classes: list[tuple[str, np.ndarray]]) -> None:
    """So many colours cannot be told apart, so write each compact class's name on it, where there is room."""
    from matplotlib.patheffects import withStroke

    extent, plain, font = np.ptp(ax.get_xlim()), _plain(), 7
    em = font * extent / _side(ax)
    taken: list[tuple[np.ndarray, np.ndarray]] = []
    for name, members in classes:
        text, center = _printable(name, 20), np.median(members, axis=0)
        half = em * np.array([0.32 * len(text), 0.6])
        is_compact = np.median(np.hypot(*(members - center).T)) < 0.1 * extent
        if is_compact and not any((abs(center - other) < half + reach).all() for other, reach in taken):
            taken.append((center, half))
            halo = [withStroke(linewidth=1.8, foreground="white")]
            ax.text(center[0], center[1], text, size=font, ha="center", va="center", path_effects=halo, **plain)


def _side(ax: "Axes") -> float:
    """The side of the map, in typographic points."""
    return min(ax.bbox.width, ax.bbox.height) * 72 / ax.figure.dpi


def _draw(ax: "Axes", points: np.ndarray, colours: np.ndarray, front: np.ndarray, size: float | None) -> None:
    def diameter(count: int) -> float:
        return size or float(np.clip(0.15 * _side(ax) / count**0.42, 0.55, 7))

    n = len(points)
    order = np.random.default_rng(0).permutation(n)
    back, top = order[~front[order]], order[front[order]]
    # Translucent points show the density where they pile up.
    opacity = float(np.interp(math.log10(n), [2, 4, 5, 6], [0.9, 0.75, 0.5, 0.15])) * (0.35 if len(top) else 1)
    for rows, width, alpha, edge in ((back, diameter(n), opacity, 0), (top, 1.3 * diameter(n), 1, 0.12)):
        if len(rows):
            width = max(width, 0.6 * diameter(len(rows))) if edge else width
            ax.scatter(
                points[rows, 0],
                points[rows, 1],
                s=width**2,
                facecolors=colours[rows] * [1, 1, 1, alpha],
                edgecolors="black" if edge else "none",
                linewidths=edge * width,
                rasterized=len(rows) > _MAX_VECTOR_POINTS,
            )
