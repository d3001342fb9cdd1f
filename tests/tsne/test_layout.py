"""The package is a pipeline: each part imports only from those before it."""

import ast
import re
from pathlib import Path

from jaxops import tsne

ROOT = Path(tsne.__file__).parent
HELPERS = ["_types", "_progress", "_host", "_programs", "_shards"]
STAGES = ["_input", "_neighbors", "_affinities", "_start", "_descent"]
ON_TOP = ["_divergence", "_functional", "_storage", "_result", "_embed", "_estimator"]
ORDER = [*HELPERS, *STAGES, *ON_TOP, "_moved", "barnes", "__init__"]


def imports(path):
    """What a module imports from the package, as the parts of each name within it."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if (parts := (prefix + alias.name).split("."))[:2] == ["jaxops", "tsne"]:
                    yield parts[2:] or ["__init__"]


def test_each_part_imports_only_from_earlier_ones():
    for path in ROOT.rglob("*.py"):
        part = path.relative_to(ROOT).parts[0].removesuffix(".py")
        for name in imports(path):
            assert name[0] in ORDER[: ORDER.index(part) + 1], f"{path} imports {'.'.join(name)}"


def test_only_the_doors_import_the_checks():
    checkers = {("_input", "checks"), ("_input", "table")}
    paths = [path for path in ROOT.rglob("*.py") if checkers & {tuple(name[:2]) for name in imports(path)}]
    names = {path.relative_to(ROOT).as_posix() for path in paths if path.parent.name != "_input"}
    doors = {"_neighbors/__init__.py", "_affinities/__init__.py", "_functional.py", "_storage.py", "_embed.py"}
    assert names == doors | {"_estimator.py"}


def test_the_docstring_shows_the_pipeline():
    assert re.findall(r"^ *(_\w+)  ", tsne.__doc__, re.MULTILINE) == STAGES + ON_TOP
