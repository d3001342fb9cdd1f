"""Runs the commands of docs/cli.md as they are written, top to bottom, on files such as they name."""

import gzip
import re
import shlex
from pathlib import Path

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from sklearn.datasets import load_iris

from jaxops.cli import main

PAGE = (Path(__file__).parents[2] / "docs/cli.md").read_text("utf-8")


def write_inputs():
    iris = load_iris()
    x, kinds = iris.data, iris.target_names[iris.target]
    table = pd.DataFrame(x, columns=["sepal_length", "sepal_width", "petal_length", "petal_width"])
    for name, rows in {"iris.csv": slice(None), "data.csv": slice(None), "new.csv": slice(5)}.items():
        table.assign(species=kinds)[rows].to_csv(name, index=False)
    cells = pd.DataFrame({"leiden": pd.Categorical(kinds)}, index=[f"cell{i}" for i in range(len(x))])
    anndata.AnnData(x, cells, obsm={"X_pca": x}).write_h5ad("pbmc.h5ad")
    with gzip.open("matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, scipy.sparse.coo_matrix(x.T))
    np.savetxt("vectors.tsv", x, delimiter="\t")
    for name in ("types.txt", "metadata.tsv"):
        np.savetxt(name, kinds, fmt="%s")


@pytest.mark.slow
def test_each_command_succeeds_and_prints_what_the_page_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_inputs()
    commands = re.findall(r"^(?:\$ )?jaxops (tsne .*)\n((?:(?!jaxops |```).*\n)*)", PAGE, re.MULTILINE)
    assert any(shown for _, shown in commands)
    for command, shown in commands:
        status, printed = main(shlex.split(command, comments=True)), capsys.readouterr().err
        assert status == 0, f"{command}: {printed}"
        assert set(shown.splitlines()) - {"..."} <= set(printed.splitlines())
