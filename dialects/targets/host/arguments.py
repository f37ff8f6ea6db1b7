"""Reading the arguments of a TVM-FFI call, and checking them against the function's types."""

from __future__ import annotations

from functools import reduce
from itertools import count
from struct import Struct
from typing import Any, NamedTuple

from cute.core import leaves, tuples
from cute.core.leaves import SymInt
from cute.core.numeric import (
    DTYPES,
    Boolean,
    DType,
    Float,
    Float64,
    Int32,
    Int64,
    Integer,
    Uint64,
    select,
)
from cute.core.tensor import PointerType
from cute.dialects.ir import types
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value
from cute.dialects.ir.control import only_if, unless
from cute.dialects.ir.types import StreamType, TensorType
from cute.dialects.lowering.floats import decode_float, encode_float, to_odd_float32
from cute.dialects.lowering.views import address_type, step_bytes_of
from cute.dialects.targets.native import (
    Native,
    Text,
    array,
    as_pointer,
    literal,
    load,
    stack,
    store,
)
from cute.errors import AlignmentError, ArgumentError, CuteError, LayoutError
from cute.runtime import dlpack

# TVMFFIAny is {int32 type, int32, int64 payload}. These are its type indices.
_NONE, _INT, _BOOL, _FLOAT, _OPAQUE_POINTER, _DLTENSOR, _TENSOR_OBJECT = 0, 1, 2, 3, 4, 7, 70
ANY_BYTES, _PAYLOAD, _OBJECT_HEADER = 16, 8, 24
# The offsets of DLTensor's fields.
_DATA, _DEVICE_TYPE, _DEVICE_ID, _RANK, _DTYPE = 0, 8, 12, 16, 20
_SHAPE, _STRIDES, _BYTE_OFFSET = 24, 32, 40

_NAMED_TYPE, _UNNAMED = Struct("=i19sx"), "something else"
_RECOMPILE = "pass a tensor like the one that it was compiled with, or compile for this one."
_COLUMN_MAJOR = " make_fake_compact_tensor is column-major, unless you pass a stride_order."


class TensorFields(NamedTuple):
    """The run-time fields of a tensor argument."""

    name: str
    address: Any
    element_bytes: int
    extents: list[Any]
    strides: list[Any]


def is_tensor(slot: Any) -> Any:
    index = load(slot, Int32)
    return (index == _DLTENSOR) | (index == _TENSOR_OBJECT)


class DLTensor:
    """Reads the fields of the DLTensor at `start`."""

    def __init__(self, start: Any) -> None:
        self._start = start
        self.device_type, self.device, self.rank, self.type_code = (
            load(start + offset, Int32) for offset in (_DEVICE_TYPE, _DEVICE_ID, _RANK, _DTYPE)
        )
        self.address = load(start + _DATA, Int64) + load(start + _BYTE_OFFSET, Int64)

    @classmethod
    def in_slot(cls, slot: Any) -> DLTensor:
        payload = payload_of(slot)
        return cls(select(load(slot, Int32) == _DLTENSOR, payload, payload + _OBJECT_HEADER))

    def holds(self, dtype: DType) -> Any:
        return reduce(lambda a, b: a | b, (self.type_code == x for x in dlpack.codes_for(dtype)))

    def layout(self, rank: int) -> tuple[list[Any], list[Any]]:
        shape, given = load(self._start + _SHAPE, Int64), load(self._start + _STRIDES, Int64)
        extents = [load(shape + 8 * index, Int64) for index in range(rank)]
        # No strides means row-major; the shape is then read in their place, and ignored.
        source, strides, compact = select(given == 0, shape, given), [], Int64(1)
        for index in reversed(range(rank)):
            strides.append(select(given == 0, compact, load(source + 8 * index, Int64)))
            compact = compact * extents[index]
        return extents, strides[::-1]


