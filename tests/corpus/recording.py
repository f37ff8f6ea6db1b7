"""Saves each module that is traced, named by its digest and the target that it was traced for."""

import hashlib
import runpy
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

from cute.compiler.program import Program


class _Recorded(BaseException):
    """Ends a compile of which only the trace was wanted."""


@contextmanager
def recording(folder, label, *, stop=False):
    create = Program.__init__

    def create_and_save(program, *arguments, **options):
        create(program, *arguments, **options)
        text = program.trace.mlir
        if "gpu.func" in text:
            digest = hashlib.sha256(text.encode()).hexdigest()[:12]
            Path(folder, f"{label}-{digest}.{program.target.name}.mlir").write_text(text)
        if stop:
            raise _Recorded

    Path(folder).mkdir(parents=True, exist_ok=True)
    with mock.patch.object(Program, "__init__", create_and_save), suppress(_Recorded):
        yield


def record_seeds(folder, seeds):
    from tests.fuzz import tiles

    for seed in seeds:
        program = tiles.program_for(seed, "cpu")
        buffers = tiles.stored(program, tiles.inputs(program, seed), "cpu")
        with recording(folder, f"seed{seed}", stop=True):
            tiles.compiled_for(program, buffers, program.target)


def record_command(folder, command):
    """`command` is a script, or the name of a module such as pytest, and then its arguments."""
    name, is_script = command[0], command[0].endswith(".py")
    sys.argv = command
    sys.path.insert(0, str(Path(name).parent))
    with recording(folder, Path(name).stem):
        (runpy.run_path if is_script else runpy.run_module)(name, run_name="__main__")
