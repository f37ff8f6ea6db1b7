"""`cute.compile`: compiling a jit function before it is called."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from cute.compiler.compiled import CompiledFunction
from cute.compiler.decorators import Call, JitFunction
from cute.compiler.options import Options, parse_options
from cute.compiler.variants import Variant
from cute.dialects.ir.functions import symbol
from cute.errors import ArgumentError
from cute.frontend.traceable import Traceable
from cute.tracebacks import entry_point


class Compiler:
    """Compile a jit function ahead of its calls: ``cute.compile(func, *args)``.

    Options go in brackets, as in ``compile[GPUArch("sm_80")](func, *args)``.

    Args:
        func: A jit function, a jit method, or an object whose ``__call__`` is one.
        *args: Arguments like those of later calls. Fake tensors may stand for arrays.
        **kwargs: Keyword arguments of `func`. Two names are special, unless `func` has such a
            parameter. ``options=`` gives options as flags, such as
            ``"--gpu-arch sm_80 --keep-ptx"``. ``out_idx=`` gives the indices or names of tensor
            parameters that each call is to allocate and return. Their extents are constants, or
            expressions of the symbolic integers in the inputs' shapes.

    Returns:
        A `CompiledFunction`.

    Raises:
        ArgumentError: If `func` is not a jit function, or an argument or an option is not valid.

    Example:
        >>> @cute.jit
        ... def first(x):
        ...     return x[0]
        >>> fake = cute.runtime.make_fake_compact_tensor(cute.Int64, (cute.sym_int(),))
        >>> cute.compile(first, fake)(np.arange(5, 9))
        5
    """

    def __init__(self, options: Options) -> None:
        self._options = options

    def __getitem__(self, options: Any) -> Compiler:
        given = options if isinstance(options, tuple) else [options]
        return type(self)(self._options.updated(given))

    @entry_point
    def __call__(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> CompiledFunction:
        function, owner = _jit_function_of(func)
        flags, out_idx = (
            None if name in function.signature.parameters else kwargs.pop(name, None)
            for name in ("options", "out_idx")
        )
        options = self._options.updated(parse_options(flags or ""))
        call = Call(function, (*owner, *args), kwargs)
        compiled = call.compile(options, has_object=bool(owner), out_idx=out_idx)
        _keep_files(compiled, options)
        return compiled


def _jit_function_of(func: Callable[..., Any]) -> tuple[JitFunction, tuple[Any, ...]]:
    """With its object, if it is a method."""
    target: Any = func
    if not isinstance(target, Traceable | MethodType | FunctionType | type):
        target = getattr(func, "__call__", None)  # noqa: B004
    owner = (target.__self__,) if isinstance(target, MethodType) else ()
    function = target.__func__ if owner else target
    if not isinstance(function, JitFunction):
        raise ArgumentError(
            f"{getattr(func, '__name__', func)!r:.100} is not a @cute.jit function",
            fix="compile its `.function`, with the values that `.tune(...).best` gives."
            if hasattr(func, "tune")
            else "compile a function marked @cute.jit; it is what launches a @cute.kernel.",
        )
    return function, owner


def compile_as_called(func: Callable[..., Any], args: tuple[Any, ...]) -> CompiledFunction:
    """The code that a plain call runs on a GPU, which is specialized for aligned arguments."""
    function, owner = _jit_function_of(func)
    call = Call(function, (*owner, *args), {})
    return Variant(call.compile(Options(), has_object=bool(owner)), call.passed).specialized()


def _keep_files(compiled: CompiledFunction, options: Options) -> None:
    text, code = compiled._program.backend.suffixes
    for kind in [text] * options.keep_ptx + [code] * options.keep_cubin:
        file = options.folder / f"{symbol(compiled.__name__)}.{compiled.arch}.{kind}"
        contents = compiled.assembly.encode() if kind == text else compiled.binary
        try:
            options.folder.mkdir(parents=True, exist_ok=True)
            file.write_bytes(contents)
        except OSError as error:
            raise ArgumentError(
                f"cannot write {file}: {error}", fix="give another DumpDir."
            ) from None


compile = Compiler(Options())
