"""Configures Sphinx, which `make docs` runs."""

project = html_title = "paddle_moe"
root_doc = "contents"  # which keeps Sphinx's own syntax out of index.md
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_static_path = html_css_files = ["tables.css"]
html_show_copyright = False
highlight_language = "none"
smartquotes = False  # which would curl the quotes of arguments
myst_heading_anchors = 3
default_role = "code"  # so that `name` in a docstring is code, as it is in Markdown
toc_object_entries_show_parents = "hide"

napoleon_use_ivar = True
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_inherit_docstrings = False
autodoc_default_options = {
    "members": True,
    # Of our own base classes, but not of these.
    "inherited-members": "Layer, LayerList, Optimizer, AdamW, ClipGradBase, dict, tuple",
    # Parts of the package call these on each other, so they have no underscore.
    "exclude-members": "adjustable_settings, apply_gradients, backward, inputs, load_dict, "
    "masking, naming, of_file, set_dict, stack, step_inside, stream_dtype, take_over, "
    "take_over_with",
}
