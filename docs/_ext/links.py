"""A Sphinx extension that makes the links which work on a git host work in the site too.

A notebook, a script, a Markdown file or a folder outside `docs/` that a page links to becomes a page in `files/`. Any
other file becomes a download. A link that leads nowhere is left for Sphinx to report.
"""

import base64
import json
import os
import re
from pathlib import Path

DOCS = Path(__file__).resolve().parents[1]
ROOT, FILES = DOCS.parent, DOCS / "files"
README = ROOT / "README.md"
_SHOWN = (".ipynb", ".md", ".py")
# Code comes first, so that what only looks like a link in it is passed over.
_LINK = re.compile(
    r"^(?P<fence>`{3,}).*?^(?P=fence)|`[^`\n]*`"
    r"|(?P<opening>\]\(|<img src=\")(?!\w+:)(?P<path>[^)\"#\s]+)(?P<anchor>#[^)\s]*)?",
    re.MULTILINE | re.DOTALL,
)


def _in_the_site(path):
    """What stands for a file or a folder of the repository."""
    if path in (README, ROOT, DOCS):
        return DOCS / "index.md"
    if (path.suffix == ".md" and path.is_relative_to(DOCS)) or not (path.is_dir() or path.suffix in _SHOWN):
        return path
    # Sphinx passes over names that begin with a dot.
    return FILES / f"{str(path.relative_to(ROOT)).lstrip('.').removesuffix('.md')}.md"


def _targets(text, origin):
    paths = ((origin.parent / link["path"]).resolve() for link in _LINK.finditer(text) if link["path"])
    return [path for path in paths if path.exists()]


def _relinked(text, origin):
    """Markdown from the file `origin`, with its links as they must be on that file's page."""

    def relink(link):
        if not link["path"] or not (target := (origin.parent / link["path"]).resolve()).exists():
            return link[0]
        path = Path(os.path.relpath(_in_the_site(target), _in_the_site(origin).parent)).as_posix()
        return link["opening"] + path + ((link["anchor"] or "") if target.suffix != ".py" else "")

    return _LINK.sub(relink, text)


def _fenced(code, language):
    return f"`````{language}\n{code.rstrip()}\n`````"


def _download(path):
    return f"{{download}}`Download {path.name} <{Path(os.path.relpath(path, _in_the_site(path).parent)).as_posix()}>`"


def _notebook(path, files):
    """The cells as Markdown, with the outputs that were saved. Their pictures are added to `files`."""
    blocks = []
    for cell in json.loads(path.read_text("utf-8"))["cells"]:
        source = "".join(cell["source"])
        blocks.append(source if cell["cell_type"] == "markdown" else _fenced(source, "python"))
        for output in cell.get("outputs", ()):
            data = output.get("data", {"text/plain": output.get("text", "")})
            if "image/png" in data:
                picture = _in_the_site(path).with_name(f"{path.stem}-{len(blocks)}.png")
                files[picture] = base64.b64decode("".join(data["image/png"]))
                blocks.append(f"```{{image}} {picture.name}\n:alt: The output of the cell above\n```")
            elif text := "".join(data.get("text/plain", "")):
                blocks.append(_fenced(text, "text"))
    return "\n\n".join([*blocks, _download(path)])


def _shown_in(folder):
    return sorted(path for path in folder.iterdir() if path.suffix in _SHOWN and not path.name.startswith("_"))


def _markdown(path, files):
    if path.is_dir():
        pages = "\n".join(f"/{_in_the_site(child).relative_to(DOCS).as_posix()}" for child in _shown_in(path))
        return f"# {path.name.capitalize()}\n\n```{{toctree}}\n:maxdepth: 1\n\n{pages}\n```"
    if path.suffix == ".py":
        code = _fenced(path.read_text("utf-8"), "python")
        return f"# {path.relative_to(ROOT).as_posix()}\n\n{_download(path)}\n\n{code}"
    return _notebook(path, files) if path.suffix == ".ipynb" else path.read_text("utf-8")


def _write(app):
    files, seen, due = {}, set(), [README, *DOCS.glob("*.md"), ROOT / "notebooks"]
    while due:
        if (path := due.pop()) in seen:
            continue
        seen.add(path)
        page = _in_the_site(path)
        if page.is_relative_to(FILES):
            text = _markdown(path, files)
            files[page] = f"---\norphan: true\n---\n\n{_relinked(text, path)}\n".encode()
            due += _shown_in(path) if path.is_dir() else _targets(text, path)
        elif path.suffix == ".md":
            due += _targets(path.read_text("utf-8"), path)
    replace_folder(FILES, {path.relative_to(FILES): content for path, content in files.items()})


def replace_folder(folder, contents):
    """Make `folder` hold just these files. One that is up to date is not touched, or Sphinx would read it again."""
    wanted = {folder / name: content for name, content in contents.items()}
    for path in folder.rglob("*"):
        if path.is_file() and path not in wanted:
            path.unlink()
    for path, content in wanted.items():
        if not path.exists() or path.read_bytes() != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)


def _relink_page(app, name, source):
    if "/" not in name:
        source[0] = _relinked(source[0], DOCS / f"{name}.md")


def _relink_readme(app, path, parent, source):
    if (DOCS / path).resolve() == README:
        source[0] = _relinked(source[0], README)


def setup(app):
    app.connect("builder-inited", _write)
    app.connect("source-read", _relink_page)
    app.connect("include-read", _relink_readme)
    return {"parallel_read_safe": True}
