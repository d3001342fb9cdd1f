"""What recent commits and uncommitted changes touch, from git, the names of the files and their imports.

A *topic* is an op family, such as `conv`, an area, such as `tsne` or `docs`, or the path of one test file. A touched
topic has a *delay*: the smaller it is, the sooner its tests run.
"""

import ast
import collections
import re
import subprocess
import time
from pathlib import PurePosixPath

RECENT_HOURS = 3  # commits land in batches, each made within this time
UNCOMMITTED = 0.25  # the last commit has a delay of 1, and each hour before it adds 1
THROUGH_IMPORTS = 5  # multiplies the delay, so that a change to the spine does not crowd out one to a family

FAMILY_FILE = re.compile(r"(?:jaxops/(?:ops|forward|backward|tangent)/|tests/ops/(?:records/|test_))(\w+)\.py")


def git(root, *arguments):
    """What git prints, or nothing if there is no git or no repository."""
    try:
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""


def history(root):
    """The delay of each changed file, and a number that changes with each commit, or else with each day."""
    last = int(git(root, "log", "-1", "--format=%ct") or time.time() // 86400)
    # The first commit of a shallow clone has no parent, and would seem to have added every file.
    recent = ("--min-parents=1", f"--max-age={last - 3600 * RECENT_HOURS}")
    log = git(root, "log", *recent, "--no-renames", "--name-only", "--format=%x00%ct")
    changed = {}
    for commit in log.split("\0")[1:]:
        made, *paths = filter(None, commit.splitlines())
        for path in paths:
            changed.setdefault(path, 1 + max(last - int(made), 0) / 3600)
    status = git(root, "status", "--porcelain", "--no-renames", "--untracked-files=all")
    changed |= {line[3:]: UNCOMMITTED for line in status.splitlines()}
    is_whole = git(root, "rev-parse", "--is-shallow-repository").strip() == "false"
    return changed, int(is_whole and git(root, "rev-list", "--count", "HEAD")) or last


def is_test(path):
    return PurePosixPath(path).match("test_*.py")


class Project:
    """The families of the ops in a checkout, and who imports what."""

    def __init__(self, root):
        self.root = root
        self.family_of = {
            node.name: file.stem
            for file in sorted(root.glob("jaxops/ops/[!_]*.py"))
            for node in ast.parse(file.read_bytes()).body
            if isinstance(node, ast.FunctionDef) and node.decorator_list and not node.name.startswith("_")
        }

    def families_in(self, text):
        """The families of the ops that `text` names, and those whose records it takes."""
        words = {word.removesuffix("_bp") for word in re.findall(r"\w+", text)}
        records = set(re.findall(r"records\.(\w+)", text)) & set(self.family_of.values())
        return {self.family_of[word] for word in words & self.family_of.keys()} | records

    def topic(self, path):
        """The family or the area of a file. `jaxops/_core/op.py` and `tests/core/toys.py` both give `core`."""
        if (match := FAMILY_FILE.fullmatch(path)) and match[1] in self.family_of.values():
            return match[1]
        return re.sub(r"^(jaxops|tests)/(test_)?|\.py$", "", path).partition("/")[0].strip("_")

    def touched(self, changed):
        """The delay of each topic that the changed files belong to, or reach through imports."""
        importers, delays = self._importers(), {}
        for path, delay in changed.items():
            reached = [path]
            for file in reached:
                reached += sorted({other for other in importers[file] if _passes(file, other)} - set(reached))
                own = delay if file == path else delay * THROUGH_IMPORTS
                delays |= {topic: min(own, delays.get(topic, own)) for topic in self._topics(file)}
        return delays

    def _topics(self, path):
        if is_test(path):
            return {path}
        topics, file = {self.topic(path)}, self.root / path
        if path.startswith("tests/ops/records/") and file.is_file():  # a small family's records lie in another's file
            named = self.families_in(file.read_text("utf-8"))
            topics |= {family for family in named if not file.with_name(f"{family}.py").exists()}
        return topics

    def _importers(self):
        importers = collections.defaultdict(set)
        for file in (file for top in ("jaxops", "tests", "benchmarks") for file in (self.root / top).rglob("*.py")):
            path = file.relative_to(self.root)
            for module in _imports(ast.parse(file.read_bytes()), path):
                importers[module.replace(".", "/") + ".py"].add(path.as_posix())
        return importers


def _imports(tree, path):
    """The full name of all that may be a module among the imports."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = ".".join(filter(None, (*path.parts[: -node.level], node.module)))
            yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _passes(path, importer):
    """Nearly everything imports the public ops, so a change to one stops there, as it does at any `__init__.py`."""
    return not re.fullmatch(r"jaxops/ops/[^_]\w*\.py", path) or importer.startswith("jaxops/ops/")
