"""Gives random statements of a tile program to warp roles, which must change no result."""

import ast
import random
import re

ROLE_REFUSALS = (
    "needs this scalar",
    "another role may access",
    "all use one `tile.shared`",
    "only one role would wait",
    "a kernel with roles cannot",
    "one which the kernel writes",
)


def with_roles(source, seed):
    choices = random.Random(seed)
    roles = [
        f"tile.role('{name}', {choices.choice([4, 4, 8])}, stages={choices.choice([1, 2])})"
        for name in ("first", "second")[: choices.choice([1, 1, 2])]
    ]

    class Wrap(ast.NodeTransformer):
        def visit_FunctionDef(self, node):
            return self.generic_visit(node) if node.name == "kernel" else node

        def visit_Assign(self, node):
            # Neither scalars nor shared tiles can pass between roles, so those are rarely tried.
            is_tile = ast.unparse(node.targets[0]).startswith(("x", "v", "acc"))
            is_tile &= not re.search(r"shared|atomic|keepdims=False|\bs\d", ast.unparse(node))
            if choices.random() < (0.5 if is_tile else 0.99):
                return node
            role = ast.parse(choices.choice(roles), mode="eval").body
            return ast.With([ast.withitem(role)], [node])

    return ast.unparse(ast.fix_missing_locations(Wrap().visit(ast.parse(source))))
