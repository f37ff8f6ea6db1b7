import sys
from pathlib import Path

import cute

sys.path.insert(0, str(Path(__file__).parent))

project = "opencute"
release = cute.__version__
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
    "directives",
    "entries",
]
exclude_patterns = ["_build"]
default_role = "name-or-code"
nitpicky = True
myst_heading_anchors = 3

autodoc_default_options = {
    "members": True,
    # These are internal, though their names have no underscore.
    "exclude-members": "domain, with_domain, slice_at, sliced, restructured, family",
}
autodoc_member_order = "bysource"
napoleon_numpy_docstring = False
napoleon_use_ivar = True
maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"{project} {release}"
html_static_path = ["manual.css"]
html_css_files = ["manual.css"]
html_show_copyright = False
# The button copies an example's code, without its prompts or its output.
copybutton_prompt_text = r">>> |\.\.\. ?|\$ "
copybutton_prompt_is_regexp = True
