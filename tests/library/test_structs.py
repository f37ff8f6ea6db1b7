"""Annotations are text in this file, so each struct here also tests how they are resolved."""

from __future__ import annotations

import ctypes
import random

import numpy as np
import pytest
import torch

import cute
from cute import Float32, Int8, Int16, Int32, Int64, arch
from cute.utils import SmemAllocator
from tests.helpers import compile_kernel, refused
from tests.language.case import launching

MemRange, Align = cute.struct.MemRange, cute.struct.Align
C_TYPES = {
    Int8: ctypes.c_int8,
    Int16: ctypes.c_int16,
    Float32: ctypes.c_float,
    Int64: ctypes.c_int64,
}
count = 1000  # It must never stand in for a local of the same name.


@cute.struct
class Point:
    tag: Int8
    x: Float32


@cute.struct
class Storage:
    total: Int64
    point: Point
    nothing: MemRange[Int64, 0]
    first: MemRange[Int32, 32]
    second: Align[MemRange[Int32, 32], 1024]


def struct_of(**fields):
    return cute.struct(type("Made", (), {"__annotations__": fields}))


def random_struct(rng, depth):
    """The same struct for cute and for ctypes."""
    fields = {}
    for number in range(rng.randint(1, 5)):
        dtype, length = rng.choice(list(C_TYPES)), rng.randint(0, 5)
        options = [(dtype, C_TYPES[dtype]), (MemRange[dtype, length], C_TYPES[dtype] * length)]
        fields[f"f{number}"] = rng.choice(options + ([random_struct(rng, 0)] if depth else []))
    c_fields = [(name, theirs) for name, (_, theirs) in fields.items()]
    ours = struct_of(**{name: kind for name, (kind, _) in fields.items()})
    return ours, type("C", (ctypes.Structure,), {"_fields_": c_fields})


def test_the_layout_is_that_of_c():
    rng = random.Random(0)
    for _ in range(200):
        ours, theirs = random_struct(rng, depth=1)
        assert ours.size_in_bytes() == ours.__sizeof__() == ctypes.sizeof(theirs)
        assert ours.__alignof__() == ctypes.alignment(theirs)
        offsets = [getattr(theirs, name).offset for name, _ in theirs._fields_]
        assert [field.offset for field in ours._fields] == offsets


def test_align_moves_a_field_and_pads_only_the_whole():
    made = struct_of(a=Int8, b=Align[Int8, 64], c=Int8, d=Align[Point, 2])
    assert [field.offset for field in made._fields] == [0, 64, 65, 68]
    assert (made.size_in_bytes(), made.__alignof__()) == (128, 64)
    assert struct_of().size_in_bytes() == 0


@cute.jit
def add_to_total(storage, amount):
    storage.total += amount
    return storage


