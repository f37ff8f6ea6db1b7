"""Options of `cute.compile`, as objects and as the flags of one string."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from cute.dialects.ir.settings import Settings
from cute.errors import ArgumentError
from cute.isa.target import Target, named

_FLAGS: dict[str, type[Option]] = {}


@dataclass(frozen=True)
class Options:
    """`settings` go into the module; the rest say what is done with it."""

    target: Target | None = None
    settings: Settings = field(default_factory=Settings)
    ptxas: tuple[str, ...] = ()
    keep_ptx: bool = False
    keep_cubin: bool = False
    folder: Path = Path()
    trace_key: str | None = None
    """For `cute.kernels`: everything else that decides the trace, which is then cached on disk."""
    is_library_kernel: bool = False
    """For `cute.kernels`: its tiles are known to fit, so they are lowered only for the device of a
    call; and it limits its own sizes, so it needs no overflow checks."""

    def updated(self, given: Iterable[object]) -> Options:
        options = self
        for each in given:
            option = each() if isinstance(each, type) and issubclass(each, _Switch) else each
            if not isinstance(option, Option):
                raise ArgumentError(
                    f"{option!r} is not a compile option",
                    fix='write cute.compile[cute.GPUArch("sm_90a")](function, *arguments).',
                )
            options = option._applied(options)
        return options

    def with_settings(self, **changes: Any) -> Options:
        return replace(self, settings=replace(self.settings, **changes))


class Option:
    def __init_subclass__(cls, flag: str = "") -> None:
        if flag:
            _FLAGS[flag] = cls

    def __init__(self, val: Any) -> None:
        self.value = val
        self._applied(Options())

    def _applied(self, options: Options) -> Options:
        raise NotImplementedError

    def _refuse(self, fix: str) -> NoReturn:
        raise ArgumentError(f"{self!r} is not valid", fix=fix)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class _Switch(Option):
    def __init__(self, val: bool = True) -> None:
        super().__init__(val)
        if val not in (True, False):
            self._refuse("pass True or False.")


class GPUArch(Option, flag="gpu-arch"):
    """The compile option that names the target architecture.

    Without it, that of the tensors' GPU is used, and sm_90a for CPU arrays. If there are only fake
    tensors, that of the current GPU is used, or else sm_90a.

    Args:
        val: A name such as "sm_80" or "sm_90a".
    """

    def _applied(self, options: Options) -> Options:
        return replace(options, target=named(self.value))


class OptLevel(Option, flag="opt-level"):
    """The compile option that sets how hard LLVM and ptxas optimise a GPU's kernels.

    Args:
        val: From 0 to 3. Without this option the level is 3.

    Raises:
        ArgumentError: If `val` is out of range.
    """

    def _applied(self, options: Options) -> Options:
        if not re.fullmatch("[0-3]", str(self.value)):
            self._refuse("pass 0, 1, 2 or 3.")
        return options.with_settings(opt_level=int(self.value))


class PtxasOptions(Option, flag="ptxas-options"):
    """The compile option that passes more arguments to ptxas.

    Args:
        val: The arguments, quoted as for a shell, such as "--maxrregcount 64".

    Raises:
        ArgumentError: If `val` is not a string, or a quote is not closed.
    """

    def _applied(self, options: Options) -> Options:
        return replace(options, ptxas=(*options.ptxas, *_words(self.value)))


class EnableAssertions(_Switch, flag="enable-assertions"):
    """The compile option that controls the checks in a GPU's kernels.

    Host code and the CPU make their checks either way.

    Args:
        val: With True, a failed check prints its line, thread and message before it traps. With
            False, the kernels make no checks.
    """

    def _applied(self, options: Options) -> Options:
        return options.with_settings(assertions="report" if self.value else "ignore")


class GenerateLineInfo(_Switch, flag="generate-line-info"):
    """The compile option that records Python's line numbers, for profilers and debuggers.

    Args:
        val: Whether to put them into the PTX and the CUBIN.
    """

    def _applied(self, options: Options) -> Options:
        return options.with_settings(line_info=bool(self.value))


class ContractFMA(_Switch, flag="contract-fma"):
    """The compile option that lets a multiply and an add fuse into one instruction.

    Args:
        val: With False, a kernel rounds after each multiply, as Python does. `cute.fma` still
            fuses.
    """

    def _applied(self, options: Options) -> Options:
        return options.with_settings(contract=bool(self.value))


class KeepPTX(_Switch, flag="keep-ptx"):
    """The compile option that writes ``<function>.<architecture>.ptx`` into the `DumpDir`.

    Args:
        val: Whether to write the file.
    """

    def _applied(self, options: Options) -> Options:
        return replace(options, keep_ptx=bool(self.value))


class KeepCUBIN(_Switch, flag="keep-cubin"):
    """The compile option that writes ``<function>.<architecture>.cubin`` into the `DumpDir`.

    Args:
        val: Whether to write the file.
    """

    def _applied(self, options: Options) -> Options:
        return replace(options, keep_cubin=bool(self.value))


class DumpDir(Option, flag="dump-dir"):
    """The compile option that names the folder for `KeepPTX` and `KeepCUBIN`.

    Args:
        val: Its path. It is created if need be. Without this option it is the current folder.

    Raises:
        ArgumentError: If `val` is not a path.
    """

    def _applied(self, options: Options) -> Options:
        if not isinstance(self.value, str | os.PathLike):
            self._refuse("pass the path of a folder.")
        return replace(options, folder=Path(self.value).expanduser())


class EnableTVMFFI(_Switch, flag="enable-tvm-ffi"):
    """A compile option that changes nothing, as every compiled function is called through TVM-FFI.

    Args:
        val: True or False.
    """

    def _applied(self, options: Options) -> Options:
        return options


def _words(text: Any) -> list[str]:
    try:
        return shlex.split(text if isinstance(text, str) else "'")
    except ValueError:
        raise ArgumentError(
            f"{text!r:.200} is not a string of options", fix="pass a str, and close its quotes."
        ) from None


def parse_options(text: str) -> list[Option]:
    """A switch is ``--flag`` or ``--no-flag``; any other option is ``--flag value``."""
    if text == "":
        return []
    parser, words = (
        argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False),
        iter(_words(text)),
    )
    for flag, kind in _FLAGS.items():
        action = argparse.BooleanOptionalAction if issubclass(kind, _Switch) else "store"
        parser.add_argument(f"--{flag}", dest=flag, action=action)
    # The value for ptxas is itself a flag.
    joined = [f"{word}={next(words, '')}" if word == "--ptxas-options" else word for word in words]
    try:
        given, unread = parser.parse_known_args(joined)
    except argparse.ArgumentError as error:
        unread = [str(error)]
    if unread:
        flags = ", ".join(f"--{flag}" for flag in _FLAGS)
        raise ArgumentError(f"cannot read `options`: {shlex.join(unread)}", fix=f"use {flags}.")
    return [_FLAGS[flag](value) for flag, value in vars(given).items() if value is not None]
