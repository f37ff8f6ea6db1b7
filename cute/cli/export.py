"""`cute export`: write the bundle of a function that a module defines."""

from __future__ import annotations

from argparse import Namespace

from cute.cli.discovery import find_compiled, split
from cute.export import save
from cute.export.manifest import check_name


def run(options: Namespace) -> None:
    _, attribute = split(options.function)
    name = attribute.rpartition(".")[2] if options.name is None else options.name
    check_name(name)
    compiled = find_compiled(options.function, options.arch)
    print(save(compiled, options.output, name, shared_library=options.shared_library))
