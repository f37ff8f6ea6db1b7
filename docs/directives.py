"""The manual's tables of the dialects' types and ops."""

import textwrap
from importlib import import_module

from sphinx.util.docutils import SphinxDirective

from cute.dialects.ir import definitions
from cute.isa.instructions import INSTRUCTIONS
from cute.isa.target import targets_with


def _table(*rows):
    cells = "".join("* - " + "\n  - ".join(row) + "\n" for row in rows)
    return ".. list-table::\n   :header-rows: 1\n\n" + textwrap.indent(cells, "   ")


def _code(items):
    return ", ".join(f"``{item}``" for item in items)


def _pairs(kinds):
    return _code(f"{name}: {kind}" for name, kind in kinds.items())


def _op_row(name, op):
    dialect, short_name = name.split(".")
    result = _code(op.results) + ", pure" * op.pure
    row = [_code([short_name]), op.summary, _pairs(op.operands), _code(op.attributes), result]
    if dialect == "isa":
        row.append(targets_with(INSTRUCTIONS[short_name].needs)[0].name)
    return row


class Ops(SphinxDirective):
    """``.. ops:: dialect`` lists its types and its ops."""

    required_arguments = 1

    def run(self):
        (dialect,) = self.arguments
        import_module("cute.tile.ops")
        heads = ["Op", "Meaning", "Operands", "Attributes", "Result", "Needs"]
        ops = [_op_row(*op) for op in definitions.OPS.items() if op[0].startswith(f"{dialect}.")]
        text = _table(heads[: len(ops[0])], *ops)
        if types := {"cute": definitions.TYPES, "tile": definitions.TILE_TYPES}.get(dialect):
            rows = [[_code([f"!{dialect}.{name}"]), _pairs(of)] for name, of in types.items()]
            text = _table(["Type", "Parameters"], *rows) + "\n" + text
        return self.parse_text_to_nodes(text)


class Constraints(SphinxDirective):
    """Lists the constraints that stand for several types."""

    def run(self):
        rows = [[_code([name]), _code(kinds)] for name, kinds in definitions.UNIONS.items()]
        return self.parse_text_to_nodes(_table(["Constraint", "Any of"], *rows))


def setup(app):
    for directive in (Ops, Constraints):
        app.add_directive(directive.__name__.lower(), directive)
