"""Files that can be read in two ways. Each doubt is refused or warned of, with a flag that settles it."""

import csv
import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(12, 3)) * [1, 2, 3] + [5, 0, -20]).round(2)
WIDE = RNG.normal(size=(12, 40)).round(4)
IDS = [f"s{i}" for i in range(12)]
FRAME = pd.DataFrame(X, pd.Index(IDS, name="name"), list("abc"))


def written(rows, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows(rows)
    return text.getvalue()


def test_a_clean_table_raises_no_doubt(quietly):
    assert quietly(FRAME.assign(kind=["average", "N", "max"] * 4).to_csv())[1] == ""


class TestFirstRow:
    @pytest.mark.parametrize("separator", ",;\t")
    @pytest.mark.parametrize("first", [["cat", "", "", ""], ["New York", "NA", "", ""], ["cat", "ND", "ND", "ND"]])
    def test_one_without_numbers_is_no_title(self, quietly, first, separator):
        contents = written([first, *FRAME.itertuples()], separator)
        with pytest.raises(ValueError, match=r"line 1(, column 2: .*--skip-lines| could be a header or a faulty row)"):
            quietly(contents)
        np.testing.assert_array_equal(quietly(contents, skip_lines=1)[0].x, X)

    @pytest.mark.parametrize("separator", " \t")
    def test_nor_is_one_whose_blanks_were_trimmed(self, quietly, separator):
        with pytest.raises(ValueError, match=r"line 1, which starts 'cat', has 1 field .* --skip-lines"):
            quietly(written([["cat"], *FRAME.itertuples()], separator))

    def test_nor_is_one_that_has_only_its_label(self, quietly):
        with pytest.raises(ValueError, match="line 1, column 1: the cell is empty"):
            quietly(written([["", "", "", "cat"], *([*row, "dog"] for row in X)]))

    def test_a_word_above_numbers_is_a_title(self, quietly):
        np.testing.assert_array_equal(quietly(written([["Results", "", ""], *X]))[0].x, X)


SUMMARIES = {
    "mean and SD": FRAME.agg(["mean", "std"]).set_axis(["Mean", "SD"]),
    "rounded": FRAME.agg(["mean", "std"]).round(1).set_axis(["Average:", "Std. Dev."]),
    "sum": FRAME.agg(["sum"]).set_axis(["Grand Total"]),
    "many": FRAME.agg(["median", "sem", "var", "min", "max", "count"]).rename({"count": "N"}),
    "describe": FRAME.describe(),
}
NUMBERED = {
    "text": FRAME,
    "id": FRAME.set_axis(pd.Index(np.arange(12) ** 2 + 100, name="id")),
    "unnamed": FRAME.reset_index(drop=True),
    "patient": FRAME.set_axis(pd.Index(np.arange(12) ** 2 + 100, name="patient")),
}


class TestSummaries:
    @pytest.mark.parametrize("summary", SUMMARIES.values(), ids=SUMMARIES)
    @pytest.mark.parametrize("frame", NUMBERED.values(), ids=NUMBERED)
    @pytest.mark.parametrize("order", [1, pytest.param(-1, marks=pytest.mark.slow)], ids=["below", "above"])
    def test_they_are_left_out(self, quietly, summary, frame, order):
        table, said = quietly(pd.concat([frame, summary][::order]).to_csv(index_label=frame.index.name))
        np.testing.assert_array_equal(table.x, X)
        assert table.ids.cells == list(map(str, frame.index))
        assert table.lines[0] == (2 if order == 1 else 2 + len(summary))
        assert f" {14 if order == 1 else 2}" in said.partition(" left out (a summary")[0]
        assert "--summary-rows" in said

    def test_one_far_below_counted_rows_is_left_out(self, quietly):
        x = np.tile(X, (50, 1))
        rows = [["No", *"abc"], *([i + 1, *row] for i, row in enumerate(x)), ["Total", *x.sum(0)]]
        np.testing.assert_array_equal(quietly(written(rows))[0].x, x)

    def test_the_flag_settles_it_either_way(self, quietly):
        contents = FRAME.to_csv() + written([["Mean", *X.mean(0)], ["CV", *(100 * X.std(0) / X.mean(0))]])
        table, said = quietly(contents)
        assert table.ids.cells == [*IDS, "CV"]
        assert "line 15 ('CV') may sum up other rows, but will be mapped" in said
        assert quietly(contents, summary_rows="drop")[0].ids.cells == IDS
        table, said = quietly(contents, summary_rows="keep")
        assert (table.ids.cells, said) == ([*IDS, "Mean", "CV"], "")

    @pytest.mark.parametrize("name", ["Subtotal", "Mean", "Total"])
    def test_those_of_groups_are_pointed_out(self, quietly, name):
        rows = [row for half in (FRAME[:6], FRAME[6:]) for row in (*half.itertuples(), [name, *half.sum()])]
        assert f"lines 7, 14 ('{name}') may sum up other rows" in quietly(written(rows))[1]

    @pytest.mark.parametrize("last", [["Итого", *X.sum(0)], ["", *X.mean(0)]], ids=["sum", "mean"])
    def test_one_under_any_name_is_pointed_out(self, quietly, last):
        assert "line 14 (the sum or mean of the rows above)" in quietly(FRAME.to_csv() + written([last]))[1]

    def test_a_state_called_sd_stays_above_a_total(self, quietly):
        states = FRAME.rename({"s9": "SD"})
        table, said = quietly(states.to_csv() + written([["Total", *X.sum(0)]]))
        assert table.ids.cells == list(states.index)
        assert "SD" not in said


class TestNames:
    WHOLE = RNG.permutation(100)[:36].reshape(12, 3)

    @pytest.mark.parametrize("names", [["pos_x", "y", "z"], ["y", "height", "width"]])
    def test_a_y_that_does_not_repeat_is_a_feature(self, quietly, names):
        assert quietly(written([names, *self.WHOLE]))[0].features == names

    @pytest.mark.parametrize("name", ["row", "index", "sample", "target", "group"])
    def test_a_measurement_that_loses_its_place_to_its_name_is_pointed_out(self, quietly, name):
        contents = written([["a", name, "b"], *self.WHOLE])
        assert f"column '{name}' is taken for the" in quietly(contents)[1]
        assert "--keep" in quietly(contents)[1]
        table, said = quietly(contents, keep=[name])
        assert table.x.shape == (12, 3)
        assert name not in said

    @pytest.mark.parametrize(("name", "values"), [("y", [0, 1, 2] * 4), ("year", range(2000, 2012))])
    def test_so_is_one_that_loses_it_to_its_values(self, quietly, name, values):
        contents = FRAME.assign(**{name: values}).to_csv(index=False)
        assert f"column '{name}' is taken for the" in quietly(contents)[1]
        assert quietly(contents, label=name)[1] == ""

    def test_plain_ids_and_classes_are_not(self, quietly):
        assert quietly(FRAME.assign(no=range(1, 13), target=[0, 1] * 6).to_csv(index=False))[1] == ""


DISTANCES = cdist(X, X)


def saved(save, x):
    save(file := io.BytesIO(), x)
    return file.getvalue()


class TestSquares:
    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("x", "kind"),
        [
            (DISTANCES.round(2), "distances"),
            (np.tril(DISTANCES), "distances"),
            (DISTANCES * RNG.uniform(1, 2, (12, 12)), "distances"),
            (cdist(WIDE, WIDE, "cosine"), "distances"),
            (np.corrcoef(WIDE).round(3), "correlations"),
            (np.cov(WIDE), "correlations"),
        ],
    )
    @pytest.mark.parametrize(
        "write",
        [
            written,
            lambda x: pd.DataFrame(x).to_csv(),
            lambda x: pd.DataFrame(x, IDS, IDS).to_csv(sep="\t"),
            lambda x: pd.DataFrame(x, IDS, IDS).to_csv(index=False),
            lambda x: pd.DataFrame(x, np.arange(12) ** 2).to_csv(header=False),
            lambda x: saved(np.save, x),
            lambda x: saved(scipy.sparse.save_npz, scipy.sparse.csr_array(x)),
        ],
        ids=["bare", "numbered", "named", "header", "numeric ids", "NPY", "sparse"],
    )
    def test_they_are_pointed_out(self, quietly, x, kind, write):
        said = quietly(write(x))[1]
        assert f"looks like {kind}" in said
        assert "--metric precomputed" in said

    def test_features_that_happen_to_be_square_are_not(self, quietly):
        assert quietly(written(abs(WIDE[:, :12])))[1] == ""


