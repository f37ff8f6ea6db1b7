"""`cute run`: run a script that was written for CuTe DSL, as `python` would."""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import sys
from argparse import Namespace
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

from cute import compat, testing
from cute.errors import ArgumentError, CuteError
from cute.tracebacks import hide_our_frames, hide_outer_frames


def run(options: Namespace) -> None:
    sys.argv = options.script[options.script[0] == "--" :]
    if not (options.is_module or Path(sys.argv[0]).exists()):
        raise ArgumentError(f"there is no file {sys.argv[0]}", fix="give a script's path.")
    compat.install(cpu=options.cpu or options.check)
    try:
        with testing.checked() if options.check else nullcontext():
            _run_as_main(sys.argv[0], options.is_module)
    except Exception as error:
        (hide_our_frames if isinstance(error, CuteError) else hide_outer_frames)(error)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _run_as_main(name: str, is_module: bool) -> None:
    """Run as `__main__`. runpy's public functions would remove it before threads and exit hooks."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    path, first = os.path.abspath(name), slice(0 if sys.flags.safe_path else 1)
    if is_module:
        sys.path[first] = [os.getcwd()] * first.stop
        runpy._run_module_as_main(name)  # type: ignore[attr-defined]
    elif pkgutil.get_importer(path):  # A folder, or a zip file.
        sys.path[first] = [path]
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.path[first] = [str(Path(path).resolve().parent)] * first.stop
        main.__file__ = path
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(main))
