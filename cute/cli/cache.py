"""`cute cache`: list the compiled code on disk, or delete it."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Sequence

from cute.runtime import cache


def _amount(entries: Sequence[cache.Entry]) -> str:
    megabytes = sum(entry.size for entry in entries) / 2**20
    return f"{len(entries):,} {'entry' if len(entries) == 1 else 'entries'}, {megabytes:,.2f} MB"


def usage(entries: Sequence[cache.Entry]) -> str:
    limit = cache.max_bytes() >> 20
    return _amount(entries) + (f" of {limit:,} MB" if limit else "; CUTE_CACHE_MB=0 turns it off")


def run(options: Namespace) -> None:
    entries = cache.entries()
    if options.action == "clear":
        for entry in entries:
            entry.file.unlink(missing_ok=True)
        print(f"Deleted {_amount(entries)}, from {cache.folder()}")
        return
    print(cache.folder())
    for kind in sorted({entry.kind for entry in entries}):
        print(f"  {kind:12}{_amount([entry for entry in entries if entry.kind == kind])}")
    print(f"  {'in all':12}{usage(entries)}")
