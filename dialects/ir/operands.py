"""What `cute.copy` and `cute.gemm` ask of their operands.

The tracer checks this at the user's line; the lowering checks it again, as it may be given text.
"""

from __future__ import annotations

from math import gcd
from typing import Any

from cute.core import leaves, modes, numeric, tuples
from cute.core.basis import ScaledBasis
from cute.core.layout import Layout
from cute.core.numeric import DType, Float32, TFloat32, Uint8
from cute.core.recast import upcast
from cute.core.simplify import merged
from cute.core.swizzle import ComposedLayout, Swizzle
from cute.core.tensor import AddressSpace, Tensor
from cute.core.tiling import zipped_divide
from cute.core.tuples import pretty_str
from cute.dialects.ir.arithmetic import value_of
from cute.dialects.ir.builder import Value, current
from cute.dialects.ir.types import CopyType
from cute.dialects.ir.vectors import static_size
from cute.errors import AlignmentError, ArgumentError, LayoutError
from cute.isa.copy import CopyRecord, VectorCopy
from cute.isa.mma import Fma, MmaRecord
from cute.isa.nvidia import tma
from cute.isa.nvidia.copy import BulkCopy, MatrixCopy, RemoteStore, TmaCopy, TmaLoad
from cute.isa.nvidia.mma import WarpgroupMma
from cute.isa.nvidia.shared_tiles import (
    UNIT,
    MatrixFormat,
    Tcgen05Format,
    row_bytes_of,
    swizzle_atom,
)
from cute.isa.nvidia.tcgen05 import Tcgen05Mma
from cute.isa.nvidia.tmem import SharedToTmem, TmemCopy

_TF32 = (Float32, TFloat32)


