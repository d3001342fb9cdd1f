import io
import sys

import numpy as np
import pytest
from matplotlib.figure import Figure

from jaxops import plot


def points(n):
    return np.random.default_rng(0).normal(size=(n, 2))


def draw(*args, **options):
    return plot.scatter(*args, ax=Figure().add_subplot(), **options)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def svg(ax):
    ax.figure.savefig(file := io.StringIO(), format="svg")
    return file.getvalue()


@pytest.mark.parametrize("classes", [2, 20, 30])
def test_every_point_has_its_classs_colour_in_the_legend(classes):
    labels = [f"c{i}" for i in np.random.default_rng(classes).permutation(90) % classes]
    ax = draw(np.column_stack([np.arange(90), np.zeros(90)]), labels)
    assert legend(ax) == [f"c{i}" for i in range(classes)]
    key = {name: tuple(h.get_color()[:3]) for name, h in zip(legend(ax), ax.get_legend().legend_handles, strict=True)}
    assert len(set(key.values())) == classes
    (dots,) = ax.collections
    rows = dots.get_offsets()[:, 0].astype(int).tolist()
    assert sorted(rows) == list(range(90)) != rows
    assert [tuple(colour[:3]) for colour in dots.get_facecolors()] == [key[labels[row]] for row in rows]


def test_the_aspect_is_equal_and_every_point_is_inside():
    y = points(50) * [100, 1]
    ax = draw(y)
    assert ax.get_aspect() == 1
    assert np.ptp(ax.get_xlim()) == pytest.approx(np.ptp(ax.get_ylim()))
    assert ax.get_xlim()[0] < y[:, 0].min() < y[:, 0].max() < ax.get_xlim()[1]
    assert draw([[3, 3]]).get_xlim() == (2, 4)


def test_more_points_are_smaller_and_then_rasterised():
    few, many = (draw(points(n)).collections[0] for n in (100, 20_000))
    assert few.get_sizes()[0] > 10 * many.get_sizes()[0]
    assert (few.get_rasterized(), many.get_rasterized()) == (False, True)
    assert draw(points(5), size=3).collections[0].get_sizes() == [9]


@pytest.mark.parametrize(
    ("labels", "continuous", "has_bar"),
    [
        (np.arange(40) % 20, None, False),
        (np.arange(40), None, True),
        (np.arange(40) % 11 / 2, None, True),
        (np.arange(40) % 3 / 2, None, False),
        (np.arange(40) % 3, True, True),
        (np.arange(40), False, False),
        ([None, *range(39)], None, True),
    ],
)
def test_numbers_get_a_legend_or_a_colour_bar(labels, continuous, has_bar):
    ax = draw(points(40), labels, continuous=continuous)
    assert (len(ax.child_axes) == 1, ax.get_legend() is None) == (has_bar, has_bar)


def test_an_outlier_does_not_take_the_whole_colour_bar():
    ax = draw(points(200), [*np.linspace(0, 1, 199), 1e6])
    assert ax.child_axes[0].get_ylim() == pytest.approx((0, 1), abs=0.02)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["b", "", "a"], ["a", "b"]),
        (["b", np.nan, "a"], ["a", "b"]),
        ([10, None, -2], ["-2", "10"]),
        (np.float32([0.1, np.nan, 1]), ["0.1", "1"]),
    ],
)
def test_missing_labels_have_their_own_entry(labels, expected):
    assert legend(draw(points(3), labels)) == [*expected, "(no label)"]


def test_many_classes_are_named_on_the_map():
    labels = np.repeat(np.arange(49), 3)
    ax = draw(np.column_stack(np.divmod(labels, 7)), labels, continuous=False)
    assert legend(ax)[30:] == ["and 19 more"]
    assert {text.get_text(): text.get_position() for text in ax.texts} == {str(i): divmod(i, 7) for i in range(49)}


def test_text_is_not_markup():
    broken = r"$\nonsense{$"
    ax = draw(points(3), [broken, "_hidden", "a\x00b"], title=broken, label_name=broken)
    assert legend(ax) == [broken, "_hidden", "a b"]
    assert svg(ax).count(broken) == 3
    assert broken in svg(draw(points(3), [1, 2, 3], continuous=True, label_name=broken))


def test_highlighted_points_are_on_top():
    back, top = draw(points(50), highlight=np.arange(50) == 7).collections
    np.testing.assert_array_equal(top.get_offsets(), points(50)[7:8])
    assert top.get_sizes() > back.get_sizes()
    assert top.get_facecolors()[0, 3] > back.get_facecolors()[0, 3]


@pytest.mark.parametrize(
    ("y", "options", "error", "message"),
    [
        (np.zeros((4, 3)), {}, ValueError, r"shape \(n, 2\).*got \(4, 3\)"),
        ([[0, 0], [np.nan, 1]], {}, ValueError, "finite.*row 1"),
        (points(3), {"labels": [1, 2]}, ValueError, r"labels must have shape \(3,\)"),
        (points(2), {"labels": ["a", "b"], "continuous": True}, TypeError, "must be numbers"),
        (points(2), {"highlight": [0, 1]}, TypeError, "boolean mask"),
        (points(2), {"size": 0}, ValueError, "size must be above 0"),
    ],
)
def test_bad_arguments(y, options, error, message):
    with pytest.raises(error, match=message):
        draw(y, **options)


def test_without_matplotlib_it_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.colors", None)
    with pytest.raises(ImportError, match="'cli' extra"):
        plot.scatter(points(3))
