"""Bytes that are not Unicode may cost a label, but never the layout or a number."""

import gzip
import json

import numpy as np
import pytest

X = np.random.default_rng(0).normal(size=(12, 4)).round(3)
WORDS = {
    "cp1252": ["Zürich", "São Paulo", "Málaga"],
    "cp1250": ["Łódź", "Plzeň", "Győr"],
    "cp1251": ["дом", "кот", "мир"],
    "koi8-r": ["дом", "кот", "мир"],
    "shift_jis": ["ポスト", "表", "猫"],  # Their second bytes are those of "|" and "\".
    "gb18030": ["猫", "狗", "鸟"],
    "euc-kr": ["개", "새", "소"],
}
CITIES = [f"{word.replace(' ', '')}{i}" for i, word in enumerate((WORDS["cp1252"] + ["東京"]) * 3)]


def separated(words, separator=","):
    rows = [["name", *"abcd"], *([word, *row] for word, row in zip(words, X, strict=True))]
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


def word_vectors(words):
    return "12 4\n" + separated(words, " ").split("\n", 1)[1]


def json_lines(words):
    records = ({"name": word, "v": row} for word, row in zip(words, X.tolist(), strict=True))
    return "\n" + "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("encoding", WORDS)
def test_another_encoding_gives_the_same_numbers_and_classes_with_a_warning(quietly, encoding, separator):
    contents = separated(WORDS[encoding] * 4, separator).encode(encoding)
    table, said = quietly(contents)
    np.testing.assert_array_equal(table.x, X)
    assert table.labels.cells == table.labels.cells[:3] * 4
    assert len(set(table.labels.cells)) == 3
    assert said.startswith("lines ")
    assert "--encoding" in said
    table, said = quietly(contents, encoding=encoding)
    assert (table.labels.cells, said) == (WORDS[encoding] * 4, "")


@pytest.mark.parametrize("write", [separated, word_vectors, json_lines])
@pytest.mark.parametrize("damage", [b"\xc3", b"\xe6\x9d", b"\xff", b"\x81"], ids=bytes.hex)
@pytest.mark.parametrize("row", [0, 11])
def test_damage_costs_only_its_own_label(quietly, write, damage, row):
    contents = write(CITIES).encode().replace(CITIES[row].encode(), CITIES[row].encode() + damage)
    for variant, flags in ((contents, {}), (gzip.compress(contents.replace(b"\n", b"\r")), {"encoding": "utf-8"})):
        table, said = quietly(variant, **flags)
        np.testing.assert_array_equal(table.x, X)
        assert table.ids.cells == [word + f"⟨{damage.hex()}⟩" * (at == row) for at, word in enumerate(CITIES)]
        assert said.startswith(f"line {row + 2}: ")
        assert "--encoding" in said


def test_half_a_pair_in_utf16_costs_only_its_own_label(quietly):
    table, said = quietly(separated(["a\ud83d", *CITIES[1:]]).encode("utf-16", "surrogatepass"))
    assert table.ids.cells[1:] == CITIES[1:]
    assert said.startswith("line 2: bytes that are not utf-16")


def test_a_stray_control_character_does_not_make_text_binary(quietly):
    np.testing.assert_array_equal(quietly(word_vectors(["a\x02", *CITIES[1:]]))[0].x, X)


def test_text_that_only_looks_damaged_is_not_remarked_on(quietly):
    words = ["caf\\xe9", "\N{REPLACEMENT CHARACTER}", *CITIES[2:]]
    table, said = quietly(separated(words))
    assert (table.ids.cells, said) == (words, "")


def test_a_byte_within_a_number_is_refused(quietly):
    contents = "a;b\n1\N{NO-BREAK SPACE}400,5;2\n2\N{NO-BREAK SPACE}500,5;3\n".encode("cp1252")
    with pytest.raises(ValueError, match="line 2, column 'a': '1⟨a0⟩400,5' is not"):
        quietly(contents)
    assert quietly(contents, encoding="cp1252")[0].x.tolist() == [[1400.5, 2], [2500.5, 3]]
