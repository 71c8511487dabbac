"""From lists of indices to ranges of bytes."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._arrays import Array
from ._layout import Layout

Offsets = NDArray[np.uint64]


def _integers(values: ArrayLike, name: str) -> Array:
    array = np.asarray(values)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if array.size and array.min() < 0:
        raise IndexError(f"{name} holds {array.min()}, which is negative")
    return array.astype(np.uint64)


def _locate(indices: ArrayLike, layout: Layout, name: str) -> tuple[Offsets, tuple[int, ...]]:
    """The number of each block that `indices` picks, and the shape of one."""
    rows = _integers(indices, name)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or not 0 < rows.shape[1] <= len(layout.shape):
        raise IndexError(f"{name} must be a list of indices, or of tuples of them, into {layout}")
    numbers = np.zeros(len(rows), np.uint64)
    for axis, (column, length) in enumerate(zip(rows.T, layout.shape, strict=False)):
        if len(column) and int(column.max()) >= length:
            raise IndexError(f"{name} holds {column.max()}, and axis {axis} has only {length}")
        numbers = numbers * np.uint64(length) + column
    return numbers, layout.shape[rows.shape[1] :]


def _in_order(layout: Layout) -> tuple[Offsets, tuple[int, ...]]:
    return np.arange(layout.shape[0] if layout.shape else 0, dtype=np.uint64), layout.shape[1:]


def byte_ranges(
    array: Array,
    raw: bool,
    theirs: Layout,
    local: ArrayLike | None,
    remote: ArrayLike | None,
    ranges: ArrayLike | None,
) -> Offsets:
    """Rows of local offset, remote offset and length, in bytes."""
    if ranges is not None:
        if local is not None or remote is not None:
            raise TypeError("give either ranges, or local and remote")
        rows = _integers(ranges, "ranges")
        if rows.size and (rows.ndim != 2 or rows.shape[1] != 3):
            raise ValueError("ranges must be a list of (local offset, remote offset, length)")
        return rows
    if local is None and remote is None:
        theirs.fit(array, raw)
        return np.array([[0, 0, array.nbytes]], np.uint64)

    ours = Layout(array.dtype, array.shape)
    if remote is None and local is not None and theirs.shape[:1] != np.shape(local)[:1]:
        raise ValueError(f"without remote, the peer's {theirs} must have one row for each block")
    here, block = _in_order(ours) if local is None else _locate(local, ours, "local")
    there, their_block = _in_order(theirs) if remote is None else _locate(remote, theirs, "remote")
    if len(here) != len(there):
        raise ValueError(f"there are {len(here)} local blocks, and {len(there)} remote ones")
    if len(here) and (ours.dtype, block) != (theirs.dtype, their_block):
        mine, other = Layout(ours.dtype, block), Layout(theirs.dtype, their_block)
        raise ValueError(f"a local block is {mine}, and a remote one {other}")
    size = np.uint64(math.prod(block) * array.itemsize)
    return np.column_stack([here * size, there * size, np.full_like(here, size)])
