"""Fibers: each GPU thread has its own stack, and yields the core with an ordinary call."""

from __future__ import annotations

import platform

from cute.executor.language import String, Word, Words, in_assembly, native
from cute.executor.state import Thread, Wait

_X86_SAVED = ("%rbp", "%rbx", "%r12", "%r13", "%r14", "%r15")
_ARM_SAVED = [
    f"{kind}{n}, {kind}{n + 1}"
    for kind, numbers in (("x", range(19, 31, 2)), ("d", range(8, 16, 2)))
    for n in numbers
]

if platform.machine() == "x86_64":
    _SAVE = [*(f"push {register}" for register in _X86_SAVED), "mov %rsp, (%rdi)"]
    _RESUME = ["mov %rsi, %rsp", *(f"pop {register}" for register in _X86_SAVED[::-1]), "ret"]
    _CALL = [
        "test %rsi, %rsi",
        "cmovnz %rsi, %rsp",
        "and $-16, %rsp",
        "mov %rcx, %rdi",
        "call *%rdx",
    ]
else:
    _SAVE = [*(f"stp {pair}, [sp, #-16]!" for pair in _ARM_SAVED), "mov x9, sp", "str x9, [x0]"]
    _RESUME = ["mov sp, x1", *(f"ldp {pair}, [sp], #16" for pair in _ARM_SAVED[::-1]), "ret"]
    _CALL = ["cmp x1, #0", "csel x9, x1, x9, ne", "mov sp, x9", "mov x0, x3", "blr x2"]

switch = in_assembly("cute_switch", 2, "\n".join(_SAVE + _RESUME))
"""``switch(ptr, stack_pointer)`` saves the stack pointer at `ptr`, and resumes another."""

start = in_assembly("cute_start", 4, "\n".join(_SAVE + _CALL))
"""``start(ptr, stack, function, argument)`` saves as `switch` does, and calls a function that
never returns. It runs on `stack`, or on this one if that is 0."""


@native
def suspend(
    thread: Thread, site: String, reason: Word, subject: Word, watch: Words, watched: Word
) -> None:
    """Let other threads run until the word at `watch` is no longer `watched`."""
    thread.site, thread.reason, thread.subject = site, reason, subject
    thread.watch, thread.watched = watch, watched
    switch(thread.address_of("stack_pointer"), thread.cluster.stack_pointer)


def yield_core(thread: Thread, site: String, reason: Wait) -> None:
    suspend(thread, site, reason, 0, thread.address_of("actor"), -1)
