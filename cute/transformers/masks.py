"""Describing a call's attention mask by a few numbers for each sequence, as the kernels take it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils


@dataclass(frozen=True)
class CausalMask:
    """A query sees its own key and those before it, up to a `window` in all.

    Each sequence has `lengths` keys from its `starts` on. If it `aligns_ends`, its last query is
    its last key's, and otherwise query i is key i's. For packed sequences, `offsets` has where each
    starts among the batch's tokens, and where the last ends.
    """

    window: int | None
    starts: Any = None
    lengths: Any = None
    aligns_ends: bool = True
    offsets: Any = None
    ndim = 4
    """So transformers takes it for a finished mask."""

    def dense(self, q: Any, k: Any) -> Any:
        """As Booleans of (batch, 1, queries, keys)."""
        batch, _, queries, _ = q.shape
        keys = torch.arange(k.shape[2], device=q.device)
        starts = 0 if self.starts is None else self.starts.view(-1, 1, 1, 1)
        ends = k.shape[2] if self.lengths is None else starts + self.lengths.view(-1, 1, 1, 1)
        own = keys[:queries, None] + (ends - queries if self.aligns_ends else 0)
        seen = (keys <= own) & (keys >= starts) & (keys < ends)
        if self.window is not None:
            seen = seen & (keys > own - self.window)
        if self.offsets is not None:
            tokens = torch.arange(batch * queries, device=q.device)
            owners = torch.bucketize(tokens, self.offsets, right=True).view(batch, 1, queries, 1)
            seen = seen & (owners == owners.mT)
        return seen.expand(batch, 1, queries, len(keys))


@dataclass(frozen=True)
class NoMask:
    """Stands for an `attention_mask` of this `shape`, in a call with no padding and no packing.

    Given None, transformers looks for packed sequences in the positions, and so waits for the GPU.
    """

    shape: tuple[int, ...]
    ndim = 4


def _can_read_values(device: Any) -> bool:
    if torch.compiler.is_compiling() or device.type == "meta":
        return False
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


def _padded(mask: CausalMask, is_real: Any, has_past: bool) -> CausalMask | None:
    """None unless each sequence's real tokens are consecutive."""
    length, counts = is_real.shape[1], is_real.sum(1, dtype=torch.int32)
    starts = is_real.int().argmax(1).int()
    ends, keys = starts + counts, torch.arange(length, device=is_real.device)
    has_gaps = (is_real & (keys >= ends[:, None])).any()
    found = torch.stack([has_gaps, starts.any(), (ends < length).any()]).tolist()
    has_gaps, pads_left, pads_right = found
    if has_gaps or (pads_right and has_past):
        return None
    if not (pads_left or pads_right):
        return mask
    return CausalMask(mask.window, starts if pads_left else None, counts, not pads_right)


def _packed(mask: CausalMask, sees: Any, batch: int, length: int, device: Any) -> CausalMask | None:
    """A sequence starts where a token does not see the one before. None if one sees the next."""
    rows, later = (
        torch.arange(batch, device=device)[:, None],
        torch.arange(1, length, device=device),
    )
    if sees(rows, rows[:1], later - 1, later).any():
        return None
    continues = sees(rows, rows[:1], later, later - 1).expand(batch, length - 1)
    is_first = torch.nn.functional.pad(~continues, (1, 0), value=True).flatten()
    offsets = torch.nn.functional.pad(is_first.nonzero()[:, 0], (0, 1), value=batch * length)
    return CausalMask(mask.window, offsets=offsets.int())


def _described(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any,
    kv_offset: int,
    mask_function: Any,
    attention_mask: Any,
    device: Any,
    allow_is_causal_skip: bool = False,
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> CausalMask | None:
    if use_vmap:  # The caller has added a rule of its own.
        return None
    end, ends = q_offset + (q_length - kv_offset), None
    if torch.is_tensor(end):
        ends = end.expand(batch_size)
    elif end != kv_length:
        ends = torch.full((batch_size,), end, device=device)
    mask = CausalMask(local_size, lengths=ends)
    is_causal = mask_function is masking_utils.causal_mask_function
    is_causal = is_causal or allow_is_causal_skip or q_length == 1
    if is_causal and attention_mask is None:
        return mask
    if not _can_read_values(device):
        return None
    end = int(end)
    if is_causal:
        is_real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        return _padded(mask, is_real[:, kv_offset : kv_offset + end], has_past=end > q_length)
    is_whole = attention_mask is None and q_length == kv_length
    return _packed(mask, mask_function, batch_size, q_length, device) if is_whole else None


def make_mask(**given: Any) -> Any:
    """The mask function that transformers calls. What the kernels cannot take stays a tensor."""
    if isinstance(given["attention_mask"], CausalMask):
        return given["attention_mask"]
    if isinstance(given["attention_mask"], NoMask):
        given["attention_mask"] = None
    return _described(**given) or masking_utils.sdpa_mask(**given | {"allow_is_causal_skip": False})
