"""Instructions that only compute: special registers, fp8 conversions and approximate functions."""

from __future__ import annotations

from typing import Any

from cute.core.numeric import (
    Float8E4M3FN,
    Float8E5M2,
    Float32,
    Float64,
    Int64,
    Uint8,
    Uint16,
    Uint32,
    select,
)
from cute.dialects.lowering.floats import decode_float, decode_fnuz, encode_float
from cute.dialects.targets.cpu.abi import code
from cute.executor.language import String, Word, Words, module, native, pick
from cute.executor.state import Thread
from cute.frontend.rewriting.constructs import range_constexpr
from cute.isa.amd.instructions import FNUZ_TYPES
from cute.isa.instructions import CHOICES

_FP8 = (Float8E4M3FN, Float8E5M2)


@native
def special_register(thread: Thread, site: String, register: Word) -> Word:
    block, cluster, launch = thread.block, thread.cluster, thread.cluster.launch
    triples = {
        "tid": thread.position,
        "ntid": launch.block,
        "ctaid": block.position,
        "nctaid": launch.grid,
        "cluster.ctaid": block.position_in_cluster,
        "clusterid": cluster.position,
        "nclusterid": launch.clusters_along,
    }
    places = {
        f"{name}.{axis}": each.at(i)
        for name, each in triples.items()
        for i, axis in enumerate("xyz")
    }
    places |= {"cluster.ctarank": block.address_of("rank"), "laneid": thread.address_of("lane")}
    places["dynamic_smem_size"] = launch.address_of("shared_bytes")
    return Words(pick(register, {code("register", name): at for name, at in places.items()}))[0]


def _float(bits: Any) -> Any:
    return Uint32(bits).bitcast(Float32)


def flushed(x: Any) -> Any:
    """A subnormal as the zero of its sign."""
    return select(abs(x) < 2.0**-126, x * 0, x)


@native
def permute_bytes(thread: Thread, site: String, low: Word, high: Word, selector: Word) -> Word:
    """Each nibble of `selector` picks a byte; with its top bit, that byte's sign."""
    result = Int64(0)
    for position in (0, 1, 2, 3):
        choice = selector >> 4 * position
        byte = (high << 32 | low) >> 8 * (choice & 7) & 0xFF
        result |= select(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    return result


@native
def logic(thread: Thread, site: String, a: Word, b: Word, c: Word, table: Word) -> Word:
    result = Int64(0)
    for row in range_constexpr(8):
        x, y, z = (bits if row & weight else ~bits for bits, weight in ((a, 4), (b, 2), (c, 1)))
        result |= x & y & z & -(table >> row & 1)
    return result


@native
def pack_fp8(thread: Thread, site: String, low: Word, high: Word, element: Word) -> Word:
    def packed(dtype: Any) -> Any:
        return Int64(encode_float(_float(high), dtype)) << 8 | encode_float(_float(low), dtype)

    return pick(element, {code("element", dtype.short_name): packed(dtype) for dtype in _FP8})


@native
def unpack_fp8(thread: Thread, site: String, pair: Word, element: Word) -> Word:
    def unpacked(dtype: Any) -> Any:
        low, high = (decode_float(Uint8(pair >> at), dtype).bitcast(Uint16) for at in (0, 8))
        return Int64(high) << 16 | low

    return pick(element, {code("element", dtype.short_name): unpacked(dtype) for dtype in _FP8})


@native
def pack_fnuz(thread: Thread, site: String, low: Word, high: Word, element: Word) -> Word:
    def encoded(x: Any, dtype: Any) -> Any:
        """A value that rounds to more than the largest has overflowed. That one's last bit is 1."""
        ulp = 2.0 ** (2 ** (dtype.exponent_width - 1) - 1 - dtype.mantissa_width)
        overflows = abs(x) >= dtype.largest + ulp / 2
        return Int64(encode_float(select(overflows, Float32.nan, x), dtype))

    def packed(dtype: Any) -> Any:
        return encoded(_float(high), dtype) << 8 | encoded(_float(low), dtype)

    return pick(element, {code("element", each.short_name): packed(each) for each in FNUZ_TYPES})


@native
def unpack_fnuz(thread: Thread, site: String, word: Word, element: Word) -> Word:
    def unpacked(dtype: Any) -> Any:
        return decode_fnuz(Uint8(word), dtype).bitcast(Uint32)

    return pick(element, {code("element", each.short_name): unpacked(each) for each in FNUZ_TYPES})


def _exactly(function: str, x: Any) -> Any:
    if function in ("rcp", "rsqrt"):
        return 1 / (x if function == "rcp" else _exactly("sqrt", x))
    return module.get().call(
        {"ex2": "exp2", "lg2": "log2"}.get(function, function), x, result="f64"
    )


@native
def approximate(thread: Thread, site: String, bits: Word, function: Word) -> Word:
    """The correctly rounded value, with subnormals flushed where the instruction flushes them."""
    result = _float(bits)
    for name in CHOICES["function"]:
        if function == code("function", name):
            x = result if name == "tanh" else flushed(result)
            exact = Float32(_exactly(name, Float64(x)))
            result = exact if name == "tanh" else flushed(exact)
    return result.bitcast(Uint32)
