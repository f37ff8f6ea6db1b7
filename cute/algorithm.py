"""`copy` and `gemm`: whole-tensor operations, each one op until lowering."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from copy import copy as shallow_copy
from dataclasses import replace
from itertools import product
from typing import Any

from cute import arch
from cute.atom.base import expect
from cute.atom.copy import CacheEvictionPriority, CopyAtom, make_copy_atom
from cute.atom.mma import Field, MmaAtom
from cute.core import leaves, modes, tuples
from cute.core.layout import Layout
from cute.core.numeric import Boolean, Int32, Int64, Uint8, Uint16, require
from cute.core.tensor import AddressSpace, Tensor, check_tensor
from cute.core.tuples import pretty_str
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.handles import Pointer
from cute.dialects.ir.nibbles import as_bytes, pair_step
from cute.dialects.ir.operands import (
    box_corner,
    check_copy,
    check_gemm,
    check_same_extents,
    check_same_type,
    values_per_instruction,
)
from cute.dialects.ir.packing import pack
from cute.dialects.ir.types import CopyType, text_of
from cute.errors import ArgumentError, LayoutError
from cute.frontend.control.loops import Range, for_loop
from cute.isa.copy import CopyRecord
from cute.isa.nvidia.copy import BulkCopy, BulkLoad, RemoteStore, TmaCopy, TmaLoad
from cute.isa.nvidia.tma import EVICT_FIRST
from cute.isa.nvidia.tmem import SharedToTmem
from cute.nvgpu import CopyUniversalOp
from cute.nvgpu.tensor_maps import in_map_elements, map_at, map_of
from cute.tensor import check_pointer, make_rmem_tensor

__all__ = [
    "autovec_copy",
    "basic_copy",
    "basic_copy_if",
    "copy",
    "copy_atom_call",
    "gemm",
    "mma_atom_call",
    "prefetch",
]


# What `createpolicy.fractional` gives for all of the accesses.
_L2_POLICIES = {
    CacheEvictionPriority.EVICT_NORMAL: 0x1000000000000000,
    CacheEvictionPriority.EVICT_FIRST: EVICT_FIRST,
    CacheEvictionPriority.EVICT_LAST: 0x14F0000000000000,
}


def _policy(record: CopyRecord, given: Any) -> Value:
    is_named = isinstance(given, CacheEvictionPriority)
    if not isinstance(record, TmaCopy | BulkCopy) or (is_named and given not in _L2_POLICIES):
        raise ArgumentError(
            f"a `{record}` copy cannot take the cache_policy {given}",
            fix="give TMA EVICT_NORMAL, EVICT_FIRST or EVICT_LAST; others take l1c_evict_priority.",
        )
    return value_of(_L2_POLICIES[given] if is_named else given, Int64)


def _as_bytes(kind: CopyType, src: Tensor, dst: Tensor) -> tuple[CopyType, Tensor, Tensor]:
    """Recast a copy of 4-bit elements to bytes, since instructions move them in pairs."""
    check_same_type(src, dst)
    check_same_extents(src, dst, values_per_instruction(kind))
    as_pairs, steps = (as_bytes(src), as_bytes(dst)), (pair_step(src), pair_step(dst))
    require(
        src.element_type.memory_bits == kind.dtype.memory_bits
        and (leaves.same(*steps) or steps[0] == steps[1]),
        LayoutError,
        f"an atom of {kind.dtype} cannot copy {src.element_type} from {{}} to {{}} by bytes",
        *(src.domain, dst.domain),
        fix="make both contiguous in the same mode, or write `dst.store(src.load())`.",
    )
    return replace(kind, dtype=Uint8), *as_pairs


def _in_map_elements(atom: CopyAtom, src: Tensor, dst: Tensor) -> tuple[CopyType, Tensor, Tensor]:
    """Recast a TMA copy whose descriptor counts several elements as one."""
    shared = src if src.in_memory else dst
    if not shared.in_memory or shared.element_type is not atom.value_type:
        raise ArgumentError(
            f"a TMA copy of {atom.value_type} cannot take the tile {shared}",
            fix=f"allocate it in shared memory as {atom.value_type}.",
        )
    src, dst, shared = (in_map_elements(atom, tensor) for tensor in (src, dst, shared))
    return replace(atom.type, dtype=shared.element_type), src, dst


def _load_and_reduce(kind: CopyType, src: Tensor, dst: Any) -> None:
    """Each instruction gives its reduction after its values, so both go through one tensor."""
    in_src, count = values_per_instruction(kind)
    instructions = modes.size(src) // in_src
    sizes = [modes.size(each) for each in dst] if isinstance(dst, tuple | list) else None
    if sizes != [instructions * (count - 1), instructions]:
        raise ArgumentError(
            f"a `{kind.record}` copy cannot write {dst}",
            fix=f"pass (values, reductions), of {instructions * (count - 1)} and {instructions}.",
        )
    (first, *rest), builder = tuples.product_each(src.shape), current()
    both = make_rmem_tensor((first // in_src * count, *rest), kind.dtype)
    check_copy(kind, src, both, None, None)
    state = builder.emit(
        "cute.make_copy_atom", text_of(kind), map=None, barrier=None, blocks=None, policy=None
    )
    builder.emit("cute.copy", atom=state, src=pack(src), dst=pack(both), pred=None)
    parts = ((0, (count - 1, instructions)), (count - 1, (1, instructions)))
    for tensor, (start, shape) in zip(dst, parts, strict=True):
        values = Tensor(both.iterator + start, Layout(shape, (1, count))).load()
        tensor.store(values.reshape(tensor.shape))


def copy(
    atom: CopyAtom,
    src: Tensor,
    dst: Tensor | tuple[Tensor, Tensor],
    *,
    pred: Tensor | None = None,
    tma_bar_ptr: Pointer | None = None,
    mbar_ptr: Pointer | None = None,
    mcast_mask: Any = None,
    cache_policy: Any = None,
    tma_desc_ptr: Pointer | None = None,
) -> None:
    """Copy `src` to `dst` with the instruction of `atom`. The first modes hold the atom's values.

    A whole warp calls a TMA copy of a tensor's tile, and one lane issues it.

    A whole warp also calls a copy that reaches tensor memory. Such a load has ended when this
    returns. A store ends at `cute.arch.fence_view_async_tmem_store`, and a tcgen05.cp at
    `tcgen05.commit`.

    Args:
        atom: A copy atom or a tiled copy.
        src: The tensor to read, usually from `ThrCopy.partition_S` or `tma_partition`.
        dst: The tensor to write. For a load from tensor memory that reduces, it is a pair: the
            registers for the values, and those for the reductions.
        pred: One Boolean for each instruction, or one for all. Where it is false nothing is read;
            cp.async then writes zeros, and other atoms write nothing.
        tma_bar_ptr: The mbarrier to which a TMA or bulk load reports its bytes.
        mbar_ptr: A second name of `tma_bar_ptr`.
        mcast_mask: For a multicast, a bit for each block of the cluster that receives the data.
        cache_policy: How L2 keeps what TMA moves: a `CacheEvictionPriority`, or the 64 bits of a
            policy.
        tma_desc_ptr: An edited copy of the atom's descriptor, in global memory, to use in its
            place.

    Raises:
        LayoutError: If the layouts do not suit each other or the atom.
        AlignmentError: If an address is not known to be aligned for the instruction.
        ArgumentError: If a barrier or a mask is missing, or a barrier is given to an atom that
            takes none.
    """
    kind, builder = expect(atom, CopyAtom, "cute.make_copy_atom").type, current()
    if getattr(kind.record, "reduction", ""):
        return _load_and_reduce(kind, check_tensor(src, "`src`"), dst)
    src, dst = check_tensor(src, "`src`"), check_tensor(dst, "`dst`")
    if pred is not None:
        check_tensor(pred, "`pred`")
    src, dst = (
        tensor if modes.rank(tensor) else modes.append_ones(tensor) for tensor in (src, dst)
    )
    if atom.dimensions and atom.dimensions.pack > 1:
        kind, src, dst = _in_map_elements(atom, src, dst)
    elif kind.dtype.memory_bits < 8:
        if (
            getattr(kind.record, "widen", False)
            and pred is None
            and modes.is_static((src.shape, dst.shape))
            and pair_step(src) != pair_step(dst)
        ):
            dst.store(src.load())
            return None
        kind, src, dst = _as_bytes(kind, src, dst)
    check_copy(kind, src, dst, pred, atom.tensor_map)
    record, barrier = kind.record, tma_bar_ptr or mbar_ptr
    loads, multicasts = (
        isinstance(record, TmaLoad | BulkLoad | RemoteStore),
        getattr(record, "multicast", False),
    )
    if loads != (barrier is not None) or (multicasts and mcast_mask is None):
        raise ArgumentError(
            f"a `{record}` copy was given tma_bar_ptr={barrier} and mcast_mask={mcast_mask}",
            fix="give a TMA load, and nothing else, a barrier; give a multicast one a mask too.",
        )
    with arch.elect_one() if isinstance(record, TmaCopy | SharedToTmem) else nullcontext():
        descriptor = atom.tensor_map.value if atom.tensor_map else None
        if tma_desc_ptr is not None:
            descriptor = map_at(tma_desc_ptr, text_of(map_of(atom).type))
        state = builder.emit(
            "cute.make_copy_atom",
            text_of(kind),
            map=descriptor,
            barrier=check_pointer(barrier, "the mbarrier", record.spaces[1][0]).value
            if loads
            else None,
            blocks=value_of(mcast_mask, Uint16) if multicasts else None,
            policy=None if cache_policy is None else _policy(record, cache_policy),
        )
        wanted = None if pred is None else pack(pred)
        builder.emit("cute.copy", atom=state, src=pack(src), dst=pack(dst), pred=wanted)
    return None


def copy_atom_call(
    atom: CopyAtom, src: Tensor, dst: Tensor | tuple[Tensor, Tensor], **options: Any
) -> None:
    """Issue a single copy instruction.

    Args:
        atom: A copy atom.
        src: The values that one instruction reads.
        dst: The values that it writes, or a pair as for `copy`.
        **options: The keywords of `copy`.
    """
    if isinstance(dst, tuple):
        first, second = (modes.group_modes(each, 0) for each in dst)
        return copy(atom, modes.group_modes(src, 0), (first, second), **options)
    return copy(atom, modes.group_modes(src, 0), modes.group_modes(dst, 0), **options)


def prefetch(atom: CopyAtom, src: Tensor) -> None:
    """Start to bring into L2 what a TMA load of `src` would read. A whole warp calls this.

    Args:
        atom: The atom of a TMA load.
        src: A tile of coordinates, from `tma_partition`.
    """
    kind = expect(atom, CopyAtom, "cute.make_copy_atom").type
    if not isinstance(kind.record, TmaLoad) or check_tensor(src, "`src`").in_memory:
        raise ArgumentError(
            f"cannot prefetch {src} with `{kind.record}`",
            fix="pass the atom of a TMA load, and the coordinates that tma_partition gave.",
        )
    descriptor: Any = atom.tensor_map
    (values, _), rank = values_per_instruction(kind), len(descriptor.type.box)

    src, values = (
        in_map_elements(atom, src),
        values // (atom.dimensions.pack if atom.dimensions else 1),
    )

    def fetch(first: Any) -> None:
        corner = box_corner(src, first, rank)
        current().emit("isa.tma_prefetch", map=descriptor.value, coord=corner)

    with arch.elect_one():
        for_loop(Range(0, modes.size(src), values), fetch)


def _by_element(src: Tensor) -> CopyAtom:
    dtype = check_tensor(src, "`src`").element_type
    return make_copy_atom(CopyUniversalOp(), dtype, num_bits_per_copy=max(dtype.memory_bits, 8))


def basic_copy(src: Tensor, dst: Tensor) -> None:
    """Copy one element at a time, or one byte of packed ones. The size may be a run-time value.

    Args:
        src: The tensor to read.
        dst: The tensor to write, with the same size and element type.
    """
    copy(_by_element(src), src, dst)


def basic_copy_if(pred: Tensor, src: Tensor, dst: Tensor) -> None:
    """Copy the elements for which `pred` is true.

    Args:
        pred: A tensor with one Boolean for each element.
        src: The tensor to read.
        dst: The tensor to write, with the same size and element type.
    """
    copy(_by_element(src), src, dst, pred=pred)


def autovec_copy(
    src: Tensor,
    dst: Tensor,
    *,
    l1c_evict_priority: CacheEvictionPriority = CacheEvictionPriority.EVICT_NORMAL,
) -> None:
    """Copy with the widest accesses that the layouts and known alignments allow.

    Args:
        src: The tensor to read.
        dst: The tensor to write, with the same size and element type.
        l1c_evict_priority: How soon L1 should drop the data.
    """
    dtype = check_tensor(src, "`src`").element_type
    copy(make_copy_atom(CopyUniversalOp(), dtype, l1c_evict_priority=l1c_evict_priority), src, dst)


def _as_vmnk(d: Tensor, a: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
    """Give each operand the modes (V, ., .), by adding ones for those that its form leaves out."""
    ranks = tuple(map(modes.rank, (d, a, b, c)))
    has_values = {(1, 1, 1, 1): True, (2, 1, 1, 2): False, (2, 2, 2, 2): False}
    has_values |= {(3, 2, 2, 3): True, (3, 3, 3, 3): True}
    if ranks not in has_values:
        shapes = ", ".join(pretty_str(tensor.shape) for tensor in (d, a, b, c))
        raise LayoutError(
            f"no gemm has `d`, `a`, `b` and `c` of the shapes {shapes}",
            fix="pass (V,M,K) x (V,N,K) -> (V,M,N), with or without V or K; slice the rest.",
        )
    valued = (
        tensor if has_values[ranks] else modes.prepend_ones(tensor) for tensor in (d, a, b, c)
    )
    return [modes.append_ones(tensor, 3) for tensor in valued]


def _scaled_gemm(atom: MmaAtom, d: Tensor, a: Any, b: Any, c: Tensor) -> None:
    """One instruction at a time, each with its own scale factors."""
    if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in (a, b)):
        raise ArgumentError(
            "`a` and `b` of a block-scaled gemm are each a fragment and its scale factors",
            fix="pass [tCrA, tCrSFA] and [tCrB, tCrSFB].",
        )
    (values_a, scales_a), (values_b, scales_b) = (
        [check_tensor(each, "an operand") for each in pair] for pair in (a, b)
    )
    d, values_a, values_b, c = _as_vmnk(check_tensor(d, "`d`"), values_a, values_b, c)
    scales_a, scales_b = (modes.append_ones(each, 3) for each in (scales_a, scales_b))
    for values, scales in ((values_a, scales_a), (values_b, scales_b)):
        if tuples.product_each(values.shape)[1:] != tuples.product_each(scales.shape)[1:]:
            raise LayoutError(
                f"the scale factors {scales.layout} are not those of the operand {values.layout}",
                fix="slice both in the same way, to (V, M or N, K).",
            )
    own, (_, rows, depth) = shallow_copy(atom), tuples.product_each(values_a.shape)
    for k, n, m in product(range(depth), range(modes.size(values_b, 1)), range(rows)):
        own.set(Field.SFA, scales_a[None, m, k].iterator)
        own.set(Field.SFB, scales_b[None, n, k].iterator)
        own.set(Field.ACCUMULATE, True if k else atom.accumulate)
        result = d[None, m, n]
        addend = result if k or c is d else c[None, m, n]
        gemm(own, result, values_a[None, m, k], values_b[None, n, k], addend)


def gemm(
    atom: MmaAtom, d: Tensor, a: Tensor | Sequence[Tensor], b: Tensor | Sequence[Tensor], c: Tensor
) -> None:
    """Compute ``d = a @ b.T + c`` on one thread's fragments.

    The modes are (V,M,K) x (V,N,K) -> (V,M,N), where V holds the values of one instruction. K may
    be left out; so may V, for an FMA atom; and (V) x (V) -> (V) is one instruction.

    For a block-scaled atom, `a` and `b` are each ``[fragment, scale factors]``. A single
    instruction can instead take its factors from the atom's fields `SFA` and `SFB`.

    A whole warp calls a tcgen05 MMA, and one lane issues it.

    Args:
        atom: An MMA atom or a tiled MMA.
        d: The result, (V,M,N).
        a: The fragment of A, (V,M,K).
        b: The fragment of B, (V,N,K).
        c: The addend, which may be `d`, and must be for tcgen05. It counts as zero while the atom's
            `ACCUMULATE` field is false.

    Raises:
        LayoutError: If the shapes do not suit each other or the atom.
    """
    kind, builder = expect(atom, MmaAtom, "cute.make_tiled_mma").type, current()
    record = kind.record
    if isinstance(a, tuple | list) or isinstance(b, tuple | list):
        with arch.elect_one() if record.is_elected else nullcontext():
            return _scaled_gemm(atom, d, a, b, check_tensor(c, "`c`"))
    operands = _as_vmnk(
        *(check_tensor(t, f"`{r}`") for r, t in zip("dabc", (d, a, b, c), strict=True))
    )
    check_gemm(record, *operands)
    if getattr(record, "scale", None) and modes.size(operands[0]) * modes.size(
        operands[1], 2
    ) > modes.size(operands[0], 0):
        raise LayoutError(
            "the fields SFA and SFB hold the scale factors of one instruction, not of several",
            fix="pass [tCrA, tCrSFA] and [tCrB, tCrSFB] for `a` and `b`.",
        )
    if record.space_of("C") is AddressSpace.tmem and c is not d:
        require(
            c.layout == d.layout and c.iterator.toint() == d.iterator.toint(),
            ArgumentError,
            "a tcgen05 MMA adds to its result in place, but `c` is not `d`",
            fix="pass the same accumulator for both.",
        )
    operands = [
        as_bytes(each)
        if isinstance(each.iterator, Pointer)
        and each.iterator.type.is_packed
        and each.memspace is AddressSpace.rmem
        else each
        for each in operands
    ]
    accumulate = value_of(atom.accumulate, Boolean)
    fields = [value_of(each, Int32) for each in atom.operands()]
    with arch.elect_one() if record.is_elected else nullcontext():
        state = builder.emit(
            "cute.make_mma_atom", text_of(kind), accumulate=accumulate, fields=fields
        )
        packed = dict(zip("dabc", map(pack, operands), strict=True))
        builder.emit("cute.gemm", atom=state, **packed)
    return None


def mma_atom_call(atom: MmaAtom, d: Tensor, a: Tensor, b: Tensor, c: Tensor) -> None:
    """Issue a single MMA instruction: ``d = a @ b.T + c``.

    Args:
        atom: An MMA atom.
        d: This thread's values of the result.
        a: Its values of A.
        b: Its values of B.
        c: Its values of the addend, which may be `d`.
    """
    gemm(atom, *(modes.group_modes(tensor, 0) for tensor in (d, a, b, c)))
