"""The package's layers, its public names, and what importing it does."""

import ast
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import jaxops

ROOT = Path(jaxops.__file__).parent
LAYERS = [
    "_files",
    "_core",
    "_numerics",
    "forward",
    "backward",
    "tangent",
    "ops",
    "rewrite",
    "tsne",
    "plot",
    "gradcheck",
    "libnd4j",
    "_api",
    "__init__",
    "cli",
    "__main__",
]


def _imports(path):
    """The full name of everything that a module imports, anywhere in it."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.relative_to(ROOT.parent).parts[: -node.level] if node.level else ()
            yield from (".".join(filter(None, (*package, node.module, alias.name))) for alias in node.names)


def test_each_layer_imports_only_from_those_above_it():
    for path in ROOT.rglob("*.py"):
        layer = path.relative_to(ROOT).parts[0].removesuffix(".py")
        allowed = (
            [*LAYERS[: LAYERS.index("forward")], layer] if layer == "gradcheck" else LAYERS[: LAYERS.index(layer) + 1]
        )
        for name in _imports(path):
            package, second, *_ = [*name.split("."), "__init__"]
            if package == "jaxops":
                assert (second if second in LAYERS else "__init__") in allowed, f"{path} imports {name}"


def test_few_modules_touch_the_extension_api():
    """Beside the engine, only those that compare or replay the traces of a caller's functions need it."""
    extension = ("jax.extend", "jax.interpreters", "jax._src")
    users = {path.name for path in ROOT.rglob("*.py") if any(name.startswith(extension) for name in _imports(path))}
    assert users == {"autodiff.py", "sealed.py", "fingerprint.py", "walk.py", "rules.py", "_widen.py"}


def test_importing_has_no_side_effects():
    script = """
import sys
import jaxops
assert "jax" not in sys.modules and "numpy" not in sys.modules
import jax
settings = dict(jax.config.values)
from jaxops import *
assert jax.config.values == settings
jax.config.update("jax_num_cpu_devices", 2)  # refused once a backend, and so any device array, exists
assert not {"sklearn", "matplotlib", "tqdm", "pandas"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT.parent)


def test_public_names_are_listed():
    assert dir(jaxops) == jaxops.__all__
    assert {"tsne", "execute", "reduce_prod_bp", "barnes_gains", "check_gradients"} <= set(jaxops.__all__)


def test_editors_are_told_of_every_public_name():
    stubs = runpy.run_path(str(ROOT.parent / ".ci/stubs.py"))
    assert stubs["STUB"].read_text("utf-8") == stubs["text"](), "run python .ci/stubs.py"
    names = {node.name for node in ast.parse(stubs["text"]()).body if isinstance(node, ast.FunctionDef)}
    imported = {name.rpartition(".")[2] for name in _imports(ROOT / "_api.py")}
    assert (names | imported) - {"*"} == set(jaxops.__all__)


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="module 'jaxops' has no attribute 'reduce_median'"):
        _ = jaxops.reduce_median
