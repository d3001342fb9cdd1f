"""Delimited text, as people save it. No test here runs t-SNE."""

import codecs
import csv
import gzip
import io
import logging
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxops.cli import _advice, _outputs, _read

CLEAN = "id,kind,a,b\nr1,café,1.5,-2.25\nr2,thé,1400.5,0.125\nr3,café,3,4e-3\nr4,thé,5.5,6\n"
X = [[1.5, -2.25], [1400.5, 0.125], [3, 0.004], [5.5, 6]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
HEADER, BODY = CLEAN.split("\n", 1)


@pytest.fixture
def read(tmp_path, caplog):
    caplog.set_level(logging.INFO, "jaxops.cli")

    def read(contents, **options):
        (path := tmp_path / "data.csv").write_bytes(contents.encode() if isinstance(contents, str) else contents)
        table = _read.read_table(str(path), _read.Options(**{"max_bytes": 2**24} | options))
        _advice.on_labels(table)
        _advice.on_whole_numbers(table)
        return table

    return read


def lines(rows):
    return "".join(",".join(map(str, row)) + "\n" for row in rows)


def noise(rows, columns):
    return np.random.default_rng(0).normal(size=(rows, columns))


SAME = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "aligned with spaces": CLEAN.replace(",", "   "),
    "space after comma": CLEAN.replace(",", ", "),
    "decimal commas": EUROPEAN,
    "decimal commas and tabs": EUROPEAN.replace(";", "\t"),
    "quoted decimal commas": '"' + EUROPEAN.strip().replace(";", '","').replace("\n", '"\n"') + '"',
    "thousands points": EUROPEAN.replace("1400", "1.400"),
    "thousands spaces": EUROPEAN.replace("1400", "1\N{NO-BREAK SPACE}400"),
    "thousands commas": CLEAN.replace("1400.5", '"1,400.5"'),
    "minus sign": CLEAN.replace("-2", "\N{MINUS SIGN}2"),
    "utf-8 mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 big-endian": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf-16 unmarked": CLEAN.encode("utf-16-le"),
    "utf-32": CLEAN.encode("utf-32"),
    "decomposed accent": CLEAN.replace("café", unicodedata.normalize("NFD", "café"), 1),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "title": "Results, spring\n\n" + CLEAN,
    "padded metadata": "Survey,,,\nYear,2024,,\n,,,\n" + CLEAN,
    "group names": "About,,Measures,\n" + CLEAN,
    "comments": "# made by a, b, c, d and e\n# " + CLEAN,
    "sep line": "sep=;\n" + EUROPEAN,
    "blank rows": CLEAN.replace("r3", "\n  \n,,,\nr3") + "\n,,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + "\n" + BODY.replace("\n", ",\n"),
    "unnamed index": CLEAN.removeprefix("id"),
    "row names from R": CLEAN.removeprefix("id,"),
    "no header": BODY,
    "title and no header": "Results\n" + BODY,
    "totals": CLEAN + "Total,,1410.5,3.879\n",
    "excel": ("Étude;;;\n" + EUROPEAN).replace("\n", "\r\n").encode("utf-8-sig"),
}


@pytest.mark.parametrize("contents", SAME.values(), ids=SAME)
def test_a_messy_file_reads_as_the_clean_one(read, contents):
    table = read(contents)
    assert table.x.tolist() == X
    assert table.ids.cells == ["r1", "r2", "r3", "r4"]
    assert table.labels.cells == ["café", "thé", "café", "thé"]


