"""pandas and anndata."""

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from jaxops import tsne
from tests.tsne.support import BLOBS, NEW, assert_intact, embed

FRAME = pd.DataFrame(BLOBS).add_prefix("c")
FRESH = pd.DataFrame(NEW).add_prefix("c")


@pytest.mark.usefixtures("repeatable")
def test_new_rows_are_matched_by_name_also_after_saving(fitted, tmp_path):
    embed(FRAME).save(tmp_path / "run")
    result, want = tsne.load(tmp_path / "run"), fitted.transform(NEW)
    for x in (FRESH.iloc[:, ::-1], pd.DataFrame(NEW), NEW, anndata.AnnData(FRESH.rename(index=str))[:, ::-1]):
        np.testing.assert_array_equal(result.transform(x), want)
    with pytest.raises(ValueError, match=r"transform: .* lacks 'c3' and adds 'other'"):
        result.transform(FRESH.rename(columns={"c3": "other"}))


@pytest.mark.usefixtures("repeatable")
def test_columns_without_numbers_are_left_out(fitted):
    frame = FRAME.assign(kind=pd.Categorical(list("abc") * 40), name="x", day=pd.Timestamp(0))
    with pytest.warns(UserWarning, match="no numbers: 'kind', 'name', 'day'"):
        assert_intact(embed(frame).embedding)
    assert frame["name"][0] == "x"


@pytest.mark.parametrize("form", [lambda frame: frame, lambda frame: frame.astype(object), pd.DataFrame.to_numpy])
def test_a_missing_value_is_named(form):
    frame = FRAME.astype("Float64")
    frame.iloc[7, 2] = pd.NA
    with pytest.raises(ValueError, match="finite, got nan at row 7, column 2"):
        embed(form(frame))


def test_text_among_numbers_is_named():
    frame = FRAME.astype(object)
    frame.iloc[7, 2] = "n.d."
    with pytest.raises(ValueError, match=r"column 'c2' of x holds numbers, but 'n\.d\.' in row 7"):
        embed(frame)
    with pytest.raises(ValueError, match="no column of numbers"):
        embed(pd.DataFrame({"vector": list(BLOBS)}))


@pytest.mark.usefixtures("repeatable")
def test_anndata(fitted, tmp_path):
    data = anndata.AnnData(BLOBS)
    data.obsm["X_tsne"] = np.asarray(embed(data).embedding)
    np.testing.assert_array_equal(data.obsm["X_tsne"], fitted.embedding)
    assert_intact(tsne.TSNE(perplexity=10).fit_transform(data))
    with pytest.raises(ValueError, match="AnnData without X"):
        embed(anndata.AnnData(obs=data.obs))


@pytest.mark.slow
def test_a_sparse_anndata_on_disk(tmp_path):
    names = [pd.DataFrame(index=pd.Index(list(map(str, range(n))), object)) for n in BLOBS.shape]
    anndata.AnnData(scipy.sparse.csr_matrix(BLOBS), *names).write_h5ad(tmp_path / "a.h5ad")
    assert_intact(embed(anndata.read_h5ad(tmp_path / "a.h5ad", backed="r")).embedding)


@pytest.mark.parametrize("dtype", [object, "category", "string"])
@pytest.mark.parametrize("kind", [pd.Series, pd.Index])
def test_labels_are_saved_as_text(fitted, kind, dtype, tmp_path):
    fitted.save(tmp_path / "run", attachments={"labels": kind(list("abé") * 40, dtype=dtype)})
    assert tsne.load(tmp_path / "run").attachments["labels"].tolist() == list("abé") * 40
    with pytest.warns(UserWarning, match="lacks 1 value"):
        fitted.save(tmp_path / "run", attachments={"labels": kind(["a", None], dtype=dtype)})
    assert tsne.load(tmp_path / "run").attachments["labels"].tolist() == ["a", ""]
