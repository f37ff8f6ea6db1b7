"""The `cute` command."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from cute import __version__
from cute.errors import CuteError, user_line
from cute.isa.nvidia.targets import DEFAULT


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="cute", description="Fast GPU kernels in Python.")
    parser.add_argument("--version", action="version", version=f"opencute {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="show and compile the GEMM; on a GPU, check and time it")
    show = commands.add_parser("show", help="draw a layout or a swizzle")
    show.add_argument("layout", nargs="+", help='as Python or C++ prints it: "(4,8):(8,1)"')
    show.add_argument(
        "--svg", type=Path, metavar="FILE", help="write the picture here; - is standard output"
    )
    show.add_argument("--dtype", help="colour by the banks of elements of this type, such as f16")
    show.add_argument("--tile", metavar="M,N", help="draw a thread-value layout over this tile")
    show.add_argument("--limit", metavar="ROWS,COLUMNS", help="cut it here (default: 32,64)")
    opt = commands.add_parser("opt", help="lower the text of `compiled.mlir` or `.tile_mlir`")
    opt.add_argument("file", nargs="?", default="-", help="a module (default: standard input)")
    opt.add_argument("--arch", default=DEFAULT.name, help="the target (default: %(default)s)")
    opt.add_argument(
        "--emit",
        choices=["mlir", "lowered", "assembly", "binary", "ptx", "cubin"],
        help="the form to stop at (default: mlir with --passes, and else assembly)",
    )
    opt.add_argument("--list-passes", action="store_true", help="list the target's tile passes")
    opt.add_argument(
        "--passes", metavar="A,B", help="run these tile passes, and any earlier one that they need"
    )
    opt.add_argument(
        "--print-after-all",
        action="store_true",
        help="print the module after each tile pass, to standard error",
    )
    opt.add_argument("-o", "--output", type=Path, help="write here, not to standard output")
    function = (
        "module:name or file.py:name of a compiled function, a list of them, a plain function "
        "that returns either, or a @cute.jit function with a default for each parameter"
    )
    explain = commands.add_parser("explain", help="show what a function's kernels cost, by line")
    explain.add_argument("function", help=function)
    explain.add_argument(
        "--arch", action="append", default=[], help="a target for a jit function; may be repeated"
    )
    explain.add_argument("--json", action="store_true", help="print a line of JSON for each report")
    export = commands.add_parser("export", help="write a function's bundle of native code")
    export.add_argument("function", help=function)
    export.add_argument("-o", "--output", type=Path, default=Path(), help="the folder (default: .)")
    export.add_argument("--name", help="of the bundle and its symbols (default: the function's)")
    export.add_argument(
        "--arch", action="append", default=[], help="a target for a jit function; may be repeated"
    )
    export.add_argument(
        "--no-shared-library",
        dest="shared_library",
        action="store_false",
        help="leave out the .so, which needs a C compiler",
    )
    run = commands.add_parser("run", help="run a script that imports `cutlass`, with this package")
    run.add_argument("--cpu", action="store_true", help="run what it puts on the GPU on the CPU")
    run.add_argument("--check", action="store_true", help="as --cpu, under the checker")
    run.add_argument("-m", dest="is_module", action="store_true", help="the script is a module")
    run.add_argument("script", nargs=argparse.PARSER, help="a Python file, and its arguments")
    cache = commands.add_parser("cache", help="list or delete the compiled code on disk")
    cache.add_argument("action", nargs="?", choices=["list", "clear"], default="list")
    doctor = commands.add_parser("doctor", help="show versions, tools, GPUs and what is missing")
    doctor.add_argument(
        "--self-test", action="store_true", help="check and time the GPU, and print a report"
    )
    doctor.add_argument("--quick", action="store_true", help="run only a short self-test")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        # Most commands load MLIR, which `--help` need not wait for, and `doctor` may lack.
        import_module(f"cute.cli.{options.command}").run(options)
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (CuteError, OSError, UnicodeError) as error:
        if isinstance(error, CuteError) and error.where == user_line():
            error.where = None  # It is only the line that starts this command.
        print(f"cute {options.command}: {error}", file=sys.stderr)
        return 1
    return 0