@cute.kernel
def use_every_field(iterations, out):
    i, smem = arch.thread_idx()[0], SmemAllocator()
    smem.allocate(3)
    storage = smem.allocate(Storage)
    storage.first[i] = i
    storage.second.get_tensor(cute.make_layout((4, 8), stride=(8, 1)))[i % 4, i // 4] = i
    if i == 0:
        storage.total, storage.point.tag, storage.point.x = 0, -3, 1.5
        for iteration in range(iterations[0]):
            storage = add_to_total(storage, iteration)
    arch.sync_threads()
    chosen = storage.first if i % 2 else storage.second
    out[0, i], out[1, i] = chosen[31 - i], storage.total
    out[2, i] = storage.point.tag + Int32(storage.point.x * 10)
    out[3, i] = storage.first.get_tensor(64, dtype=Int16)[2 * i]
    out[4, i] = storage.second.data_ptr().toint() - storage.first.data_ptr().toint()


def test_fields_are_read_and_written(device):
    out = torch.zeros(5, 32, dtype=torch.int64, device=device)
    launching(use_every_field, 32, smem=1024 + Storage.size_in_bytes())(
        torch.tensor([5], device=device), out
    )
    transposed = torch.arange(32).reshape(8, 4).T.flatten().tolist()
    chosen = [31 - i if i % 2 else transposed[31 - i] for i in range(32)]
    assert out.tolist() == [chosen, [10] * 32, [12] * 32, list(range(32)), [1008] * 32]


def test_instances_are_swapped_in_a_loop(device):
    @cute.kernel
    def fibonacci(out):
        older, newer = SmemAllocator().allocate(Point), SmemAllocator().allocate(Point)
        older.x, newer.x = 0, 1
        for _ in range(out[0]):
            older.x += newer.x
            older, newer = newer, older
        out[0] = Int32(older.x)

    out = torch.tensor([11], dtype=torch.int32, device=device)
    launching(fibonacci, 1)(out)
    assert out.item() == 89


def test_four_bit_elements_are_packed(device):
    packed = struct_of(odd=MemRange[cute.Uint4, 5], after=Int8, even=MemRange[cute.Uint4, 4])
    assert packed.size_in_bytes() == 6

    @cute.kernel
    def unpack(out):
        storage = SmemAllocator().allocate(packed)
        storage.odd.get_tensor(3, dtype=cute.Uint8).fill(0x21)
        storage.after = 9
        out[0], out[1], out[2] = storage.odd[3], storage.odd[4], storage.after

    launching(unpack, 1)(out := torch.zeros(3, dtype=torch.int32, device=device))
    assert out.tolist() == [2, 1, 9]


def test_a_struct_is_seen_at_a_pointer(device):
    @cute.kernel
    def write(point):
        point.tag, point.x = 7, 2.0

    @cute.jit
    def host(words):
        write(Point(words.iterator + 1)).launch()

    words = torch.zeros(4, dtype=torch.int32, device=device)
    host(words)
    assert words.tolist() == [0, 7, 0x40000000, 0]


def test_an_overrun_into_the_next_field_is_named(checked):
    @cute.kernel
    def overrun(x):
        SmemAllocator().allocate(Storage).first[x[0]] = 1

    with refused(cute.MemoryAccessError, "element 32 of", "first: MemRange[Int32, 32]"):
        launching(overrun, 1)(np.array([32]))


class Configured:
    def __init__(self, stages):
        self.stages = stages

    @cute.jit
    def __call__(self, x):
        extra = 3

        @cute.struct
        class Shared:
            WIDTH = 2
            values: MemRange[x.element_type, sum(self.stages * extra for _ in range(WIDTH))]

        self.shared = Shared
        self.kernel(x).launch()

    @cute.kernel
    def kernel(self, x):
        count = 5  # noqa: F841  (only an annotation uses it)
        if x[0] == 0:

            @cute.struct
            class InBranch:
                outer: self.shared
                values: MemRange[Int8, count]

            x[0] = InBranch.size_in_bytes()


def test_annotations_name_locals_and_self(traces):
    configured = Configured(stages=2)
    for _ in range(4):
        configured(x := np.zeros(1, np.int16))
        assert x[0] == 2 * 12 + 6
    assert len(traces) == 2  # Before `shared` is set, and once after.


def test_annotations_name_variables_of_a_running_function_only():
    def make(count, call_now):
        def define():
            @cute.struct
            class Inner:
                values: MemRange[Int8, count]

            return Inner

        return define() if call_now else define

    assert make(7, call_now=True).size_in_bytes() == 7
    with refused(cute.TraceError, "`count` of make", at="values: MemRange"):
        make(7, call_now=False)()


def test_bad_definitions():
    with refused(cute.TraceError, "`missing`", at="values:"):

        @cute.struct
        class Undefined:
            values: MemRange[Int8, missing]  # noqa: F821

    with refused(cute.ArgumentError, "`x` has a value", at="x: Int32"):

        @cute.struct
        class Initialised:
            x: Int32 = 0

    with refused(cute.ArgumentError, "field `x` cannot be <class 'int'>"):
        struct_of(x=int)
    with refused(cute.ArgumentError, "cannot be -1"):
        MemRange[Int8, -1]
    with refused(cute.ArgumentError, "cannot be -4"):
        MemRange(Int8, -4)
    with refused(cute.ArgumentError, "two values"):
        MemRange[Int8]
    with refused(cute.ArgumentError, "align to 24"):
        Align[Int8, 24]
    with refused(cute.ArgumentError, "cannot make a struct"):
        cute.struct(Configured(1))


SWIZZLE = cute.make_swizzle(1, 4, 3)
MISUSES = {
    "reaches 33 elements": (cute.LayoutError, lambda s: s.first.get_tensor(33)),
    "17 elements of Int64": (cute.LayoutError, lambda s: s.first.get_tensor(17, dtype=Int64)),
    "every 256 bytes": (cute.AlignmentError, lambda s: s.first.get_tensor(32, swizzle=SWIZZLE)),
    "32": (cute.LayoutError, lambda s: s.first[32]),
    "no field `totl`": (cute.ArgumentError, lambda s: setattr(s, "totl", 1)),
    "as a whole": (cute.ArgumentError, lambda s: setattr(s, "first", 1)),
    "aligned to 1024": (cute.AlignmentError, lambda s: Storage(s.first.data_ptr())),
    "class Configured": (cute.ArgumentError, lambda s: SmemAllocator().allocate(Configured)),
}


@pytest.mark.parametrize("phrase", MISUSES)
def test_misuses(phrase):
    kind, misuse = MISUSES[phrase]

    def body():
        misuse(SmemAllocator().allocate(Storage))

    with refused(kind, phrase):
        compile_kernel(body)


def test_a_run_time_layout_is_checked_when_it_runs():
    @cute.kernel
    def fill(x):
        SmemAllocator().allocate(Storage).first.get_tensor(cute.size(x))[0] = 1

    launching(fill, 1)(np.zeros(32))
    with pytest.raises(cute.LayoutError, match="reaches 33 elements"):
        launching(fill, 1)(np.zeros(33))