def joined(separator, form="{}"):
    return lambda row: form.format(separator.join(map(str, row)))


SPELLINGS = {
    "braces": joined(",", "{{{}}}"),
    "tuple": lambda row: tuple(row.tolist()),
    "R": joined(", ", "c({})"),
    "NumPy": repr,
    "NumPy with dtype": lambda row: repr(row.astype(np.float32)),
    "a batch of one": lambda row: repr(row[None]),
    "JAX": joined(",\n      ", "Array([{}], dtype=float32)"),
    "torch": joined(",\n        ", "tensor([{}], device='cuda:0', grad_fn=<SelectBackward0>)"),
    "torch's scalars": lambda row: "[" + ", ".join(f"tensor({value})" for value in row) + "]",
    "TensorFlow": lambda row: f"tf.Tensor({row}, shape=({len(row)},), dtype=float32)",
    "strings": lambda row: list(map(str, row)),
    "spaces": joined(" "),
    "commas": joined(","),
    "commas and spaces": joined(", "),
    "semicolons": joined(";"),
    "bars": joined("|"),
}


class TestLists:
    @pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
    @pytest.mark.parametrize("x", [X, WIDE], ids=["short", "long"])
    @pytest.mark.parametrize("separator", [",", pytest.param("\t", marks=pytest.mark.slow)])
    def test_every_spelling_gives_the_vectors(self, quietly, spell, x, separator):
        rows = ([i, 2000 + i % 5, spell(row)] for i, row in enumerate(x))
        table, said = quietly(written([["id", "year", "v"], *rows], separator))
        np.testing.assert_array_equal(table.x, x)
        assert "'year' not used" in said

    def test_spaced_ones_need_no_header(self, quietly):
        table, _ = quietly(written(zip(IDS, map(SPELLINGS["spaces"], WIDE), strict=True)))
        np.testing.assert_array_equal(table.x, WIDE)
        assert table.ids.cells == IDS

    def test_spaced_pixels_are_read(self, quietly):
        pixels = RNG.integers(256, size=(12, 50))
        rows = ([i % 3, SPELLINGS["spaces"](row), "train"] for i, row in enumerate(pixels))
        np.testing.assert_array_equal(quietly(written([["label", "pixels", "use"], *rows]))[0].x, pixels)

    @pytest.mark.parametrize("cell", [repr(np.arange(2000.0)), "tensor([0.1, 0.2, 0.3,  ..., 0.7, 0.8, 0.9])"])
    def test_a_shortened_one_is_refused(self, quietly, cell):
        with pytest.raises(ValueError, match="line 2, column 'v': the list was shortened"):
            quietly(written([["year", "v"], [2000, cell], [2001, cell]]))

    @pytest.mark.parametrize("lists", [WIDE[:, :4], RNG.integers(9, size=(12, 4)), RNG.integers(9, size=(12, 128))])
    def test_boxes_and_tokens_beside_features_are_asked_about(self, quietly, lists):
        contents = FRAME.assign(more=lists.tolist()).to_json(orient="records", lines=True)
        with pytest.raises(ValueError, match=r"'more', 'a', 'b', 'c'; give --array 'more' .* --drop 'more'"):
            quietly(contents)
        np.testing.assert_array_equal(quietly(contents, array="more")[0].x, lists)
        np.testing.assert_array_equal(quietly(contents, drop=["more"])[0].x, X)

    @pytest.mark.parametrize(("name", "x"), [("embedding", WIDE[:, :4]), ("more", WIDE)])
    def test_a_name_or_a_length_tells_vectors(self, quietly, name, x):
        table, said = quietly(FRAME.assign(**{name: x.tolist()}).to_csv())
        np.testing.assert_array_equal(table.x, x)
        assert "columns 'a', 'b', 'c' not used" in said

    @pytest.mark.parametrize("spell", [joined(" ", "<{}>"), lambda row: row[:2].tolist(), joined(", ", "[{}...")])
    def test_those_that_are_not_read_do_not_pass_for_ids(self, quietly, spell):
        rows = ([2000 + i % 5, spell(row)] for i, row in enumerate(X))
        assert "'v' is taken for the id, but seems to hold vectors" in quietly(written([["year", "v"], *rows]))[1]

    @pytest.mark.parametrize(
        "contents",
        ["a;b;c;d\n1,5;2;3;4,5\n2,5;6;7;8,5\n", "1,5 2 3 4,5\n2,5 6 7 8,5\n", "p|1,1.5,2,3,4.5\nq|2,2.5,6,7,8.5"],
    )
    def test_cells_are_not_taken_for_a_list(self, quietly, contents):
        assert quietly(contents)[0].x.tolist() == [[1.5, 2, 3, 4.5], [2.5, 6, 7, 8.5]]


class TestPairs:
    @pytest.mark.parametrize("pairs", ["3:10\t7:30", "09:05\t17:30", "1:23.45\t2:01.20", "2:1\t3:0"])
    def test_times_and_scores_are_not_taken_for_svmlight_unsaid(self, quietly, pairs):
        contents = f"1.5\t{pairs}\n2.5\t{pairs}\n"
        said = quietly(contents)[1]
        assert "svmlight" in said
        assert "--separator" in said
        assert quietly(contents, separator="\t")[0].x.tolist() == [[1.5], [2.5]]

    @pytest.mark.parametrize("contents", ["1 3:0.5 7:1\n0 2:1\n", "1 3:1 700:1\n0 2:1\n"])
    def test_what_can_only_be_svmlight_is(self, quietly, contents):
        table, said = quietly(contents)
        assert (table.x.shape, said) == ((2, 3), "")