def aligned_run(tensor: Tensor, position: int) -> int:
    """How many elements an access can take along the coalesced mode `position`, of stride 1.

    It is the largest power of two that keeps every such access whole, aligned and unswizzled.
    """
    pointer, pairs = tensor.iterator.type, merged(tensor.domain.leaves())
    others = [stride for index, (_, stride) in enumerate(pairs) if index != position]
    run = gcd(
        max(pointer.alignment // pointer.element_bytes, 1),
        leaves.common_divisor(pairs[position][0], *others),
    )
    if pointer.swizzle:
        run = gcd(run, max((1 << pointer.swizzle.num_base) // pointer.element_bytes, 1))
    if isinstance(tensor.layout, ComposedLayout):
        inner = tensor.layout.inner
        together = 1 << inner.num_base if isinstance(inner, Swizzle) else 1
        run = gcd(run, together, leaves.divisor(tensor.layout.offset))
    return run


def _starts_with_run(layout: Layout, count: int) -> bool:
    pairs = merged(layout.leaves()) or [(1, 1)]
    return count == 1 or (leaves.same(pairs[0][1], 1) and leaves.divisor(pairs[0][0]) % count == 0)


def _check_vectors(tensor: Tensor, role: str, count: int) -> None:
    """Each consecutive group of `count` values must be one aligned access."""
    bits, layout = count * tensor.element_type.memory_bits, tensor.layout
    if not _starts_with_run(tensor.domain, count):
        raise LayoutError(
            f"a {bits}-bit copy needs {count} values in a row to be neighbours in memory\n"
            f"`{role}` is {tensor.element_type} with the layout {layout}.",
            fix="lay the atom's values along the mode of stride 1, or copy fewer bits at a time.",
        )
    together = gcd(count, max(128 // tensor.element_type.memory_bits, 1))
    if count > 1 and (known := aligned_run(tensor, 0)) % together:
        raise AlignmentError(
            f"a {bits}-bit copy needs each access to `{role}` to start on a "
            f"{min(bits // 8, 16)}-byte boundary\n"
            f"`{role}` is {tensor.iterator.type} with the layout {layout}.",
            fix=f"copy {known * tensor.element_type.memory_bits} bits at a time; or promise more "
            "with from_dlpack(x, assumed_align=...), a stride's divisibility or cute.assume.",
        )


def _check_columns(record: Any, tensor: Tensor, role: str, count: int) -> None:
    """Each `count` values in turn must be the lanes and columns that one instruction reaches."""
    bits = tensor.element_type.width
    wanted, one = upcast(record.offsets, bits), zipped_divide(tensor.domain[0], count)
    starts = [
        d
        for n, d in (*one[1].leaves(), *tensor.domain.leaves()[len(tensor.domain[0].leaves()) :])
        if not leaves.same(n, 1)
    ]
    if (
        merged(one[0].leaves()) != merged(wanted.leaves())
        or gcd(8 * tensor.iterator.type.alignment, bits * leaves.common_divisor(*starts)) % 32
    ):
        raise LayoutError(
            f"`{record}` moves whole columns with the layout {wanted}, but `{role}` is {tensor}",
            fix="partition it with the copy from make_tmem_copy or make_s2t_copy.",
        )


def values_per_instruction(atom: CopyType) -> tuple[int, int]:
    """How many values of the source, and of the destination, each thread gives an instruction."""
    source, destination = (
        modes.size(side, 1) // atom.dtype.memory_bits for side in atom.record.layouts
    )
    if isinstance(atom.record, SharedToTmem):  # Its descriptors count in units of 16 bytes.
        source = source * atom.dtype.memory_bits // (8 * UNIT)
    if getattr(atom.record, "reduction", ""):  # The reduction follows the values.
        destination += 1
    return source, destination


def box_corner(coordinates: Tensor, index: Any, rank: int) -> list[Value]:
    found = [*tuples.modes(coordinates[index]), *[0] * rank][:rank]
    return [value_of(part, numeric.Int32) for part in found]


def _check_side(
    atom: CopyType, tensor: Tensor, role: str, spaces: tuple[AddressSpace, ...], count: int
) -> None:
    record = atom.record
    if spaces and (
        not tensor.in_memory
        or isinstance(tensor.iterator.type, MatrixFormat)
        or tensor.memspace not in spaces
    ):
        raise ArgumentError(
            f"`{role}` of a `{record}` copy must be in {' or '.join(s.name for s in spaces)}, "
            f"not {tensor}",
            fix="check the order of `src` and `dst`, or use another copy atom.",
        )
    if not spaces and tensor.in_memory:
        raise ArgumentError(
            f"`{role}` of a TMA copy must hold coordinates, not {tensor}",
            fix="tile the tensor that make_tiled_tma_atom returned, then use tma_partition.",
        )
    if spaces and tensor.element_type.memory_bits != atom.dtype.memory_bits:
        raise ArgumentError(
            f"the atom copies {atom.dtype}, but `{role}` holds {tensor.element_type}",
            fix=f"make the atom with {tensor.element_type}, or convert with `.load().to(...)`.",
        )
    if leaves.divisor(modes.size(tensor, 0)) % count:
        raise LayoutError(
            f"the atom moves {count} values of `{role}` at a time, but its first mode has "
            f"{modes.size(tensor, 0)}\n`{role}` has the layout {tensor.layout}.",
            fix="partition the tensor with this tiled copy, or retile it; or copy fewer bits.",
        )
    if spaces and tensor.memspace is AddressSpace.tmem:
        _check_columns(record, tensor, role, count)
    elif spaces and not isinstance(record, TmaCopy) and tensor.memspace is not AddressSpace.rmem:
        _check_vectors(tensor, role, count)


def check_same_extents(src: Tensor, dst: Tensor, counts: tuple[int, int] = (1, 1)) -> None:
    """Mode by mode if the ranks agree, else in all. `counts` weighs the two first modes."""
    extents = [list(tuples.product_each(tensor.shape)) for tensor in (src, dst)]
    for each, count in zip(extents, counts, strict=True):
        each[0] = leaves.floordiv(each[0], count)
    if len(extents[0]) != len(extents[1]):
        extents = [[tuples.product(tuple(each))] for each in extents]
    for a, b in zip(*extents, strict=True):
        numeric.require(
            leaves.same(a, b) or a == b,
            LayoutError,
            "`src` and `dst` of a copy differ in shape\n`src` has the layout {}, `dst` has {}.",
            *(src.domain, dst.domain),
            fix="partition both with the same tiled copy, and slice away the same modes.",
        )


def check_same_type(src: Tensor, dst: Tensor) -> None:
    if src.element_type is not dst.element_type:
        raise ArgumentError(
            f"a copy cannot convert {src.element_type} to {dst.element_type}",
            fix=f"write `dst.store(src.load().to({dst.element_type}))`.",
        )


def check_copy(
    atom: CopyType, src: Tensor, dst: Tensor, pred: Tensor | None, tensor_map: Any
) -> None:
    record: CopyRecord = atom.record
    current().target.check(f"`{record}`", record.needs)
    if not isinstance(record, VectorCopy):
        record.check_moves(atom.dtype)
        current().check_in_kernel(f"`{record}`")
    counts = values_per_instruction(atom)
    is_described = isinstance(record, SharedToTmem)
    for side in [*zip((src, dst), ("src", "dst"), record.spaces, counts, strict=True)][
        is_described:
    ]:
        _check_side(atom, *side)
    if isinstance(record, SharedToTmem):
        form = src.iterator.type if src.in_memory else None
        if not isinstance(form, Tcgen05Format) or (form.rows, form.major) != (record.tile[0], "K"):
            raise ArgumentError(
                f"`src` of a `{record}` copy must hold its descriptors, not {src}",
                fix="pass what cute.nvgpu.tcgen05.get_s2t_smem_desc_tensor gives for this atom.",
            )
    if isinstance(record, TmaCopy):
        coordinates, shared = (src, dst) if isinstance(record, TmaLoad) else (dst, src)
        if {shared.element_type, atom.dtype} not in ({atom.dtype}, {Float32, TFloat32}):
            raise ArgumentError(
                f"TMA cannot convert between {atom.dtype} and the tile's {shared.element_type}",
                fix=f"allocate the tile as {atom.dtype}; cute.recast_tensor reinterprets its bits.",
            )
        _check_box(tensor_map.type, coordinates, shared, counts[0])
    else:
        check_same_type(src, dst)
    if isinstance(record, BulkCopy):
        _check_runs(record, atom.dtype, src, dst)
    check_same_extents(src, dst, counts)
    if modes.is_static(src.shape) and not isinstance(record, BulkCopy):
        static_size(leaves.floordiv(modes.size(src), counts[0]), "copied", may_be_empty=True)
    if pred is not None:
        _check_predicate(record, pred, src, counts[0])


def _check_runs(record: BulkCopy, dtype: DType, src: Tensor, dst: Tensor) -> None:
    if getattr(record, "operation", "exch") != "exch" and src.element_type is not dtype:
        raise ArgumentError(
            f"the atom reduces {dtype}, but the tensors hold {src.element_type}",
            fix=f"make the atom with {src.element_type}.",
        )
    for role, tensor in {"src": src, "dst": dst}.items():
        is_swizzled = tensor.iterator.type.swizzle or isinstance(tensor.layout, ComposedLayout)
        if is_swizzled or (record.whole and len(merged(tensor.domain[0].leaves())) > 1):
            raise LayoutError(
                f"a bulk copy moves a run of bytes, unlike the first mode of `{role}`, {tensor}",
                fix="make that mode contiguous, with no swizzle; or use make_tiled_tma_atom.",
            )
    if record.whole and modes.rank(src) != modes.rank(dst):
        raise LayoutError(
            f"the runs of a bulk copy differ between {src.domain} and {dst.domain}",
            fix="give both the same modes.",
        )


def _check_predicate(record: CopyRecord, pred: Tensor, src: Tensor, count: int) -> None:
    if isinstance(record, MatrixCopy | TmaCopy | BulkCopy | TmemCopy | RemoteStore):
        raise ArgumentError(f"a `{record}` copy takes no predicate", fix="put it under an `if`.")
    accesses = leaves.floordiv(modes.size(src), count)
    numeric.require(
        any(leaves.same(modes.size(pred), n) for n in (1, accesses))
        or modes.size(pred) == accesses,
        LayoutError,
        "`pred` needs one entry for each of the {} accesses of the copy, but has the layout {}\n"
        f"`src` has the layout {{}}, and each access takes {count} of its values.",
        *(accesses, pred.domain, src.domain),
        fix="shape it as `src`, without the atom's values; a stride of 0 repeats an entry.",
    )
    if not issubclass(pred.element_type, numeric.Integer):
        raise ArgumentError(f"`pred` holds {pred.element_type}", fix="make it of cute.Boolean.")


def _check_box(
    map_type: tma.TensorMapType, coordinates: Tensor, shared: Tensor, count: int
) -> None:
    pointer = shared.iterator.type
    if isinstance(shared.layout, ComposedLayout):
        raise LayoutError(
            f"TMA swizzles byte addresses, but the tile {shared} swizzles element offsets",
            fix="tile an atom from make_smem_layout_atom, or allocate the plain layout with "
            "`swizzle=` on bytes.",
        )
    swizzled = row_bytes_of(pointer.swizzle), swizzle_atom(pointer.swizzle)
    if swizzled != (map_type.row_bytes, map_type.swizzle_atom):
        raise LayoutError(
            f"the TMA atom swizzles rows of {map_type.row_bytes} bytes, but the tile is {shared}",
            fix="allocate the tile with the layout that was given to make_tiled_tma_atom.",
        )
    steps = merged(coordinates.domain.leaves())
    box = [(axis, extent) for axis, extent in enumerate(map_type.box) if extent > 1]
    # Only the slowest axis may extend into the next box; the others must wrap with the box.
    walks_box = len(steps) >= len(box) and all(
        step == ScaledBasis(1, axis)
        and (leaves.same(length, extent) or axis == box[-1][0])
        and leaves.divisor(length) % extent == 0
        for (axis, extent), (length, step) in zip(box, steps, strict=False)
    )
    if not walks_box or not _starts_with_run(shared.domain, count):
        raise LayoutError(
            f"the layouts {coordinates.layout} and {shared.layout} do not start with the "
            f"TMA box {pretty_str(map_type.box)}",
            fix="copy the two tensors that tma_partition returns for this atom.",
        )
    extent, *_ = (pairs := merged(shared.domain.leaves()))[0]
    starts = [stride for _, stride in pairs[1:]] + [count] * (not leaves.same(extent, count))
    alignment = gcd(pointer.alignment, leaves.common_divisor(*starts) * pointer.element_bytes)
    if alignment % tma.SHARED_ALIGNMENT:
        raise AlignmentError(
            f"TMA needs each box to start on a {tma.SHARED_ALIGNMENT}-byte boundary of shared "
            f"memory, but the tile is {shared}",
            fix="allocate it with byte_alignment=1024, and use boxes of 128 bytes or more.",
        )


def can_hold(record: MmaRecord, operand: str, dtype: DType) -> bool:
    """Whether memory of `dtype` can be an operand. Any byte can hold a padded element."""
    wanted = record.container(operand)
    if wanted is not MmaRecord.container(record, operand):
        return dtype.width == wanted.width
    return dtype is wanted or (isinstance(record, Tcgen05Mma) and (dtype, wanted) == _TF32)


def _check_fragment(record: Any, role: str, tensor: Tensor, values: int) -> None:
    operand = "C" if role == "d" else role.upper()
    kind, dtype = tensor.iterator.type if tensor.in_memory else None, record.container(operand)
    is_tcgen05, space = isinstance(record, Tcgen05Mma), getattr(kind, "space", None)
    if record.reads_shared(operand):
        rows, major = (record.m, record.a_major) if role == "a" else (record.n, record.b_major)
        form, blocks = (Tcgen05Format, record.cta_group) if is_tcgen05 else (MatrixFormat, 1)
        values = 1
        fits = type(kind) is form and (kind.rows * blocks, kind.major) == (rows, major)
    else:
        fits = space is record.space_of(operand) or (space is not None and isinstance(record, Fma))
    # A packed operand in registers is lowered as its bytes.
    if fits and space is AddressSpace.rmem and (dtype.width, tensor.element_type) == (4, Uint8):
        values //= 2
    elif not fits or not can_hold(record, operand, tensor.element_type):
        raise ArgumentError(
            f"`{role}` is not an operand of `{record}`: it is {tensor}",
            fix=f"make it with make_fragment_{operand}, from elements of {dtype}.",
        )
    if space is AddressSpace.tmem:
        tile = record.tmem_layout(operand, (values, 1, 1))[0]
        values = modes.size(tile)
        is_aligned = kind is not None and kind.alignment % 4 == 0
        if merged(tensor.domain[0].leaves()) != merged(tile.leaves()) or not is_aligned:
            raise LayoutError(
                f"`{record}` needs `{role}` at the start of a column with the layout {tile}, "
                f"unlike {tensor}",
                fix=f"give it the layout of what make_fragment_{operand} returns.",
            )
    if modes.size(tensor, 0) != values:
        raise LayoutError(
            f"the MMA takes {values} values of `{role}` from each thread, but its first mode "
            f"has {modes.size(tensor, 0)}\n`{role}` has the layout {tensor.layout}.",
            fix=f"make it from the partition_{operand} of this MMA.",
        )
    static_size(tensor.shape[1:] if space is AddressSpace.tmem else tensor, "an operand of an MMA")


def check_gemm(record: MmaRecord, d: Tensor, a: Tensor, b: Tensor, c: Tensor) -> None:
    """`a` is (V, M, K), `b` is (V, N, K), and `c` and `d` are (V, M, N)."""
    current().target.check(f"`{record}`", record.needs)
    if not isinstance(record, Fma):
        current().check_in_kernel(f"`{record}`")
    in_a, in_b, in_c = (modes.size(layout, 1) for layout in record.layouts)
    _check_fragment(record, "a", a, in_a)
    _check_fragment(record, "b", b, in_b)
    _check_fragment(record, "c", c, in_c)
    _check_fragment(record, "d", d, in_c)
    (_, m, k), (_, n, b_k) = tuples.product_each(a.shape), tuples.product_each(b.shape)
    if k != b_k or any(tuples.product_each(each.shape)[1:] != (m, n) for each in (c, d)):
        shapes = ", ".join(
            f"`{r}` {pretty_str(t.shape)}" for r, t in zip("abcd", (a, b, c, d), strict=True)
        )
        raise LayoutError(
            f"the operands of a gemm differ in M, N or K\nThey have the shapes {shapes}.",
            fix="pass (V,M,K), (V,N,K) and (V,M,N), partitioned by the same MMA.",
        )
    static_size((m, n, k), "multiplied")
    if isinstance(record, WarpgroupMma) and not _starts_with_run(d.domain, in_c):
        raise LayoutError(
            f"wgmma needs the {in_c} values of its accumulator in a row, not as {d.layout}",
            fix="make the accumulator with make_fragment_C or make_rmem_tensor(shape, dtype).",
        )
