"""The objects that stand for tensors, pointers and streams in the arguments of a jit function."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from cute.core import leaves
from cute.core.layout import Layout, unchecked_layout
from cute.core.leaves import SymInt
from cute.core.numeric import DType, Int32, check_dtype
from cute.core.tensor import MAX_ALIGNMENT, AddressSpace, MemoryIterator, PointerType, Tensor
from cute.core.tuples import as_int_tuple, repeat_like
from cute.error_hints import AttributeHints
from cute.errors import AlignmentError, ArgumentError, LayoutError
from cute.runtime import dlpack, driver, hip


class HostPointer(MemoryIterator):
    """An address to pass to a jit function, where it becomes a `Pointer`."""

    __slots__ = ("address", "type")
    address: int

    def __init__(self, type: PointerType, address: int = 0) -> None:
        if address % type.alignment:
            raise AlignmentError(
                f"the address {address:#x} is {address % type.alignment} bytes past a "
                f"{type.alignment}-byte boundary, but was promised to be on one",
                fix="pass an aligned copy, or promise less with assumed_align.",
            )
        self._set(type=type, address=address)

    @staticmethod
    def device_type() -> int:
        """The device that a raw address or a fake tensor is assumed to be on."""
        if driver.is_hidden():
            return dlpack.CPU
        return dlpack.ROCM if hip.is_default() else dlpack.CUDA

    def __tvm_ffi_opaque_ptr__(self) -> int:
        return self.address


def _pointer_type(dtype: DType, assumed_align: int | None) -> PointerType:
    check_dtype(dtype)
    size = max(dtype.memory_bits // 8, 1)
    promised = PointerType(
        dtype, AddressSpace.gmem, size if assumed_align is None else assumed_align
    )
    return replace(promised, alignment=min(max(promised.alignment, size), MAX_ALIGNMENT))


class TensorArgument(Tensor, AttributeHints):
    """An array, or a fake one, with the layout that a function is to be compiled for.

    `order` lists the modes of a compact tensor from the fastest to the slowest: its strides then
    follow from its extents. Each ``mark_`` method changes this object, and returns it.
    """

    __slots__ = ("_summary", "array", "description", "order", "stride_width")
    layout: Layout
    array: Any
    description: dlpack.Array | None
    order: tuple[int, ...] | None
    stride_width: int
    _summary: tuple[Any, Any, str]

    def __init__(
        self,
        pointer: HostPointer,
        layout: Layout,
        array: Any = None,
        description: dlpack.Array | None = None,
        stride_width: int = 64,
    ) -> None:
        super().__init__(pointer, layout)
        self._set(array=array, description=description, order=None, stride_width=stride_width)
        self._set(_summary=(None, None, ""))

    def compiled_as(self) -> str:
        """A text that is equal for two wrapped arrays only if they compile alike.

        :meta private:
        """
        iterator, layout, text = self._summary
        if iterator is not self.iterator or layout is not self.layout:
            text = f"{self.iterator.type!r} {self.layout} {self.order}"
            self._set(_summary=(self.iterator, self.layout, text))
        return text

    def __tvm_ffi_value__(self) -> Any:
        """Pass the array itself to TVM-FFI, so that its framework supplies the current stream."""
        if self.array is None:
            raise ArgumentError(
                f"the fake {self} has no memory", fix="compile with it, then call with an array."
            )
        return self.array

    def _described(self) -> dlpack.Array:
        if self.description is None:
            raise ArgumentError(
                "a fake tensor cannot be marked", fix="give it a shape made of cute.sym_int()."
            )
        return self.description

    def _mode(self, mode: int) -> int:
        rank = len(self.shape)
        if type(mode) is not int or not -rank <= mode < rank:
            raise LayoutError(f"{self} has no mode {mode!r}", fix=f"use a mode below {rank}.")
        return mode % rank

    def mark_layout_dynamic(self, leading_dim: int | None = None) -> TensorArgument:
        """Let every extent and stride vary from call to call, except for strides of 1 and of 0.

        Args:
            leading_dim: The mode of stride 1. By default it is found from the array.

        Returns:
            This tensor, which is changed in place.

        Raises:
            LayoutError: If `leading_dim` is not a mode of stride 1.
            ArgumentError: If this is a fake tensor.
        """
        array = self._described()
        is_long = [extent > 1 and 0 not in array.shape for extent in array.shape]
        if leading_dim is None:
            leading = dlpack.leading_mode(array)
        elif is_long[leading := self._mode(leading_dim)] and array.strides[leading] != 1:
            raise LayoutError(
                f"mode {leading_dim} of {self} has the stride {array.strides[leading]}, not 1",
                fix="name the contiguous mode as leading_dim, or leave it out.",
            )
        pair = 2 if self.iterator.type.is_packed else 1
        strides = [
            1
            if mode == leading
            else 0
            if is_long[mode] and not stride
            else SymInt(self.stride_width, pair)
            for mode, stride in enumerate(array.strides)
        ]
        shape = tuple(
            _dynamic_extent(e, pair if m == leading else 1) for m, e in enumerate(array.shape)
        )
        self._set(layout=unchecked_layout(shape, tuple(strides)), order=None)
        return self

    def mark_compact_shape_dynamic(
        self, mode: int, stride_order: Sequence[int] | None = None, divisibility: int = 1
    ) -> TensorArgument:
        """Let one extent of a contiguous tensor vary from call to call.

        Args:
            mode: The mode whose extent varies.
            stride_order: The modes from the slowest to the fastest, as torch's ``dim_order`` gives
                them. By default it is found from the array.
            divisibility: A number that always divides the extent.

        Returns:
            This tensor, which is changed in place.

        Raises:
            LayoutError: If the array is not contiguous in that order, or `divisibility` does not
                divide its extent.
            ArgumentError: If this is a fake tensor.
        """
        array, chosen = self._described(), self._mode(mode)
        modes = range(len(array.shape))
        if stride_order is not None:
            order = _permutation(stride_order, len(modes))[::-1]
        else:
            by_stride = sorted(modes, key=lambda m: (array.strides[m], array.shape[m] > 1, -m))
            order = self.order or tuple(by_stride)
        compact = _compact_strides(array.shape, order, 64)
        if 0 not in array.shape and any(
            array.shape[m] > 1 and array.strides[m] != compact[m] for m in modes
        ):
            raise LayoutError(
                f"{unchecked_layout(array.shape, array.strides)} is not compact "
                f"in the order {order[::-1]}",
                fix="pass a contiguous array and its dim_order(), or use mark_layout_dynamic.",
            )
        extent = _dynamic_extent(array.shape[chosen], divisibility)
        if array.shape[chosen] % divisibility:
            raise LayoutError(
                f"extent {array.shape[chosen]} of mode {mode} is not a multiple of {divisibility}",
                fix="pad the array, or promise a smaller divisibility.",
            )
        shape = (*self.layout.shape[:chosen], extent, *self.layout.shape[chosen + 1 :])
        self._set(
            layout=unchecked_layout(shape, _compact_strides(shape, order, self.stride_width)),
            order=order,
        )
        return self


def _dynamic_extent(extent: int, divisibility: int = 1) -> SymInt:
    return SymInt(32 if extent <= Int32.limits.high else 64, divisibility)


def _permutation(order: Sequence[int], rank: int) -> tuple[int, ...]:
    if sorted(order) != list(range(rank)):
        raise LayoutError(
            f"the stride_order {order} is not an order of {rank} modes",
            fix=f"list each number below {rank} once.",
        )
    return tuple(order)


def _compact_strides(shape: Sequence[Any], order: Sequence[int], width: int) -> tuple[Any, ...]:
    strides, step = {}, 1
    for mode in order:
        strides[mode] = step if type(step) is int else SymInt(width, leaves.divisor(step))
        step = leaves.mul(step, shape[mode])
    return tuple(strides[mode] for mode in range(len(shape)))


def from_dlpack(
    tensor_dlpack: Any,
    assumed_align: int | None = None,
    use_32bit_stride: bool = False,
    *,
    enable_tvm_ffi: bool = True,
) -> TensorArgument:
    """Wrap an array, without copying, so that a function is compiled for its exact layout.

    Args:
        tensor_dlpack: An array that supports DLPack, such as one of PyTorch, JAX or NumPy.
        assumed_align: An alignment to promise, in bytes, which each call checks. By default it is
            the size of an element.
        use_32bit_stride: Make the strides that are marked dynamic 32 bits wide. An array whose
            offsets are wider is then refused.
        enable_tvm_ffi: It changes nothing, as every call goes through TVM-FFI.

    Returns:
        A tensor whose extents and strides are constants, until its ``mark_layout_dynamic`` or
        ``mark_compact_shape_dynamic`` method lets them vary.

    Raises:
        ArgumentError: If it is not an array of a supported type and device.
        AlignmentError: If its address does not have the promised alignment.
    """
    array = dlpack.describe(tensor_dlpack, "the argument of from_dlpack")
    return wrap(tensor_dlpack, array, assumed_align, 32 if use_32bit_stride else 64)


def wrap(
    source: Any, array: dlpack.Array, assumed_align: int | None = None, stride_width: int = 64
) -> TensorArgument:
    address = 0 if 0 in array.shape else array.address
    pointer = HostPointer(_pointer_type(array.dtype, assumed_align), address)
    return TensorArgument(
        pointer, unchecked_layout(array.shape, array.strides), source, array, stride_width
    )


def sym_int(width: int = 32, *, divisibility: int = 1, symbol: str | None = None) -> SymInt:
    """Make a symbolic integer: an extent or stride of a fake tensor that varies from call to call.

    Args:
        width: Its width in bits, 32 or 64.
        divisibility: A number that always divides it.
        symbol: Its name in errors. Extents with the same name must be equal at each call.

    Returns:
        The symbolic integer. Arithmetic on it, such as ``n // 2``, gives another.

    Raises:
        ArgumentError: If `width` is not 32 or 64, or `divisibility` is not a positive integer.
    """
    return SymInt(width, divisibility, symbol)


def sym_int64(divisibility: int = 1, *, symbol: str | None = None) -> SymInt:
    """Make a symbolic integer of 64 bits, as ``sym_int(64)`` does.

    Args:
        divisibility: A number that always divides it.
        symbol: Its name, as for `sym_int`.

    Returns:
        The symbolic integer.
    """
    return SymInt(64, divisibility, symbol)


def make_fake_tensor(
    dtype: DType, shape: Sequence[Any], stride: Sequence[Any], *, assumed_align: int | None = None
) -> TensorArgument:
    """Make a tensor that has no memory, to pass to `cute.compile`.

    Args:
        dtype: The element type.
        shape: An int or a `sym_int` for each mode.
        stride: An int or a `sym_int` for each mode, in elements.
        assumed_align: An alignment to promise, in bytes. By default it is the size of an element.

    Returns:
        The fake tensor.

    Raises:
        LayoutError: If `shape` and `stride` are not flat tuples of one length.
    """
    layout = Layout(shape, stride)
    if not isinstance(layout.shape, tuple) or not all(
        type(leaf) in (int, SymInt) for leaf in layout.shape + layout.stride
    ):
        raise LayoutError(
            f"an array cannot have the layout {layout}",
            fix="give flat tuples of ints and sym_ints; regroup modes inside the function.",
        )
    return TensorArgument(HostPointer(_pointer_type(dtype, assumed_align)), layout)


def make_fake_compact_tensor(
    dtype: DType,
    shape: Sequence[Any],
    *,
    stride_order: Sequence[int] | None = None,
    assumed_align: int | None = None,
    use_32bit_stride: bool = False,
) -> TensorArgument:
    """Make a contiguous fake tensor, whose strides follow from its shape.

    Args:
        dtype: The element type.
        shape: An int or a `sym_int` for each mode.
        stride_order: The rank of each mode, from 0 for the fastest. The default is column-major,
            and ``(1, 0)`` is a row-major matrix.
        assumed_align: An alignment to promise, in bytes. By default it is the size of an element.
        use_32bit_stride: Make the strides that vary 32 bits wide, rather than 64.

    Returns:
        The fake tensor.

    Raises:
        LayoutError: If `stride_order` is not a permutation of the modes.
    """
    fake = make_fake_tensor(
        dtype, shape, repeat_like(0, as_int_tuple(shape, "shape")), assumed_align=assumed_align
    )
    modes = range(len(shape))
    ranks = _permutation(modes if stride_order is None else stride_order, len(modes))
    order = tuple(sorted(modes, key=ranks.__getitem__))
    strides = _compact_strides(fake.shape, order, width := 32 if use_32bit_stride else 64)
    fake._set(layout=unchecked_layout(fake.shape, strides), order=order, stride_width=width)
    return fake


def make_ptr(
    dtype: DType,
    value: int,
    mem_space: AddressSpace = AddressSpace.gmem,
    assumed_align: int | None = None,
) -> HostPointer:
    """Wrap a raw address in GPU memory, to pass to a jit function.

    Args:
        dtype: The element type.
        value: The address, such as ``x.data_ptr()``.
        mem_space: ``AddressSpace.gmem`` or ``AddressSpace.generic``.
        assumed_align: An alignment to promise, in bytes. By default it is the size of an element.

    Returns:
        An argument that becomes a `Pointer` inside the function.

    Raises:
        ArgumentError: If `value` is not an int, or `mem_space` is another space.
        AlignmentError: If the address does not have the promised alignment.
    """
    if type(value) is not int or mem_space not in (AddressSpace.gmem, AddressSpace.generic):
        raise ArgumentError(
            f"cannot pass the address {value!r} in {mem_space} to a function",
            fix="pass an int, such as `x.data_ptr()`, in AddressSpace.gmem.",
        )
    return HostPointer(replace(_pointer_type(dtype, assumed_align), space=mem_space), value)


class FakeStream:
    """A stream to compile for. If `is_current`, calls leave it out and use the current stream."""

    def __init__(self, is_current: bool) -> None:
        self.is_current = is_current


def make_fake_stream(*, use_tvm_ffi_env_stream: bool = False) -> FakeStream:
    """Make a stand-in for a stream argument, to pass to `cute.compile`.

    Args:
        use_tvm_ffi_env_stream: Let calls leave the argument out, and launch on the current stream.

    Returns:
        The fake stream.
    """
    return FakeStream(use_tvm_ffi_env_stream)