class Arguments:
    """Unpacks one argument after another. `device` is that of the first tensor, if any."""

    def __init__(self, native: Native, function: str, device_type: int) -> None:
        self.native, self.function, self.device_type = native, function, device_type
        self.device: Any = None
        self.tensors: list[TensorFields] = []
        self._name = ""

    def _check(
        self,
        condition: Any,
        problem: str,
        *values: Any,
        fix: str,
        error: type[CuteError] = ArgumentError,
    ) -> None:
        subject = literal(f"argument `{self._name}` of {self.function}")
        self.native.check(condition, error, f"{subject} {problem}\nFix: {fix}", *values)

    def unpack(self, slot: Any, name: str, kind: Any) -> list[Value]:
        """The builtin values of the argument at `slot`. A scalar's `kind` is its element type."""
        self._name = name
        index, payload = load(slot, Int32), load(slot + _PAYLOAD, Int64)
        if isinstance(kind, TensorType):
            fix = "pass an array that supports DLPack."
            self._check(is_tensor(slot), "must be a tensor", fix=fix)
            return self._tensor(DLTensor.in_slot(slot), kind)
        if isinstance(kind, PointerType | StreamType):
            is_address = (index == _OPAQUE_POINTER) | (index == _INT) | (index == _NONE)
            what = "a stream" if isinstance(kind, StreamType) else "a pointer from make_ptr"
            self._check(is_address, f"must be {what}", fix="pass one, or its address as an int.")
            address = select(index == _NONE, 0, payload)
            if isinstance(kind, StreamType):
                return [value_of(address, Int64)]
            return [self._pointer(address, kind)]
        return [value_of(self._scalar(slot, index, payload, kind), kind)]

    def _scalar(self, slot: Any, index: Any, payload: Any, dtype: DType) -> Any:
        is_integer = (index == _INT) | (index == _BOOL)
        if issubclass(dtype, Float):
            self._check(is_integer | (index == _FLOAT), "must be a number", fix="pass a float.")
            number = select(is_integer, Float64(payload), load(slot + _PAYLOAD, Float64))
            return (
                number
                if dtype.has_arithmetic
                else encode_float(to_odd_float32(number), dtype).bitcast(dtype)
            )
        assert issubclass(dtype, Integer)
        # TVM-FFI's integers are signed, so a large Uint64 comes as the bits of a pointer.
        is_bits = dtype is Uint64 and index == _OPAQUE_POINTER
        is_integer = is_integer | is_bits if dtype is Uint64 else is_integer
        self._check(is_integer, f"must be an integer, for its type {dtype}", fix="pass an int.")
        if dtype is not Int64:
            fits = (payload >= dtype.limits.low) & (payload <= min(dtype.limits.high, 2**63 - 1))
            self._check(
                fits | is_bits if dtype is Uint64 else fits,
                f"is {{}}, which does not fit in {dtype}",
                payload,
                fix="annotate it with a wider type, such as cute.Int64.",
            )
        return payload

    def _pointer(self, address: Any, kind: PointerType, is_empty: Any = False) -> Value:
        past = address % kind.alignment
        self._check(
            (past == 0) | is_empty,
            f"starts {{}} bytes past a {kind.alignment}-byte boundary, but must start on one",
            past,
            fix="pass an aligned copy, or compile with a smaller assumed_align.",
            error=AlignmentError,
        )
        return as_pointer(address, address_type(kind))

    def name_of(self, code: Any, names: dict[int, str]) -> Text:
        text = self.native.string(_UNNAMED)
        for key, name in names.items():
            text = select(code == key, self.native.string(name), text)
        return Text(text)

    def name_of_type(self, code: Any) -> Text:
        """The name of a DLPack type, from a hash table.

        A chain of comparisons would be a third of the host code.
        """
        names = {dlpack.code_of(each): str(each).encode() for each in reversed(DTYPES.values())}
        size = next(n for n in count(1) if len({key % n for key in names}) == len(names))
        rows = [_NAMED_TYPE.pack(0, _UNNAMED.encode())] * size
        for key, name in names.items():
            rows[key % size] = _NAMED_TYPE.pack(key, name)
        row = self.native.constant(b"".join(rows)) + Int64(code % size) * _NAMED_TYPE.size
        return Text(select(load(row, Int32) == code, row + 4, self.native.string(_UNNAMED)))

    def _tensor(self, tensor: DLTensor, kind: TensorType) -> list[Value]:
        pointer, layout = kind.iterator, types.pattern_of(kind.layout)
        assert isinstance(pointer, PointerType)
        self._check_device(tensor.device_type, tensor.device)
        with unless(tensor.holds(pointer.dtype)):
            problem = f"must hold {pointer.dtype}, but holds {{}}"
            self._check(False, problem, self.name_of_type(tensor.type_code), fix=_RECOMPILE)
        rank, expected = tensor.rank, layout.leaves()
        problem = f"must have {len(expected)} dimensions, but has {{}}"
        self._check(rank == len(expected), problem, rank, fix=_RECOMPILE)
        extents, strides = in_memory = tensor.layout(len(expected))
        if pointer.is_packed:
            extents, strides = _unpacked(layout, extents, strides)
        is_empty = reduce(lambda a, b: a | b, (extent == 0 for extent in extents), Boolean(False))
        # The stride of a mode of extent 1, or of an empty tensor, is arbitrary, so it is not
        # checked.
        unused = [is_empty | (extent == 1) for extent in extents]
        fits = [_matches(extent, want) for extent, (want, _) in zip(extents, expected, strict=True)]
        fits += [extent >= 0 for extent in extents]
        fits += [
            skip | _matches(stride, want)
            for skip, stride, (_, want) in zip(unused, strides, expected, strict=True)
        ]
        fields = tuples.pretty_str(("{}",) * len(expected))
        self._check(
            reduce(lambda a, b: a & b, fits, Boolean(True)),
            f"must have the layout {literal(layout)}, but has {fields}:{fields}{_legend(layout)}",
            *extents,
            *strides,
            fix=_RECOMPILE + _COLUMN_MAJOR * (len(expected) > 1 and expected[0][1] == 1),
        )
        address = tensor.address
        self._check((address != 0) | is_empty, "has no memory", fix="pass an array that has data.")
        self.tensors.append(TensorFields(self._name, address, step_bytes_of(pointer), *in_memory))
        actual = extents + [
            select(skip, 0, stride) for skip, stride in zip(unused, strides, strict=True)
        ]
        wanted_leaves = tuples.flatten_to_tuple((layout.shape, layout.stride))
        return [self._pointer(address, pointer, is_empty)] + [
            value_of(leaf, want.dtype)
            for leaf, want in zip(actual, wanted_leaves, strict=True)
            if isinstance(want, SymInt)
        ]

    def _check_device(self, device_type: Any, device: Any) -> None:
        with unless(device_type == self.device_type):
            self._check(
                False,
                f"must be on {dlpack.DEVICE_NAMES[self.device_type]}, but is on {{}}",
                self.name_of(device_type, dlpack.DEVICE_NAMES),
                fix="move all the tensors to one device.",
            )
        if self.device is None:
            self.device = device
        else:
            problem = "is on device {}, but an earlier tensor is on device {}"
            self._check(
                device == self.device,
                problem,
                device,
                self.device,
                fix="move all the tensors to one device.",
            )


