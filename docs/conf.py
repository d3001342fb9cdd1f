"""The site: `sphinx-build -W --keep-going docs build/site`."""

import sys
from pathlib import Path

import jaxops

sys.path.insert(0, str(Path(__file__).parent / "_ext"))

project = "jaxops"
release = jaxops.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "links", "reference"]
smartquotes_action = "D"  # dashes only: "auto" in a docstring is a string to type

myst_enable_extensions = ["html_image"]
myst_heading_anchors = 4

# A name in backticks links to its entry in the reference, if it has one. Anything else in them is shown as code.
default_role = "py:obj"
add_function_parentheses = False
autodoc_member_order = "bysource"
maximum_signature_line_length = 88
napoleon_attr_annotations = False
napoleon_numpy_docstring = False
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_copy_source = False
html_show_copyright = False
