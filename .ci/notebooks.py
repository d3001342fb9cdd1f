"""Runs the notebooks, and fails on an error, a warning, a machine's path or a missing plot in their outputs."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parents[1] / "notebooks"


def faults(notebook: nbformat.NotebookNode) -> Iterator[str]:
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    if not any("image/png" in output.get("data", {}) for output in outputs):
        yield "has no plot"
    for output in outputs:
        text = output.get("text") or output.get("data", {}).get("text/plain", "")
        if output.get("name") == "stderr":
            yield f"writes to stderr: {text}"
        elif f"{FOLDER.parent}/" in text or "site-packages" in text:
            yield f"shows a path: {text}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, default=sorted(FOLDER.glob("*.ipynb")))
    parser.add_argument("--write", action="store_true", help="store the new outputs in the notebooks")
    args = parser.parse_args()
    found = []
    for path in args.paths:
        print(f"running {path.name}", flush=True)
        notebook = nbformat.read(path, as_version=4)
        if not args.write:
            found += [f"{path.name}, as stored, {fault}" for fault in faults(notebook)]
        client = NotebookClient(notebook, timeout=600, record_timing=False, coalesce_streams=True)
        client.km = client.create_kernel_manager()
        client.km.ip = "127.0.0.1"
        client.execute(cwd=path.parent)
        found += [f"{path.name} {fault}" for fault in faults(notebook)]
        if args.write:
            nbformat.write(notebook, path)
    print(*found or ["notebooks: passed"], sep="\n")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
