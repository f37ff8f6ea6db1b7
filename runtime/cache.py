"""Compiled code on disk. It is disposable: an entry that is missing or damaged is built again.

An entry is one file, created by an atomic rename. So there are no locks for a killed process to
leave behind, and at worst two processes build the same thing.
"""

from __future__ import annotations

import os
import re
import secrets
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import NamedTuple

import platformdirs

from cute.errors import ArgumentError

_SHARDS = "0123456789abcdef"
"""Each shard gets an equal share of the size limit, so that eviction scans only one shard."""
_DEFAULT_MEGABYTES = "1024"
_ENTRY = re.compile(r"[0-9a-f]{40}\.([a-z]+)(\.[0-9a-f]{16})?")
_DIGEST_BYTES = 32


class Entry(NamedTuple):
    """`used` is when it was last written or read."""

    used: float
    size: int
    kind: str
    file: Path


def folder() -> Path:
    chosen = os.environ.get("CUTE_CACHE_DIR")
    return Path(os.path.expanduser(chosen)) if chosen else platformdirs.user_cache_path("opencute")


def max_bytes() -> int:
    given = os.environ.get("CUTE_CACHE_MB", "").strip() or _DEFAULT_MEGABYTES
    if not given.isdecimal():
        raise ArgumentError(
            f"CUTE_CACHE_MB is {given!r}",
            fix="set it to a whole number of megabytes, or to 0 for no cache.",
        )
    return int(given) << 20


def entries(shards: str = _SHARDS) -> list[Entry]:
    """Least recently used first. Other files, which the folder may have too, are never touched."""
    found = []
    for file in (file for shard in shards for file in (folder() / shard).glob("*")):
        if name := _ENTRY.fullmatch(file.name):
            with suppress(OSError):  # Another process may just have removed it.
                status = file.stat()
                found.append(Entry(status.st_mtime, status.st_size, name[1], file))
    return sorted(found)


def _evict(shard: str) -> None:
    with suppress(OSError), os.scandir(folder() / shard) as files:  # Far quicker than `entries`.
        if sum(each.stat().st_size for each in files) <= max_bytes() // len(_SHARDS):
            return
    cached_entries = entries(shard)
    excess = sum(entry.size for entry in cached_entries) - max_bytes() // len(_SHARDS)
    for entry in cached_entries:
        if excess > 0:
            entry.file.unlink(missing_ok=True)
            excess -= entry.size


def _checksum(file: Path, contents: bytes) -> bytes:
    return sha256(file.name.encode() + contents).digest()


def write_atomically(file: Path, contents: bytes) -> None:
    """Write a file atomically, so that no other process sees a partial one."""
    draft = file.with_name(f"{file.name}.{secrets.token_hex(8)}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(contents)
        draft.replace(file)
    finally:
        with suppress(OSError):
            draft.unlink()


def _file_of(kind: str, key: Sequence[object]) -> Path:
    digest = sha256(ascii(tuple(key)).encode()).hexdigest()
    return folder() / digest[0] / f"{digest[:40]}.{kind}"


def store(kind: str, key: Sequence[object], contents: bytes) -> None:
    file = _file_of(kind, key)
    try:
        write_atomically(file, _checksum(file, contents) + contents)
        _evict(file.parent.name)
    except OSError as error:
        text = f"compiled code cannot be kept in {folder()}: {error.strerror}; set CUTE_CACHE_DIR"
        warnings.warn(text, stacklevel=1)


def load(kind: str, key: Sequence[object]) -> bytes | None:
    """What was stored, unless it is missing or damaged."""
    file = _file_of(kind, key)
    with suppress(OSError):
        stored = file.read_bytes()
        if _checksum(file, stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            with suppress(OSError):
                file.touch()
            return stored[_DIGEST_BYTES:]
    return None


def cached(kind: str, key: Sequence[object], build: Callable[[], bytes]) -> bytes:
    """Return the cached result of `build`.

    The text of `key` must cover everything that it depends on.
    """
    if not max_bytes():
        return build()
    if (contents := load(kind, key)) is None:
        store(kind, key, contents := build())
    return contents
