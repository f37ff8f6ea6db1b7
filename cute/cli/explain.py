"""`cute explain`: what the kernels of a function cost, line by line."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import redirect_stdout

from cute.cli.discovery import find_compiled
from cute.compiler import CompiledFunction
from cute.errors import ArgumentError


def run(options: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # What the module prints is not part of the report.
        found = find_compiled(options.function, options.arch)
    functions = list(found) if isinstance(found, list | tuple) else [found]
    if not functions or not all(isinstance(each, CompiledFunction) for each in functions):
        raise ArgumentError(
            f"{options.function} gives {found!r:.100}, which is not compiled",
            fix="name what cute.compile returns, or a plain function that returns that.",
        )
    reports = [each.explain() for each in functions]
    print(
        "\n".join(x.to_json() for x in reports) if options.json else "\n\n".join(map(str, reports))
    )
