"""Redirects a script's use of `torch.cuda` to the CPU.

The script's "GPU" tensors are CPU tensors whose storage is recorded here. Only the
script is told that they are on a GPU: torch itself and this package see CPU tensors.
"""

from __future__ import annotations

import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial, wraps
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from cute import executor
from cute.compat.scaled_mm import scaled_mm
from cute.errors import DriverError, is_library_module
from cute.isa.cpu import cpu_target
from cute.utils import HardwareInfo

_CPU, _GPU = torch.device("cpu"), torch.device("cuda", 0)
_DEVICE_ATTRIBUTES = {"is_cuda": True, "is_cpu": False, "device": _GPU, "get_device": 0}
_on_gpu: set[int] = set()
"""The ids of the storages that stand for a GPU's memory."""
_kept_alive: dict[int, Any] = {}
_NOT_SCRIPTS = ("torch", "tvm_ffi")
_ALIGNMENT = 256
_ALLOCATING = {
    *(f"{fill}_like" for fill in ("empty", "full", "ones", "zeros")),
    *(f"new_{fill}" for fill in ("empty", "full", "ones", "zeros")),
}
_MAX_KEPT, _MAX_KEPT_BYTES = 1024, 1 << 29


def _is_script(frame: FrameType) -> bool:
    while frame.f_code.co_name == "__torch_function__" and frame.f_back:  # Another mode's.
        frame = frame.f_back
    module = frame.f_globals.get("__name__") or ""
    if module.partition(".")[0] == "cute":  # A program may have a folder of that name.
        return module == "cute.compat.torch" or not is_library_module(module)
    return module.partition(".")[0] not in _NOT_SCRIPTS


