"""How many threads run a kernel on the CPU."""

from __future__ import annotations

from cute.core.numeric import Int64
from cute.dialects.targets import native as c
from cute.executor.language import String, Word, Words, clear, libc, native
from cute.runtime.threads import MAX_THREADS, SETTING

_AFFINITY_WORDS = 16


@native
def count_cores() -> Word:
    setting = String(libc("getenv", SETTING))
    wanted = libc("atol", setting) if setting.exists else 0
    if wanted > 0:
        return min(wanted, MAX_THREADS)
    allowed, cores = Words(c.stack(8 * _AFFINITY_WORDS)), Int64(0)
    clear(allowed, 8 * _AFFINITY_WORDS)
    libc("sched_getaffinity", 0, 8 * _AFFINITY_WORDS, allowed)
    for index in range(_AFFINITY_WORDS):
        mask = allowed[index]
        while mask:
            mask, cores = mask & mask - 1, cores + 1
    return max(cores, 1)
