"""Instructions that only compute, each with its meaning in exact Python numbers."""

import math
import operator
import struct
from fractions import Fraction
from typing import NamedTuple

import ml_dtypes
import numpy as np

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
FLOATS |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}
GROUPS = {}


class Case(NamedTuple):
    """`types` are the result's and then the operands'. `error` is relative, or else absolute."""

    text: str
    types: list
    meaning: object
    error: float


def width_of(kind):
    if kind.endswith("x2"):
        return 2 * width_of(kind[:-2])
    return 8 * np.dtype(FLOATS[kind]).itemsize if kind in FLOATS else int(kind[1:])


def numbers(bits, kind):
    """Python's, from an array of uint64. Packed ones are tuples, with the low half first."""
    if kind.endswith("x2"):
        halves = (bits >> np.uint64(at) for at in (0, width_of(kind) // 2))
        return list(zip(*(numbers(each, kind[:-2]) for each in halves), strict=True))
    size = width_of(kind) // 8
    narrow = bits.astype(f"u{size}").view(FLOATS.get(kind, f"{'ui'[kind[0] == 's']}{size}"))
    with np.errstate(invalid="ignore"):
        return (narrow.astype(np.float64) if kind in FLOATS else narrow).tolist()


def add(group, text, types, meaning, error=0.0):
    types = types.split()
    if ";" not in text:
        sources = (f"{{$r{at}}}" for at in range(len(types) - 1))
        text = f"{text} {', '.join(['{$w0}', *sources])};"
    GROUPS.setdefault(group, []).append(Case(text, types, meaning, error))


def rounded(x, kind, mode="rn"):
    if not x or (isinstance(x, float) and not math.isfinite(x)):
        return float(x)
    facts, size, is_negative = ml_dtypes.finfo(FLOATS[kind]), abs(Fraction(x)), x < 0
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    unit = Fraction(2) ** (max(exponent, facts.minexp) - facts.nmant)
    shrinks = mode == "rz" or mode == ("rp" if is_negative else "rm")
    size = (round if mode == "rn" else math.floor if shrinks else math.ceil)(size / unit) * unit
    most = float(facts.max)
    size = float(size) if size <= Fraction(most) else most if shrinks else math.inf
    return -size if is_negative else size


def fused(a, b, c, kind, mode="rn"):
    if not all(map(math.isfinite, (a, b, c))):
        return c if math.isfinite(a) and math.isfinite(b) else a * b + c
    if exact := Fraction(a) * Fraction(b) + Fraction(c):
        return rounded(exact, kind, mode)
    signs = math.copysign(1, a) * math.copysign(1, b), math.copysign(1, c)
    return math.copysign(0, min(signs) if mode == "rm" else max(signs))


def product(a, b, kind, mode="rn"):
    return fused(a, b, 0.0 if mode == "rm" else -0.0, kind, mode)


def flushed(x):
    return math.copysign(0, x) if abs(x) < 2.0**-126 else x


def in_numpy(function):
    def apply(*operands):
        with np.errstate(all="ignore"):
            return float(function(*map(np.float64, operands)))

    return apply


def each_half(function):
    return lambda *pairs: tuple(map(function, *pairs))


def clamp(x, low, high):
    return x if x != x else min(max(x, low), high)


def extreme(choose, keeps_nan=False):
    def apply(a, b):
        if a != a or b != b:
            return math.nan if keeps_nan else b if a != a else a
        return choose(a, b, key=lambda x: (x, math.copysign(1, x)))

    return apply


def larger_with_both_signs(a, b):
    return None if a != a or b != b else math.copysign(max(abs(a), abs(b)), a * math.copysign(1, b))


def limits(kind):
    width = width_of(kind)
    return (-(2 ** (width - 1)), 2 ** (width - 1) - 1) if kind[0] == "s" else (0, 2**width - 1)


def quotient(a, b):
    return int(Fraction(a, b)) if b else None


def extracted(x, position, length, width, is_signed):
    if width == 64 and max(position, length) > 0xFF:
        return None  # The ISA restricts both to a byte, and ptxas masks them only for 32 bits.
    position, length = position & 0xFF, length & 0xFF
    sign = is_signed and length and x >> min(position + length - 1, width - 1) & 1
    inside = range(min(length, width - position))
    return sum((x >> position + i & 1 if i in inside else sign) << i for i in range(width))


def inserted(a, b, position, length, width):
    if width == 64 and max(position, length) > 0xFF:
        return None
    mask = 2 ** (length & 0xFF) - 1 << (position & 0xFF)
    return a << (position & 0xFF) & mask | b & ~mask


def permuted(a, b, selector):
    chosen = [
        (selector >> at & 8, (b << 32 | a) >> 8 * (selector >> at & 7)) for at in (0, 4, 8, 12)
    ]
    bytes_ = [-(x >> 7 & 1) & 0xFF if is_sign else x & 0xFF for is_sign, x in chosen]
    return int.from_bytes(bytes(bytes_), "little")


def dot(a, b, total):
    left, right = struct.unpack("4b", struct.pack("I", a)), b.to_bytes(4, "little")
    return total + sum(map(operator.mul, left, right))


def to_integer(x, rounding, kind, source):
    if x != x:
        return 2 ** (width_of(kind) - 1) if 64 in map(width_of, (kind, source)) else 0
    return clamp(x if math.isinf(x) else rounding(x), *limits(kind))


def add_integers(kind):
    width, bits = width_of(kind), f"b{kind[1:]}"
    two, three, four = (" ".join([kind] * count) for count in (2, 3, 4))
    binary = {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul}
    binary |= {"min": min, "max": max, "mul.hi": lambda a, b: a * b >> width, "div": quotient}
    binary["rem"] = lambda a, b: a - b * quotient(a, b) if b else None
    for name, meaning in binary.items():
        add("integers", f"{name}.{kind}", three, meaning)
    add("integers", f"mad.hi.{kind}", four, lambda a, b, c: (a * b >> width) + c)
    add("bits", f"shr.{kind}", f"{two} u32", lambda a, n: a >> min(n, width))
    add("bits", f"shl.{bits}", f"{two} u32", lambda a, n: a << min(n, width))
    if width < 64:
        wide = f"{kind[0]}{2 * width}"
        add("integers", f"mad.wide.{kind}", f"{wide} {two} {wide}", lambda a, b, c: a * b + c)
    if width > 16:
        types = f"{two} u32 u32"
        add("bits", f"bfe.{kind}", types, lambda *x: extracted(*x, width, kind[0] == "s"))
        add("bits", f"bfind.{kind}", f"s32 {kind}", lambda a: max(a, ~a).bit_length() - 1)
    if kind in ("u32", "u64"):
        add("bits", f"bfi.{bits}", f"{three} u32 u32", lambda *x: inserted(*x, width))
        add("bits", f"popc.{bits}", f"u32 {kind}", int.bit_count)
        add("bits", f"clz.{bits}", f"u32 {kind}", lambda a: width - a.bit_length())
        add("bits", f"brev.{bits}", two, lambda a: int(f"{a:0{width}b}"[::-1], 2))


def add_arithmetic(kind, mode):
    two, three, four = (" ".join([kind] * count) for count in (2, 3, 4))
    add("floats", f"add.{mode}.{kind}", three, lambda a, b: fused(a, 1.0, b, kind, mode))
    add("floats", f"sub.{mode}.{kind}", three, lambda a, b: fused(a, 1.0, -b, kind, mode))
    add("floats", f"mul.{mode}.{kind}", three, lambda a, b: product(a, b, kind, mode))
    add("floats", f"fma.{mode}.{kind}", four, lambda *x: fused(*x, kind, mode))
    if width_of(kind) > 16:
        for name, function in {"div": np.divide, "sqrt": np.sqrt, "rcp": np.reciprocal}.items():
            types, wide = three if name == "div" else two, in_numpy(function)
            add(
                "floats",
                f"{name}.{mode}.{kind}",
                types,
                lambda *x, f=wide: rounded(f(*x), kind, mode),
            )


def add_conversion(target, source, mode):
    text = f"cvt.{mode}.{target}.{source}"
    whole = {"rni": round, "rzi": math.trunc, "rmi": math.floor, "rpi": math.ceil}.get(mode)
    register = target if width_of(target) > 8 else f"{target[0]}32"
    if target not in FLOATS:
        meaning = lambda x: to_integer(x, whole, target, source)  # noqa: E731
    elif whole:
        meaning = lambda x: math.copysign(whole(x), x) if math.isfinite(x) else x  # noqa: E731
    else:
        meaning = lambda x: rounded(x, target, mode)  # noqa: E731
    add("conversions", text, f"{register} {source}", meaning)


def add_comparison(name, kind, meaning):
    text = f"setp.{name}.{kind} p|q, {{$r0}}, {{$r1}}; selp.b32 {{$w0}}, 1, 2, p;"
    add(
        "bits",
        f"{{ .reg .pred p, q; {text} @!q not.b32 {{$w0}}, {{$w0}}; }}",
        f"s32 {kind} {kind}",
        meaning,
    )


def narrowing(kind, low=-math.inf):
    most = float(ml_dtypes.finfo(FLOATS[kind]).max)
    return lambda x: rounded(clamp(low if x <= low else x, -most, most), kind)


for each in ("s16", "s32", "u32", "s64", "u64"):
    add_integers(each)
add("integers", "add.sat.s32", "s32 s32 s32", lambda a, b: clamp(a + b, *limits("s32")))
add("integers", "abs.s32", "s32 s32", abs)
add("integers", "neg.s64", "s64 s64", operator.neg)
add("integers", "dp4a.s32.u32", "s32 u32 u32 s32", dot)
add("integers", "dp2a.hi.s32.u32", "s32 s16x2 u8x2x2 s32", lambda a, b, c: c + int(np.dot(a, b[1])))
add("bits", "bfind.shiftamt.u32", "s32 u32", lambda a: 32 - a.bit_length() if a else -1)
add("bits", "set.lt.u32.s32", "s32 s32 s32", lambda a, b: -(a < b))
add("bits", "set.geu.f32.f32", "f32 f32 f32", lambda a, b: not a < b)
add("bits", "set.gt.u32.f16x2", "s16x2 f16x2 f16x2", each_half(lambda a, b: -(a > b)))
add("bits", "set.le.bf16x2.bf16x2", "bf16x2 bf16x2 bf16x2", each_half(operator.le))
add("bits", "cnot.b32", "u32 u32", operator.not_)
add("bits", "xor.b64", "u64 u64 u64", operator.xor)
add("bits", "prmt.b32", "u32 u32 u32 u32", permuted)
add(
    "bits", "lop3.b32 {$w0}, {$r0}, {$r1}, 0x0F0F, 0xEA;", "u32 u32 u32", lambda a, b: a & b | 0xF0F
)
add("bits", "shf.l.wrap.b32", "u32 u32 u32 u32", lambda a, b, n: (b << 32 | a) << n % 32 >> 32)
add("bits", "shf.r.clamp.b32", "u32 u32 u32 u32", lambda a, b, n: (b << 32 | a) >> min(n, 32))
add("bits", "mov.b64 {$w0}, {{$r0}, {$r1}};", "u64 u32 u32", lambda a, b: b << 32 | a)
add("bits", "mov.b32 {_, {$w0}}, {$r0};", "u16 u32", lambda a: a >> 16)
add_comparison("lt", "s32", lambda a, b: ~1 if a < b else 2)
add_comparison("hs", "u64", lambda a, b: ~1 if a >= b else 2)
add_comparison("ne", "f32", lambda a, b: ~1 if a < b or a > b else 2)
add_comparison("geu", "f64", lambda a, b: 2 if a < b else ~1)
add_comparison("nan", "f32", lambda a, b: ~1 if a != a or b != b else 2)
add_comparison("le", "f16x2", lambda a, b: (1 if a[0] <= b[0] else 2) ^ -(not a[1] <= b[1]))

for each in ("rn", "rz", "rm", "rp"):
    add_arithmetic("f32", each)
    add_conversion("f32", "f64", each)
    add_conversion("f16", "f32", each)
    add_conversion("f32", "s32", each)
for each in ("f16", "bf16", "f64"):
    add_arithmetic(each, "rn")
add(
    "floats",
    "add.ftz.f32",
    "f32 f32 f32",
    lambda a, b: flushed(fused(flushed(a), 1.0, flushed(b), "f32")),
)
add(
    "floats",
    "mul.sat.f32",
    "f32 f32 f32",
    lambda a, b: min(x, 1.0) if (x := product(a, b, "f32")) > 0 else 0.0,
)
add(
    "floats",
    "fma.rn.f32 {$w0}, {$r0}, 0f40400000, -1.5;",
    "f32 f32",
    lambda a: fused(a, 3.0, -1.5, "f32"),
)
add(
    "floats",
    "fma.rn.bf16x2",
    "bf16x2 bf16x2 bf16x2 bf16x2",
    each_half(lambda *x: fused(*x, "bf16")),
)
add("floats", "max.f32", "f32 f32 f32", extreme(max))
add("floats", "min.NaN.f32", "f32 f32 f32", extreme(min, keeps_nan=True))
add("floats", "min.f16x2", "f16x2 f16x2 f16x2", each_half(extreme(min)))
add("floats", "max.xorsign.abs.f32", "f32 f32 f32", larger_with_both_signs)
add("floats", "max.NaN.f32", "u32 f32 f32", lambda a, b: 0x7FFFFFFF if a != a or b != b else None)
add("floats", "neg.f16x2", "f16x2 f16x2", each_half(operator.neg))
add("floats", "abs.f64", "f64 f64", abs)
add("floats", "copysign.f32", "f32 f32 f32", lambda a, b: None if a != a else math.copysign(b, a))
add("floats", "ex2.approx.f32", "f32 f32", lambda x: rounded(in_numpy(np.exp2)(x), "f32"), 2.0**-21)
add("floats", "lg2.approx.ftz.f32", "f32 f32", lambda x: in_numpy(np.log2)(flushed(x)), 2.0**-21)
add("floats", "rsqrt.approx.f32", "f32 f32", in_numpy(lambda x: 1 / np.sqrt(x)), 2.0**-21)
add("floats", "tanh.approx.f32", "f32 f32", math.tanh, 2.0**-10)
add("floats", "tanh.approx.f16x2", "f16x2 f16x2", each_half(math.tanh), 2.0**-9)

for each in ("rni", "rzi", "rmi", "rpi"):
    add_conversion("s32", "f32", each)
    add_conversion("f32", "f32", each)
for each in (("u8", "f32"), ("s8", "f16"), ("u64", "f32"), ("s32", "f64"), ("s64", "f64")):
    add_conversion(*each, "rni")
for each in (("bf16", "f32"), ("f16", "f64"), ("f32", "u64"), ("f16", "s64"), ("f64", "s64")):
    add_conversion(*each, "rn")
add_conversion("bf16", "f32", "rz")
add("conversions", "cvt.f32.bf16", "f32 bf16", float)
add("conversions", "cvt.f64.f32", "f64 f32", float)
add("conversions", "cvt.u64.s32", "u64 s32", int)
add("conversions", "cvt.s32.s8", "s32 u32", lambda x: (x + 128) % 256 - 128)
add("conversions", "cvt.sat.u16.s32", "u16 s32", lambda x: clamp(x, *limits("u16")))
add("conversions", "cvt.sat.s32.u64", "s32 u64", lambda x: clamp(x, *limits("s32")))
add(
    "conversions",
    "cvt.pack.sat.s16.s32",
    "s16x2 s32 s32",
    lambda *x: [clamp(y, *limits("s16")) for y in x[::-1]],
)
add(
    "conversions",
    "cvt.rn.bf16x2.f32",
    "bf16x2 f32 f32",
    lambda *x: [rounded(y, "bf16") for y in x[::-1]],
)
add(
    "conversions",
    "cvt.pack.sat.u8.s32.b32",
    "u32 s32 s32 u32",
    lambda a, b, c: c << 16 | clamp(a, 0, 255) << 8 | clamp(b, 0, 255),
)
add("conversions", "cvt.rn.relu.bf16.f32", "u16 f32", lambda x: 0x7FFF if x != x else None)
add(
    "conversions",
    "cvt.rna.satfinite.tf32.f32 {$w0}, {$r0}; shr.u32 {$w0}, {$w0}, 13;",
    "u32 f32",
    lambda x: {math.inf: 0x3FBFF, -math.inf: 0x7FBFF, 1: 0x1FC00}.get(x),
)
add("conversions", "cvt.rn.relu.tf32.f32", "f32 f32", lambda x: 0 if x < 0 else {2.5: x}.get(x))
add("conversions", "cvt.rn.relu.satfinite.f16.f32", "f16 f32", narrowing("f16", 0.0))
add(
    "conversions",
    "cvt.rn.satfinite.e4m3x2.f32",
    "e4m3x2 f32 f32",
    lambda *x: [*map(narrowing("e4m3"), x[::-1])],
)
add("conversions", "cvt.rn.satfinite.e5m2x2.f16x2", "e5m2x2 f16x2", each_half(narrowing("e5m2")))
add("conversions", "cvt.rn.f16x2.e4m3x2", "f16x2 e4m3x2", each_half(float))
add(
    "conversions",
    "cvt.rna.tf32.f32 {$w0}, {$r0}; shr.u32 {$w0}, {$w0}, 13;",
    "u32 u32",
    lambda x: x + 2**12 >> 13 if x % 2**31 < 0x7F800000 else None,
)
