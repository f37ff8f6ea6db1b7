"""Printing a whole tensor when the program runs."""

from __future__ import annotations

from cute.core import idx2crd
from cute.core.tensor import Tensor, check_tensor
from cute.core.tuples import modes, product, product_each
from cute.dialects.ir.printing import printf
from cute.dialects.ir.vectors import TensorSSA
from cute.frontend.control.loops import Range, for_loop

_LONGEST_ROW = 16


def print_tensor(tensor: Tensor | TensorSSA, *, verbose: bool = False) -> None:
    """Print a tensor when the program runs: its layout, and then a line for each row.

    A row holds the elements that share a first coordinate. Call it from one thread.

    Args:
        tensor: A tensor or a `TensorSSA`.
        verbose: Give each element a line, with its coordinate. Rows that are long, or of a run-time
            length, are always printed in that way.
    """
    if isinstance(tensor, TensorSSA):
        printf("{} {}", tensor.dtype, tensor.shape)
    else:
        printf(
            "{} o {}",
            getattr(check_tensor(tensor, "`tensor`").iterator, "type", tensor.iterator),
            tensor.layout,
        )
    print_elements(tensor, verbose=verbose)


def print_elements(tensor: Tensor | TensorSSA, *, verbose: bool = False) -> None:
    extents = product_each(modes(tensor.shape))
    rows, columns = product(extents[:1]), product(extents[1:])
    if verbose or type(columns) is not int or columns > _LONGEST_ROW:
        for_loop(
            Range(product(extents)),
            lambda i: printf("  {} = {}", idx2crd(i, tensor.shape), tensor[i]),
        )
    else:
        for_loop(
            Range(rows),
            lambda row: printf(
                " " + " {}" * columns, *(tensor[row + j * rows] for j in range(columns))
            ),
        )