REFUSED = [
    (CLEAN.replace("0.125", ""), "line 3, column 'b': the cell is empty"),
    *(
        (CLEAN.replace("5.5", bad), f"line 5, column 'a': '{bad}' is not")
        for bad in ("NA", "inf", "1e999", "1_0", "5%")
    ),
    (BODY.replace("1.5", "oops"), "line 1 could be a header or a faulty row"),
    (BODY.replace("1.5,-2.25", "NA,NA"), "line 1, column 3: 'NA'"),
    ("Title\n\n" + CLEAN.replace("thé", '"t\nhé"', 1).replace("5.5", "x"), "line 8, column 'a'"),
    (CLEAN.replace(",0.125", ""), "line 3, which starts 'r2', has 3 fields where the table has 4"),
    (CLEAN.replace("0.125", "0,125"), "line 3.* has 5 fields"),
    (CLEAN.replace("r3", '"r3'), "line 4 has a quotation mark"),
    (CLEAN.replace("r1", '"').replace("r2", '"'), "line 2 has a stray quotation mark"),
    (EUROPEAN.replace("5,5", "5.5"), "line 5, column 'a': '5.5' is not a number with a decimal comma"),
    ("a;b\n1.234;2\n5.678;3\n", "line 2, column 'a': '1.234' could be 1.234 or 1234; give --decimal"),
    ("a\tb\n1,234\t2\n5,678\t3\n", "'1,234' could be 1234 or 1.234"),
    ("a,b\n1,5,2,5\n3,5,4,5\n1,5,2,5\n", "line 1.* has 2 fields where the table has 4"),
    ("a,b\n1,5,2\n1,7,4\n", "header on line 1 has 2 names, but the rows have 3"),
    ("value\n1,5\n2,5\n", "line 1.* has 1 field where the table has 2; see --skip-lines and --separator"),
    ("a,b\n1,$2\n3,$4\n", r"line 2, column 'b': '\$2'"),
    (f"{HEADER}\n-,-,cm,kg\n{BODY}", "line 2, column 'a': 'cm'.*remove the row"),
    (CLEAN + CLEAN, "line 6, column 'a': 'a'"),
    ("a,b\n" + "1.5,<0.01\n" * 18 + "2.5,0.25\n" * 2, "line 2, column 'b': '<0.01'"),
    ("a,b\n" + "1.5,ND\n" * 18 + lines(noise(12, 2)), "line 2, column 'b': 'ND'"),
    ("left,left,right,right\n1,2,1,2\n" + lines(noise(5, 4)), "line 2 looks like a second line of the header"),
    ("u,u,u,v,v\n1,2,3,1,2\n" + lines(noise(5, 5)), "line 2 looks like a second line of"),
    ("left,,right,\n1,2,1,2\n" + "7,3,9,4\n" * 5, "line 2 looks like a second line"),
    ('id,v\na,"[1, 2, 3]"\nb,"[1, 2, 3]"\nc,"[1, 2, 3, 4]"\n', "line 4, column 'v': expected 3 finite numbers, got 4"),
    ('id,v\na,"[1, 2, 3]"\nb,"[1, 2, 3]"\nc,\n', "line 4, column 'v': expected 3 finite numbers, got 0"),
    ("id,v\na,[1 2 3]\nb,[1 nan 3]\n", "line 3, column 'v': expected 3 finite numbers, got 2"),
    (f"id,v\na,{np.arange(2000)}\nb,{np.arange(2000)}\n", "line 2, column 'v': the list was shortened"),
    ("u,v\n[1 2 3],[4 5 6]\n", "any of columns 'u', 'v'; give --array 'u'"),
    ("the 0.5 -1.5\nof 1.5 2.5\nand 1 2.5 3.5\n", "line 3, which starts 'and', has 4 fields"),
    ("", "it is empty"),
    (HEADER, "no rows of numbers"),
    ("id,label\n1,2\n2,2\n", "no column of numbers is left"),
    (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "cut short"),
    (b"\x80\x04\x95", "a pickle"),
    (b"PAR1\x15\x04", "Parquet"),
    (np.random.default_rng(0).bytes(500), "neither text nor a known format"),
    ('[{"a": 1, "b": 2}', "JSON"),
]


