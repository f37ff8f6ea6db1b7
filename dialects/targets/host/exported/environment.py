"""Defines the symbols that a host function imports, so that an export links with libc alone.

The driver and the user's C functions are looked up at the first call. TVM-FFI's functions are
used only by a call that came through TVM-FFI; one from C keeps its stream and its error here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any

from cute.core.numeric import Int32, Int64
from cute.dialects.ir.arithmetic import scalar, value_of
from cute.dialects.ir.builder import Function, Value
from cute.dialects.ir.control import only_if, unless
from cute.dialects.targets import native as c
from cute.dialects.targets.host.exported.drivers import Driver
from cute.dialects.targets.host.exported.variants import DRIVER, Import
from cute.errors import ArgumentError, DriverError
from cute.runtime.driver import TOO_OLD_FIX

_RTLD_NOW, _RTLD_NOLOAD, _RTLD_DEFAULT = 2, 4, 0
_ERROR_BYTES = c.MESSAGE_BYTES + 64


class Environment(c.Native):
    """`is_from_c`, `stream` and `error` return the addresses of thread-local variables."""

    def __init__(self, imports: Mapping[str, Import], driver: Driver) -> None:
        super().__init__()
        self.driver = driver
        self.is_from_c, self.stream, self.error = (
            self.variable(size, per_thread=True) for size in (8, 8, _ERROR_BYTES)
        )
        self._imports = dict(imports)
        self.uses_driver = any(each.library == DRIVER for each in imports.values())
        for name, types in driver.own_calls.items() if self.uses_driver else ():
            self._imports[name] = Import(DRIVER, name, "i32", types)
        self._addresses = {name: self.variable(8) for name in self._imports}
        self._define_errors()
        self._define_query("TVMFFIEnvGetStream", ["i32", "i32"], self.stream)
        self._define_query("TVMFFIEnvCheckSignals", [], None)
        for name, (_, _, result, types) in self._imports.items():
            with self.function(name, types, result) as arguments:
                address = c.load(self._addresses[name](), Int64)
                self.end(*self.call_through(address, arguments, result))
        for of_driver in (False, True):
            self._define_start(of_driver)

    @contextmanager
    def function(self, name: str, types: Sequence[str], result: str) -> Iterator[list[Value]]:
        with self.define(name, types, result, Function(is_kernel=False)) as arguments:
            yield arguments

    def end(self, *results: Value) -> None:
        self.builder.operation("llvm.return", (), results)

    def start(self, *, driver: bool = False) -> None:
        """Resolve the driver's functions, or the other imports. On failure, return."""
        status = self.call(f"environment.start.{driver:d}")
        with unless(status == 0):
            self.leave(status)

    @contextmanager
    def _through_tvm_ffi(self, name: str) -> Iterator[Any]:
        """Yield the address of TVM-FFI's own function, in a branch that runs only if TVM-FFI is the
        caller.
        """
        kept = self.variable(8)()
        with only_if(c.load(self.is_from_c(), Int64) == 0):
            with only_if(c.load(kept, Int64) == 0):
                c.store(kept, self._look_up(Int64(_RTLD_DEFAULT), name))
            with only_if(c.load(kept, Int64) != 0):
                yield c.load(kept, Int64)

    def _look_up(self, library: Any, symbol: str) -> Any:
        return self.call("dlsym", library, self.string(symbol), result="i64")

    def _define_errors(self) -> None:
        name = "TVMFFIErrorSetRaisedFromCStr"
        with self.function(name, ["i64", "i64"], "void") as arguments:
            texts = (c.Text(scalar(each, Int64)) for each in arguments)
            self.format(self.error(), _ERROR_BYTES, "{}: {}", *texts)
            with self._through_tvm_ffi(name) as address:
                self.call_through(address, arguments, "void")
            self.end()

    def _define_query(self, name: str, types: list[str], result_for_c: Any) -> None:
        """Define a TVM-FFI query.

        A C caller gets the pointer stored at `result_for_c`, or else the int 0.
        """
        result, dtype = ("i64", Int64) if result_for_c else ("i32", Int32)
        with self.function(name, types, result) as arguments:
            answer = c.array([c.load(result_for_c(), Int64) if result_for_c else 0], dtype)
            with self._through_tvm_ffi(name) as address:
                c.store(answer, *self.call_through(address, arguments, result))
            self.end(value_of(c.load(answer, dtype), dtype))

    def _require(self, found: Any, library: str, what: str) -> None:
        error, fix = ArgumentError, "add its folder to LD_LIBRARY_PATH, or link the program to it."
        with only_if(found == 0):
            reason = c.Text(self.call("dlerror", result="i64"))
            if library == DRIVER:
                self.fail(DriverError, f"cannot find {what}: {{}}\nFix: {self.driver.fix}", reason)
            else:
                self.fail(error, f"cannot find {c.literal(what)}: {{}}\nFix: {fix}", reason)

    def _open(self, files: Sequence[str]) -> Any:
        """The first of these that is loaded already, or else the first that loads; or null."""
        handle = c.array([0], Int64)
        for flags, file in product((_RTLD_NOW | _RTLD_NOLOAD, _RTLD_NOW), files):
            with only_if(c.load(handle, Int64) == 0):
                c.store(handle, self.call("dlopen", self.string(file), flags, result="i64"))
        return c.load(handle, Int64)

    def _define_start(self, of_driver: bool) -> None:
        """Threads that race here store the same addresses."""
        with self.function(f"environment.start.{of_driver:d}", [], "i32"):
            is_done = self.variable(8)()
            with unless(c.compare_and_swap(is_done, Int64(1), 1) == 1):
                handles: dict[str, Any] = {"": Int64(_RTLD_DEFAULT)}
                for name, (library, symbol, *_) in self._imports.items():
                    if (library == DRIVER) != of_driver:
                        continue
                    if library not in handles:
                        handles[library] = self._open(self.driver.files if of_driver else [library])
                        what = (
                            self.driver.title if library == DRIVER else f"the library of {symbol}"
                        )
                        self._require(handles[library], library, what)
                    address = self._look_up(handles[library], symbol)
                    if library == DRIVER:
                        message = f"the CUDA driver is too old to have {symbol}\nFix: {TOO_OLD_FIX}"
                        self.check(address != 0, DriverError, message)
                    else:
                        self._require(address, library, f"the C function {symbol}")
                    c.store(self._addresses[name](), address)
                if of_driver and self.uses_driver:
                    self.driver.start(self)
                c.compare_and_swap(is_done, Int64(0), 1)
            self.end(value_of(0, Int32))
