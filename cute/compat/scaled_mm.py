"""`torch._scaled_mm` with block scaling, which torch has only on Blackwell, for the CPU."""

from __future__ import annotations

from typing import Any

import torch

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _scaled(rows: Any, scales: Any) -> Any:
    """A (rows, K) operand in Float32. `scales` is in chunks of 128 rows by four factors."""
    if rows.dtype is torch.float4_e2m1fn_x2:
        pairs, table = rows.view(torch.uint8).long(), torch.tensor(_E2M1)
        values = torch.cat([table, -table])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)]
    else:
        values = rows.float()
    (count, depth), block = values.shape, 16 if scales.dtype is torch.float8_e4m3fn else 32
    chunks = scales.float().reshape(-(-count // 128), -(-depth // (4 * block)), 32, 4, 4)
    factors = chunks.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)
    return values * factors.repeat_interleave(block, 1)[:count, :depth]


def scaled_mm(
    a: Any, b: Any, scale_a: Any, scale_b: Any, bias: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if scale_a.dtype.itemsize != 1:
        return torch._scaled_mm(a, b, scale_a, scale_b, bias, *args, **kwargs)
    product = _scaled(a, scale_a) @ _scaled(b.t(), scale_b).t()
    out_dtype = args[1] if len(args) > 1 else kwargs.get("out_dtype")
    return (product if bias is None else product + bias).to(out_dtype or a.dtype)