@pytest.mark.parametrize(("contents", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_bad_or_ambiguous_file_is_refused_with_its_cause(read, contents, message):
    with pytest.raises(ValueError, match=f"data.csv: .*{message}"):
        read(contents)


@pytest.mark.parametrize(
    ("contents", "options", "x"),
    [
        ("a;b\n1.234;2\n5.678;3\n", {"decimal": "."}, [[1.234, 2], [5.678, 3]]),
        ("a;b\n1.234;2\n5.678;3\n", {"decimal": ","}, [[1234, 2], [5678, 3]]),
        ("value\n1,5\n2,5\n", {"separator": ";"}, [[1.5], [2.5]]),
        ("u,u,u,v,v,v\n0,1,1,2,0,1\n", {}, [[0, 1, 1, 2, 0, 1]]),
        ("value\n1.5\n2.5\n", {}, [[1.5], [2.5]]),
        ("1,5 2,5\n3,5 4,5\n", {}, [[1.5, 2.5], [3.5, 4.5]]),
        ("type 1 of 2,0.5,1\ntype 2 of 2,1.5,3\n", {}, [[0.5, 1], [1.5, 3]]),
        ("# a b\n1.5 2\n3 4\n", {}, [[1.5, 2], [3, 4]]),
        ("2 3\nthe 1 2 3.5\nof 4 5 6\n", {"skip_lines": 1}, [[1, 2, 3.5], [4, 5, 6]]),
        ("7,3\n1,2\n3,4\n", {"header": True}, [[1, 2], [3, 4]]),
        ("0,1\n1.5,2\n3,4\n", {"header": False}, [[0, 1], [1.5, 2], [3, 4]]),
        (CLEAN.replace("café", "чай").replace("é", "e").encode("cp1251"), {"encoding": "cp1251"}, X),
    ],
)
def test_layouts_and_the_options_that_settle_them(read, contents, options, x):
    assert read(contents, **options).x.tolist() == x


@pytest.mark.parametrize("header", [range(8), range(1990, 1998), range(400, 480, 10), [*range(7), "last"]], ids=str)
def test_a_header_of_numbers_is_not_data(read, header):
    np.testing.assert_array_equal(read(lines([header, *noise(12, 8)])).x, noise(12, 8))


def test_a_header_of_numbers_over_whole_numbers_is_known_by_its_word(read):
    assert read("0,1,colour\n" + "3,5,red\n4,2,green\n" * 5).labels.name == "colour"


@pytest.mark.parametrize("first", [np.geomspace(400, 700, 8), [7157, 1956, 672, 4609, 5290, 12, 99, 3]], ids=str)
def test_a_first_row_that_may_be_a_header_is_asked_about(read, first):
    with pytest.raises(ValueError, match=r"line 1 could be data or .* --header or --no-header"):
        read(lines([first, *noise(12, 8)]))


def test_the_decimal_mark_may_first_show_far_down(read):
    table = read("a;b\n" + "1;2\n" * 30_000 + "3,5;4\n")
    assert table.x[-1].tolist() == [3.5, 4]
    assert table.lines[-1] == 30_002


@pytest.mark.parametrize("text", ["€", "\N{MINUS SIGN}", "°C", "µ", "日本"])
def test_valid_utf8_is_never_taken_for_something_else(read, text):
    assert read(f"{text};-1.8;2.25\n" * 2).labels.cells == [text] * 2


@pytest.mark.parametrize("form", ["{:.17g}", "{:.3f}", "{:.25e}"])
def test_numbers_are_rounded_as_python_rounds_them(read, form):
    cells = [list(map(form.format, row)) for row in noise(40, 1100) * 10.0 ** np.linspace(-300, 300, 1100)]
    assert read(lines([[f"g{i}" for i in range(1100)], *cells])).x.tolist() == [list(map(float, row)) for row in cells]


@pytest.mark.parametrize("word", ["name", "#", '"', '"a', ". . .", "at home", ",", "1990", "a\N{NO-BREAK SPACE}b"])
@pytest.mark.parametrize("at", [0, 8])
@pytest.mark.parametrize(("sizes", "end"), [("", "\n"), ("30 6\n", " \n")], ids=["GloVe", "word2vec"])
def test_word_vectors(read, word, at, sizes, end):
    words = [word if i == at else f"w{i}" for i in range(29)] + ['b"']
    table = read(
        sizes + "".join(" ".join(map(str, [w, *row])) + end for w, row in zip(words, noise(30, 6), strict=True))
    )
    np.testing.assert_array_equal(table.x, noise(30, 6))
    assert table.ids.cells == words


def test_tabs_may_come_with_bare_quotation_marks(read):
    titles = ['"Big" box', '12" disc', '"open', 'shut"']
    assert read("title\ta\n" + "".join(f"{title}\t1.5\n" for title in titles)).ids.cells == titles


@pytest.mark.parametrize("mark", ["", '"'])
def test_a_cell_may_be_long(read, mark):
    assert read(CLEAN.replace("r1", mark + "x" * 140_000 + mark)).ids.cells[0] == "x" * 140_000


class TestLists:
    X = noise(6, 40).round(4)

    @pytest.mark.parametrize("spell", [str, lambda row: row.tolist(), list], ids=["NumPy", "Python", "NumPy's scalars"])
    @pytest.mark.parametrize("separator", ",;\t")
    def test_they_are_the_features(self, read, caplog, spell, separator):
        rows = ([f"r{i}", i % 2, spell(row)] for i, row in enumerate(self.X))
        csv.writer(text := io.StringIO(), delimiter=separator).writerows([["id", "stars", "embedding"], *rows])
        table = read(text.getvalue())
        np.testing.assert_array_equal(table.x, self.X)
        assert (table.ids.cells[5], table.features) == ("r5", [])
        assert "'stars' not used" in caplog.text
        assert read(text.getvalue(), label="stars").labels.cells == list("010101")

    def test_they_may_be_all_that_there_is(self, read):
        np.testing.assert_array_equal(read("".join(f"{row}\n" for row in self.X.tolist())).x, self.X)

    def test_short_ones_and_labels_do_not_displace_the_columns(self, read):
        contents = "a,b,c,box,label\n" + "1.5,2.5,3.5,[1 2 3],[0 0 0 1]\n" * 3
        assert read(contents).features == ["a", "b", "c"]
        assert read(contents, array="box").x.tolist() == [[1, 2, 3]] * 3
        with pytest.raises(ValueError, match="no column 'bx' for --array"):
            read(contents, array="bx")
        with pytest.raises(ValueError, match="--keep cannot add column 'box'"):
            read(contents, keep=["box"])


def test_a_transposed_table_reads_as_the_plain_one(read):
    contents = lines([["gene", "length", *"pqrst"], *([f"g{i}", 900, *row] for i, row in enumerate(noise(3, 5)))])
    table = read(contents, transpose=True, drop=["length"])
    np.testing.assert_array_equal(table.x, noise(3, 5).T)
    assert (table.features, table.ids.cells) == (["g0", "g1", "g2"], list("pqrst"))
    matched = read(contents, transpose=True, drop=["length"], features=["g2", "g0"], label="g1")
    np.testing.assert_array_equal(matched.x, noise(3, 5).T[:, [2, 0]])
    np.testing.assert_allclose(np.float64(matched.labels.cells), noise(3, 5)[1])


def test_a_row_that_is_only_called_total_stays(read):
    assert read(CLEAN + "total,thé,1,2\n").ids.cells[-1] == "total"


def test_it_says_what_it_took(read, caplog):
    read("Title\n" + EUROPEAN)
    assert caplog.messages == [
        "layout: semicolon-separated, header on line 2",
        "skipped: 1 line above the table, from 'Title'",
        "numbers: decimal commas",
        "features: 4 rows of 2 columns ('a', 'b')",
        "id: column 'id'",
        "label: column 'kind'",
    ]


class TestRoles:
    @pytest.mark.parametrize("name", ["id", "patient_id", "SampleID", "Unnamed: 0", "", "n"])
    def test_a_shuffled_id_is_no_feature(self, read, name):
        ids, x = np.random.default_rng(0).permutation(30) + 100, noise(30, 3)
        table = read(lines([[name, "a", "b", "c"], *([i, *row] for i, row in zip(ids, x, strict=True))]))
        np.testing.assert_array_equal(table.x, x)
        assert table.ids.cells == list(map(str, ids))

    @pytest.mark.parametrize(
        ("column", "doubt"), [(np.arange(30) ** 2, "as an id has"), (np.arange(30) % 3, "classes")]
    )
    def test_doubtful_whole_numbers_are_used_with_a_warning(self, read, caplog, column, doubt):
        contents = lines(np.column_stack([noise(30, 3), column]))
        read(contents, keep=["4"])
        assert doubt not in caplog.text
        assert read(contents).x.shape == (30, 4)
        assert doubt in caplog.text

    def test_every_column_of_codes_is_named(self, read, caplog):
        codes = np.random.default_rng(0).integers(3, size=(30, 3))
        read(lines([["a", "leiden", "batch", "day", "b"], *np.insert(noise(30, 2), [1], codes, 1)]))
        assert "columns 'leiden', 'batch', 'day': repeating whole numbers" in caplog.text

    @pytest.mark.parametrize("classes", [["<30", ">30"], ["\u2160", "\u2161"], ["[0, 10]", "[10, 20]"]], ids=ascii)
    def test_classes_that_resemble_numbers_are_labels(self, read, classes):
        assert read("a;kind\n" + "".join(f"1.25;{name}\n" for name in classes * 3)).labels.cells == classes * 3

    def test_codes_keep_their_zeros(self, read):
        assert read("code,a\n007,1.5\n012,2.5\n").ids.cells == ["007", "012"]

    @pytest.mark.parametrize("name", ["label", "Class", "target", "cluster_id", "y"])
    def test_a_numeric_label_is_known_by_its_name(self, read, name):
        table = read(f"a,{name}\n1.5,0\n2.5,1\n3.5,0\n")
        assert (table.features, table.labels) == (["a"], (name, ["0", "1", "0"]))

    def test_measurements_with_suggestive_names_stay_features(self, read):
        assert read("x,y,index,valid\n1,2,1.33,1\n3,4,1.52,0\n").features == ["x", "y", "index", "valid"]
        assert read("X,y,Z\n1,2,3\n4,2,6\n").features == ["X", "y", "Z"]

    def test_a_label_of_decimal_commas_is_drawn_as_one_of_points(self, read):
        assert _outputs.as_plotted(read(EUROPEAN, label="a").labels.cells, True).tolist() == [row[0] for row in X]

    def test_options_override_by_name_or_number(self, read):
        table = read(CLEAN, label="-1", id="KIND", drop=["1"])
        assert (table.features, table.labels.name, table.ids.name) == (["a"], "b", "kind")
        assert read(CLEAN, drop=["id,kind"]).labels is None
        assert read("a,label\n1.5,0\n2.5,1\n", keep=["label"]).features == ["a", "label"]
        both = read(CLEAN, label="a", keep=["a"])
        assert (both.x.tolist(), both.labels.cells) == (X, ["1.5", "1400.5", "3", "5.5"])

    def test_every_unused_column_is_named(self, read, caplog):
        read("id,label,note,cluster,void,a\nr1,u,hi,1,,1.5\nr2,v,ho,2,,2.5\n")
        for expected in ("'note' not used (text", "'cluster' not used (numbers", "'void' not used (empty"):
            assert expected in caplog.text

    def test_labels_that_look_alike_are_pointed_out(self, read, caplog):
        read(CLEAN.replace("café", "Café", 1))
        assert "'Café' and 'café' look alike" in caplog.text

    def test_a_wrong_column_is_refused(self, read):
        with pytest.raises(ValueError, match="no column 'knid' for --label; did you mean 'kind'"):
            read(CLEAN, label="knid")
        with pytest.raises(ValueError, match="'kind' cannot be both dropped and used"):
            read(CLEAN, label="kind", drop=["2"])

    def test_new_rows_are_matched_to_a_saved_run_by_name(self, read, caplog):
        table = read("b,extra,a\n1,9.5,2\n3,8.5,4\n", features=["a", "b"])
        assert (table.x.tolist(), table.ids) == ([[2, 1], [4, 3]], None)
        assert "'extra' not used" in caplog.text
        with pytest.raises(ValueError, match="no column 'c' for the saved run"):
            read(CLEAN, features=["a", "c"])


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lambda data: gzip.compress(data) + gzip.compress(b"\n")])
def test_the_size_limit_counts_unpacked_bytes(read, pack):
    contents = b"1.5,2\n" * 1000
    assert len(read(pack(contents), max_bytes=6001).x) == 1000
    with pytest.raises(ValueError, match=r"over the limit .* --max-size"):
        read(pack(contents), max_bytes=5999)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(
        st.tuples(st.text('abé日 ,;"\n=', max_size=5), *[st.floats(allow_nan=False, allow_infinity=False)] * 3),
        max_size=6,
    ),
    separator=st.sampled_from(",;\t"),
    mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_csv_writes_is_read_back_exactly(tmp_path_factory, rows, separator, mark, encoding, quoting):
    rows = [*rows, ("last", 0.5, -1.25, 2.5)]
    writer = csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting)
    writer.writerow(["label", "a", "b", "c"])
    writer.writerows([label, *(repr(value).replace(".", mark) for value in values)] for label, *values in rows)
    (path := tmp_path_factory.mktemp("table") / "data.csv").write_bytes(text.getvalue().encode(encoding))
    table = _read.read_table(str(path), _read.Options(max_bytes=2**20))
    assert table.x.tolist() == [list(row[1:]) for row in rows]
    assert table.labels.cells == [row[0].strip() for row in rows]


def test_random_damage_is_read_or_refused_but_never_crashes(read):
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(400):
        contents = bytearray(CLEAN.encode())
        for at in rng.integers(len(contents) - 12, size=3):
            contents[at : at + rng.integers(4)] = rng.choice(list(b',;"\n\t 1.#\0\xff'), rng.integers(3)).tolist()
        try:
            table = read(bytes(contents))
        except ValueError as error:
            outcomes.add("refused" if "line " in str(error) or "no " in str(error) else str(error))
        else:
            outcomes.add("read" if np.isfinite(table.x).all() and len(table.x) == len(table.lines) else "misread")
    assert outcomes == {"read", "refused"}
