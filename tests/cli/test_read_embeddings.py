"""The formats in which models' vectors come: word2vec's binary one, safetensors, bfloat16 and JSON."""

import gzip
import io
import json
import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

X = np.random.default_rng(0).normal(size=(12, 4)).round(3)
WORDS, KINDS = [f"é{i}" for i in range(12)], ["cat", "dog", "eel"] * 4
FRAME = pd.DataFrame(X, columns=list("abcd")).assign(id=WORDS, kind=KINDS)


def word2vec(x=X, words=WORDS, end=b"\n"):
    encoded = (word.encode(errors="surrogateescape") for word in words)
    return b"%d %d\n" % x.shape + b"".join(
        word + b" " + row.astype("<f4").tobytes() + end for word, row in zip(encoded, x, strict=True)
    )


class TestWord2vec:
    @pytest.mark.parametrize("end", [b"\n", b""])
    @pytest.mark.parametrize("pack", [bytes, gzip.compress])
    def test_it_is_read(self, quietly, end, pack):
        table, said = quietly(pack(word2vec(end=end)))
        np.testing.assert_array_equal(table.x, X.astype(np.float32))
        assert (table.ids.cells, said) == (WORDS, "")

    def test_its_numbers_may_hold_any_byte(self, quietly):
        rng = np.random.default_rng(0)
        for _ in range(50):
            x = np.frombuffer(rng.choice(list(b" \n\r1.\0"), 12 * 20 * 4).astype(np.uint8).tobytes(), "<f4")
            np.testing.assert_array_equal(quietly(word2vec(x.reshape(12, 20), end=b""))[0].x.ravel(), x)

    def test_a_word_may_end_in_half_a_character(self, quietly):
        table, said = quietly(word2vec(words=[*WORDS[:-1], "caf\udcc3"]))
        assert table.ids.cells == [*WORDS[:-1], "caf⟨c3⟩"]
        assert said.startswith("line 13: ")

    @pytest.mark.parametrize("contents", [word2vec()[:-5], word2vec()[:-22], word2vec() + b"more"], ids=len)
    def test_one_of_the_wrong_length_is_refused(self, quietly, contents):
        with pytest.raises(ValueError, match=r"damaged or cut short, .* word2vec with 12 words"):
            quietly(contents)


class TestTensors:
    @pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, jnp.bfloat16, np.int8])
    def test_safetensors_of_each_type(self, quietly, dtype):
        x = (10 * X).astype(dtype)
        table, _ = quietly(safetensors.numpy.save({"emb": x, "labels": np.arange(12) % 3}, {"format": "pt"}))
        np.testing.assert_array_equal(table.x, x.astype(np.float64))
        assert table.labels.cells == list("012" * 4)

    def test_one_of_several_must_be_chosen(self, quietly):
        contents = safetensors.numpy.save({"wte": X, "wpe": X[:5], "bias": X[0]})
        with pytest.raises(ValueError, match=r"--array may name 'wpe', 'wte'$"):
            quietly(contents)
        np.testing.assert_array_equal(quietly(contents, array="wpe")[0].x, X[:5])

    def test_a_file_that_is_cut_short_is_refused(self, quietly):
        with pytest.raises(ValueError, match="damaged or cut short, or is no safetensors file"):
            quietly(safetensors.numpy.save({"emb": X})[:-8])

    def test_the_library_is_named_with_its_extra(self, quietly, monkeypatch):
        monkeypatch.setitem(sys.modules, "safetensors", None)
        with pytest.raises(ImportError, match="needs safetensors; install jaxops with its 'formats' extra"):
            quietly(safetensors.numpy.save({"emb": X}))

    @pytest.mark.parametrize("save", [np.save, np.savez])
    @pytest.mark.parametrize("order", "CF")
    def test_bfloat16_from_numpy(self, quietly, save, order):
        save(file := io.BytesIO(), x := X.astype(jnp.bfloat16, order))
        np.testing.assert_array_equal(quietly(file.getvalue())[0].x, x.astype(np.float32))


RECORDS = [{"id": word, "kind": kind, "v": row} for word, kind, row in zip(WORDS, KINDS, X.tolist(), strict=True)]
LABELLED = {
    "records": FRAME.to_dict("records"),
    "records of vectors": RECORDS,
    "records in an envelope": {"object": "list", "data": RECORDS, "usage": {"tokens": 7}},
    "records by id": FRAME.set_index("id").to_dict("index"),
    "columns": FRAME.to_dict("list"),
    "pandas's default": json.loads(FRAME.to_json()),
    "vectors beside labels": {"vectors": X.tolist(), "words": WORDS, "labels": KINDS, "model": "small"},
    "rows": FRAME.to_numpy().tolist(),
}


class TestJson:
    @pytest.mark.parametrize("document", LABELLED.values(), ids=LABELLED)
    @pytest.mark.parametrize("indent", [None, 2])
    def test_a_table_comes_with_its_ids_and_labels(self, quietly, document, indent):
        table, said = quietly(json.dumps(document, indent=indent))
        np.testing.assert_array_equal(table.x, X)
        assert (table.ids.cells, table.labels.cells, said) == (WORDS, KINDS, "")

    @pytest.mark.parametrize("x", [X, X[:, :2], X[:, None], np.vstack([range(4), X])], ids=lambda x: str(x.shape))
    def test_nested_arrays(self, quietly, x):
        np.testing.assert_array_equal(quietly(json.dumps(x.tolist()))[0].x, x.reshape(len(x), -1))

    def test_a_vector_for_each_word(self, quietly):
        table, said = quietly(json.dumps(dict(zip(WORDS, X.tolist(), strict=True))))
        np.testing.assert_array_equal(table.x, X)
        assert (table.ids.cells, said) == (WORDS, "")

    def test_keys_that_may_be_columns_are_pointed_out(self, quietly):
        contents = json.dumps(dict(zip("abcd", X.T.tolist(), strict=True)))
        assert "if the keys name columns, give --transpose" in quietly(contents)[1]
        table, _ = quietly(contents, transpose=True)
        assert (table.x.tolist(), table.features) == (X.tolist(), list("abcd"))

    @pytest.mark.parametrize(
        ("contents", "message"),
        [
            ("[[1.5, 2], [3, 4], [5]]", "line 3, column 2: the cell is empty"),
            ("[[1.5, 2], [3, null]]", "line 2, column 2: the cell is empty"),
            ("[[1.5, 2], [3, 4]", "cut short, or is no JSON file"),
            ("[" * 100_000, "is no JSON file"),
            ("// made today\n[[1.5, 2], [3, 4]]", "is no JSON file"),
            ("[[]]", "no column of numbers"),
        ],
        ids=range(6),
    )
    def test_a_faulty_array_is_refused(self, quietly, contents, message):
        with pytest.raises(ValueError, match=message):
            quietly(contents)