def packed_mode(layout: Any) -> int:
    """The mode along which 4-bit elements lie in pairs."""
    ones = [mode for mode, (_, stride) in enumerate(layout.leaves()) if leaves.same(stride, 1)]
    if not ones:
        raise LayoutError(
            f"a tensor of 4-bit elements cannot have the layout {layout}",
            fix="give the mode along which they are packed the stride 1.",
        )
    return ones[-1]


def _unpacked(layout: Any, extents: list[Any], strides: list[Any]) -> tuple[list[Any], list[Any]]:
    """The extents and strides of the elements of an array of pairs."""
    packed = packed_mode(layout)
    extents, strides = list(extents), [2 * stride for stride in strides]
    strides[packed] = select(extents[packed] == 1, 1, strides[packed] // 2)
    extents[packed] *= 2
    return extents, strides


def _matches(actual: Any, wanted: int | SymInt) -> Any:
    if not isinstance(wanted, SymInt):
        return actual == wanted
    limits = wanted.dtype.limits
    return (actual % wanted.divisibility == 0) & (actual >= limits.low) & (actual <= limits.high)


def _legend(layout: Any) -> str:
    dynamic_leaves = types.run_time_leaves(layout)
    annotations = ["`?` is any 32-bit integer"] * any(leaf.width == 32 for leaf in dynamic_leaves)
    annotations += ["`div=n` a multiple of n"] * any(
        leaves.divisor(leaf) > 1 for leaf in dynamic_leaves
    )
    return f"\nHere {' and '.join(annotations)}." if annotations else ""


def slot_of(value: Any) -> list[Any]:
    """The two words of a TVMFFIAny that holds an `Int64`, a `Uint64` or a `Float64`."""
    return [
        {Int64: _INT, Uint64: _OPAQUE_POINTER, Float64: _FLOAT}[value.dtype],
        value.bitcast(Int64),
    ]


def slot_of_tensor(
    address: Any, device: tuple[int, Any], dtype: DType, extents: list[Any], strides: list[Any]
) -> list[Any]:
    """The two words of a TVMFFIAny that points to a new DLTensor on the stack."""
    fields = {
        _DATA: address,
        _DEVICE_TYPE: Int32(device[0]),
        _DEVICE_ID: Int32(device[1]),
        _RANK: Int32(len(extents)),
        _DTYPE: Int32(dlpack.code_of(dtype)),
        _SHAPE: array(extents, Int64),
        _STRIDES: array(strides, Int64),
        _BYTE_OFFSET: Int64(0),
    }
    tensor = stack(_BYTE_OFFSET + 8)
    for offset, field in fields.items():
        store(tensor + offset, field)
    return [_DLTENSOR, tensor]


def payload_of(slot: Any) -> Any:
    return load(slot + _PAYLOAD, Int64)


def slot_of_dltensor(address: Any) -> list[Any]:
    """The two words of a TVMFFIAny that points to a DLTensor; or of None, for a null address."""
    return [select(address == 0, Int64(_NONE), _DLTENSOR), address]


def store_gpu_index(slot: Any, place: Any) -> None:
    """If `slot` holds a tensor on a GPU, store that GPU's number at `place`."""
    with only_if(is_tensor(slot)):
        tensor = DLTensor.in_slot(slot)
        with only_if((tensor.device_type == dlpack.CUDA) | (tensor.device_type == dlpack.ROCM)):
            store(place, tensor.device)


def write_result(slot: Any, result: Any) -> None:
    """Set the TVMFFIAny at `slot` to a scalar."""
    if not result.has_arithmetic:
        result = decode_float(result.bitcast(DTYPES[f"u{result.width}"]), result.dtype)
    if isinstance(result, Float):
        index, payload = _FLOAT, Float64(result)
    else:
        index, payload = _BOOL if isinstance(result, Boolean) else _INT, Uint64(result)  # type: ignore[assignment]
    store(slot, Int64(index))
    store(slot + _PAYLOAD, payload)
