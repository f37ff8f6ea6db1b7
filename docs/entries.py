"""The reference's entries: the ``names`` directive, their signatures, and links between them."""

import ast
import builtins
import dataclasses
import inspect
import re
import textwrap
from enum import Enum
from importlib import import_module
from pkgutil import resolve_name

from docutils import nodes
from sphinx.addnodes import pending_xref
from sphinx.util.docutils import SphinxDirective, SphinxRole
from sphinx.util.nodes import make_refnode


def _entry(module, name):
    value = getattr(module, name)
    if not inspect.isclass(value):
        return f".. autofunction:: {module.__name__}.{name}"
    # What a class has from a public base is listed under that base.
    public = {getattr(module, each) for each in module.__all__ if each[0].isupper()}
    bases = [base.__name__ for base in value.__mro__[1:] if base in public]
    lines = [
        f".. autoclass:: {module.__name__}.{name}",
        f":inherited-members: {', '.join([*bases, 'BaseException', 'Enum', 'tuple', 'str'])}",
        ":undoc-members:" if issubclass(value, Enum) else "",
    ]
    return "\n   ".join(lines + [f"\n   Base class: `{base}`." for base in bases[:1]])


class Names(SphinxDirective):
    """``.. names:: module`` documents each name in its body."""

    required_arguments, has_content = 1, True

    def run(self):
        module = import_module(self.arguments[0])
        entries = [_entry(module, name) for name in " ".join(self.content).split()]
        return self.parse_text_to_nodes("\n\n".join(entries))


def _signature_as_written(app, what, name, value, options, signature, returns):
    """Keep the source's aliases, such as `Shape`, which evaluating an annotation would expand."""
    is_class = inspect.isclass(value)
    if is_class and "Args:" not in (value.__doc__ or ""):
        return "", None  # Programs do not call its constructor.
    if is_class and dataclasses.is_dataclass(value):
        return None
    function = inspect.unwrap(value.__init__ if is_class else getattr(value, "__func__", value))
    if signature is None or not inspect.isfunction(function):
        return None
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, SyntaxError):
        return None
    if not isinstance(definition, ast.FunctionDef):
        return None
    parameters = re.sub(r"^(self|cls)\b(: [^,]*)?(, /)?(, )?", "", ast.unparse(definition.args))
    returns = None if is_class or not definition.returns else ast.unparse(definition.returns)
    return f"({parameters})", returns


class Code(SphinxRole):
    """Text in single backquotes is code, and a link if it is the name of an entry."""

    def run(self):
        code = nodes.literal(self.rawtext, self.text)
        # A plain word is more often a parameter, such as `shape`, than the function of that name.
        if not re.fullmatch(r"[A-Z]\w+|[a-z]\w*[._][\w.]+", self.text):
            return [code], []
        context = {key: self.env.ref_context.get(key) for key in ("py:module", "py:class")}
        link = pending_xref("", code, refdomain="py", reftype="obj", reftarget=self.text, **context)
        return [link], []


def _named(path):
    try:
        return resolve_name(path) if path.startswith("cute.") else None
    except (AttributeError, ImportError, ValueError):
        return None


def _link_by_last_name(app, env, node, text):
    """Find `Layout`, or `cute.core.layout.Layout`, at its public name `cute.Layout`."""
    if node.get("refdomain") != "py":
        return None
    target, kind = node["reftarget"], node["reftype"]
    name = target.rpartition(".")[2] if target.startswith("cute.") else target
    objects = env.get_domain("py").objects
    paths = [
        path
        for path, entry in objects.items()
        if path.endswith(f".{name}")
        and not entry.aliased
        and ("." in name or entry.objtype in ("class", "data", "exception", "function"))
    ]
    if len(paths) > 1:
        meant = _named(target) or _named(f"{node.get('py:module')}.{target}")
        paths = [path for path in paths if _named(path) is meant]
    if paths and not hasattr(builtins, target):
        path = paths[0]
        entry = objects[path]
        return make_refnode(app.builder, node["refdoc"], entry.docname, entry.node_id, text, path)
    # An annotation may name a type that has no entry. Any other reference has to resolve.
    return text if kind in ("class", "data", "obj") or hasattr(builtins, target) else None


def _prepare_links(app, tree):
    for link in tree.findall(pending_xref):
        link.attributes.pop("refspecific", None)  # Sphinx would guess between equal last names.
        link.setdefault("refdoc", app.env.docname)


def setup(app):
    app.add_directive("names", Names)
    app.add_role("name-or-code", Code())
    app.connect("autodoc-process-signature", _signature_as_written)
    app.connect("doctree-read", _prepare_links)
    app.connect("missing-reference", _link_by_last_name)
