"""Run-time arguments (wrapped arrays, fake tensors and streams), and the number of CPU threads."""

from cute.runtime.arguments import (
    from_dlpack,
    make_fake_compact_tensor,
    make_fake_stream,
    make_fake_tensor,
    make_ptr,
    sym_int,
    sym_int64,
)
from cute.runtime.threads import set_num_threads

__all__ = [
    "from_dlpack",
    "make_fake_compact_tensor",
    "make_fake_stream",
    "make_fake_tensor",
    "make_ptr",
    "set_num_threads",
    "sym_int",
    "sym_int64",
]