def _storages(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for each in value:
            yield from _storages(each)
    elif type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_cpu:
        with suppress(RuntimeError):  # A sparse tensor has none.
            yield value.untyped_storage()


def _mark_on_gpu(storage: Any) -> None:
    """Also register it with the executor, since a kernel may reach it through a raw address."""
    _on_gpu.add(id(storage))
    weakref.finalize(storage, _on_gpu.discard, id(storage))
    weakref.finalize(storage, executor.register_memory(storage.data_ptr(), storage.nbytes()))


def _keep_alive(storage: Any) -> None:
    """torch keeps freed GPU memory mapped, so scripts that keep only an address still work."""
    _kept_alive.pop(id(storage), None)
    _kept_alive[id(storage)] = storage
    while (
        len(_kept_alive) > _MAX_KEPT
        or sum(each.nbytes() for each in _kept_alive.values()) > _MAX_KEPT_BYTES
    ):
        del _kept_alive[next(iter(_kept_alive))]


def _move(tensor: Any, storage: Any) -> None:
    storage.copy_(tensor.untyped_storage())
    moved = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    tensor.data = moved.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _align(tensor: Any) -> None:
    """Realign to 256 bytes, as scripts assume of GPU memory. torch aligns CPU memory to 64."""
    for storage in _storages(tensor):
        if storage.data_ptr() % _ALIGNMENT:
            padded = torch.UntypedStorage(storage.nbytes() + _ALIGNMENT, device=_CPU)
            start = -padded.data_ptr() % _ALIGNMENT
            _move(tensor, padded[start : start + storage.nbytes()])


def _make_resizable(tensor: Any) -> None:
    if not (storage := tensor.untyped_storage()).resizable():
        _move(tensor, torch.UntypedStorage(storage.nbytes(), device=_CPU))


def _kind_of(device: Any) -> str | None:
    if isinstance(device, torch.Tensor):
        return "cuda" if any(id(each) in _on_gpu for each in _storages(device)) else "cpu"
    if type(device) is int:
        return "cuda"
    return torch.device(device).type if isinstance(device, str | torch.device) else None


class _Redirection(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        given = {id(each) for each in _storages((args, [*kwargs.values()]))}
        was_on_gpu = not given.isdisjoint(_on_gpu)
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        if name in _DEVICE_ATTRIBUTES and was_on_gpu and _is_script(sys._getframe(1)):
            return _DEVICE_ATTRIBUTES[name]
        if name == "data_ptr" and was_on_gpu and _is_script(sys._getframe(1)):
            _keep_alive(args[0].untyped_storage())
        if name == "_scaled_mm" and was_on_gpu:
            func = scaled_mm
        if name == "record_stream":
            return None
        if kwargs.get("device") is None and func in _device._device_constructors():
            kwargs |= {"device": default} if (default := _device.CURRENT_DEVICE) else {}
        wanted = _kind_of(kwargs.get("device"))
        if name in ("cuda", "cpu", "pin_memory"):
            wanted, func = "cuda" if name == "cuda" else "cpu", torch.Tensor.to
            args, kwargs = args[:1], {k: v for k, v in kwargs.items() if k == "memory_format"}
        elif name == "to" and len(args) > 1 and (target := _kind_of(args[1])):
            wanted, was_on_gpu = target, _kind_of(args[0]) == "cuda"
            if target == "cuda" and not isinstance(args[1], torch.Tensor):
                args = (args[0], _CPU, *args[2:])
        if wanted == "cuda" and kwargs.get("device") is not None:
            kwargs["device"] = _CPU
        kwargs.pop("pin_memory", None)
        if name in ("resize_", "resize_as_") and was_on_gpu:
            _make_resizable(args[0])
        with _differentiating() if was_on_gpu and name in ("backward", "grad") else nullcontext():
            result = func(*args, **kwargs)
        is_on_gpu = was_on_gpu if wanted is None else wanted == "cuda"
        is_borrowed = name in ("as_tensor", "asarray") and not given
        if is_on_gpu != was_on_gpu and (
            is_borrowed or any(id(each) in given for each in _storages(result))
        ):
            result = result.clone()  # A move between devices is a copy.
        is_made = is_on_gpu and (wanted or name in _ALLOCATING) and type(result) is torch.Tensor
        if is_made and not any(id(each) in given for each in _storages(result)):
            _align(result)
        for storage in _storages(result) if is_on_gpu else ():
            if id(storage) not in given and id(storage) not in _on_gpu:
                _mark_on_gpu(storage)
        return result


@contextmanager
def _differentiating() -> Iterator[None]:
    """torch runs the `backward` of a script's own function with the redirection switched off."""
    plain = BackwardCFunction.apply

    def apply(self: Any, *gradients: Any) -> Any:
        for storage in _storages(gradients):
            if id(storage) not in _on_gpu:
                _mark_on_gpu(storage)
        with _Redirection():
            return plain(self, *gradients)

    BackwardCFunction.apply = apply
    try:
        yield
    finally:
        BackwardCFunction.apply = plain


def _redirect_custom_operators() -> None:
    """A script's operator for the GPU is registered for the CPU, and runs with the redirection."""
    register = torch.library.CustomOpDef.register_kernel

    def register_kernel(self: Any, device_types: Any, fn: Any = None, /) -> Any:
        if fn is None:
            return partial(register_kernel, self, device_types)
        if (getattr(fn, "__module__", None) or "").partition(".")[0] in _NOT_SCRIPTS:
            return register(self, device_types, fn)

        @wraps(fn)
        def redirected(*args: Any, **kwargs: Any) -> Any:
            with _Redirection():
                return fn(*args, **kwargs)

        kinds = [device_types] if isinstance(device_types, str) else device_types
        kinds = kinds and [*{"cpu" if each == "cuda" else each for each in kinds}]
        register(self, kinds, redirected)
        return fn

    torch.library.CustomOpDef.register_kernel = register_kernel


class Stream:
    """All work has ended when its call returns, so there is nothing to order or wait for."""

    cuda_stream, device = 0, _GPU

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    synchronize = wait_stream = wait_event = __exit__ = __init__

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.cuda_stream

    def __enter__(self) -> Stream:
        return self

    def query(self) -> bool:
        return True

    def record_event(self, event: Event | None = None) -> Event:
        (event := event or Event()).record()
        return event


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    synchronize = wait = __init__

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Event) -> float:
        return (end_event._seconds - self._seconds) * 1000


def _refuse_graph(*_: Any, **__: Any) -> None:
    raise DriverError("the CPU cannot record a CUDA graph", fix="call the functions directly.")


def _cuda_stubs() -> dict[str, Any]:
    def returning(value: Any) -> Callable[..., Any]:
        return lambda *_, **__: value

    info, (major, minor) = HardwareInfo(), divmod(cpu_target().generation, 10)
    properties = SimpleNamespace(
        name="CPU",
        major=major,
        minor=minor,
        multi_processor_count=info.get_device_multiprocessor_count(),
        L2_cache_size=info.get_l2_cache_size_in_bytes(),
        shared_memory_per_block_optin=cpu_target().shared.capacity,
    )
    return {
        "is_available": returning(True),
        "is_bf16_supported": returning(True),
        "is_current_stream_capturing": returning(False),
        "nvtx": SimpleNamespace(
            range=returning(nullcontext()),
            range_push=returning(0),
            range_pop=returning(0),
            mark=returning(None),
        ),
        "device_count": returning(1),
        "current_device": returning(0),
        "get_device_capability": returning((major, minor)),
        "get_device_name": returning(properties.name),
        "get_device_properties": returning(properties),
        **dict.fromkeys(("init", "set_device", "set_stream", "synchronize"), returning(None)),
        **dict.fromkeys(("current_stream", "default_stream"), returning(Stream())),
        **dict.fromkeys(("device", "stream"), returning(nullcontext())),
        **dict.fromkeys(("Stream", "ExternalStream"), Stream),
        **dict.fromkeys(("CUDAGraph", "graph"), _refuse_graph),
        "Event": Event,
    }


def _redirect_profiler() -> None:
    """With no GPU, torch refuses a profile that asks only for the GPU's activity."""
    original = torch.profiler.profile.__init__

    def initialize(self: Any, **options: Any) -> None:
        original(self, **options | {"activities": [torch.profiler.ProfilerActivity.CPU]})

    torch.profiler.profile.__init__ = initialize


def redirect() -> None:
    """For the rest of the process; but torch redirects tensors only in the calling thread."""
    stubs = _cuda_stubs()

    class Redirected(type(torch.cuda)):  # type: ignore[misc]
        def __getattribute__(self, name: str) -> Any:
            if name in stubs and _is_script(sys._getframe(1)):
                return stubs[name]
            return super().__getattribute__(name)

    torch.cuda.__class__ = Redirected
    _redirect_custom_operators()
    _redirect_profiler()
    _Redirection().__enter__()
