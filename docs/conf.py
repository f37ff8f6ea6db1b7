import sys
from pathlib import Path

import cute

sys.path.insert(0, str(Path(__file__).parent))

project = "opencute"
release = cute.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "directives"]
exclude_patterns = ["_build"]
default_role = "code"
myst_heading_anchors = 2
autodoc_default_options = {
    "members": True,
    "exclude-members": "domain, with_domain, slice_at, sliced, restructured",  # The algebra's own.
}
autodoc_typehints = "none"
autodoc_member_order = "bysource"
html_show_copyright = False
html_theme_options = {"page_width": "1200px", "body_max_width": "none", "code_font_size": "0.8em"}
