"""Instructions that read, edit and publish TMA descriptors."""

from __future__ import annotations

from cute.dialects.ir.builder import Value, current
from cute.dialects.targets.nvidia.ptx.assembly import assembly, lowers, vector_assembly
from cute.isa.nvidia.tma import MAP_BYTES


@lowers
def read_map(result: str, map: Value, offset: int) -> Value:
    return vector_assembly(f"ld.v4.b32 {{%out}}, [%map+{offset:d}];", result, map=map)


def _generic(address: Value) -> Value:
    return current().value("llvm.addrspacecast", "!llvm.ptr", address)


@lowers
def map_in_memory(result: str, address: Value) -> Value:
    return _generic(address)


def _replace(space: str, address: Value, value: Value, map_field: str, ordinal: int) -> None:
    if map_field == "global_dim":
        value = current().value("arith.trunci", "i32", value)
    which = "" if map_field == "global_address" else f"{ordinal:d}, "
    text = f"tensormap.replace.tile.{map_field}.{space}.b1024.b{value.type[1:]}"
    assembly(f"{text} [%address], {which}%value;", address=address, value=value)


@lowers
def edit_shared_map(address: Value, value: Value, map_field: str, ordinal: int) -> None:
    _replace("shared::cta", address, value, map_field, ordinal)


@lowers
def edit_global_map(address: Value, value: Value, map_field: str, ordinal: int) -> None:
    _replace("global", address, value, map_field, ordinal)


@lowers
def publish_map(dst: Value, src: Value) -> None:
    text = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    assembly(f"{text} [%dst], [%src], {MAP_BYTES};", dst=dst, src=src)


@lowers
def release_maps() -> None:
    assembly("fence.proxy.tensormap::generic.release.gpu;")


@lowers
def acquire_map(address: Value) -> None:
    text = f"fence.proxy.tensormap::generic.acquire.gpu [%address], {MAP_BYTES};"
    assembly(text, address=_generic(address))
