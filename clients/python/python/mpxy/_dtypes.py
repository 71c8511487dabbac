"""Element types as JSON, which can name plain data and nothing else."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

_PLAIN = re.compile(r"[<>|][biufcmMSUV]\d{1,10}(\[\w{1,16}\])?", re.ASCII)
_MACHINE_LEARNING = re.compile(r"bfloat16|float[468]_e\w+|u?int[124]", re.ASCII)


def named(name: str) -> np.dtype[Any]:
    """The dtype of this name, in NumPy or in ml_dtypes."""
    if not _MACHINE_LEARNING.fullmatch(name):
        return np.dtype(name)
    import ml_dtypes  # Slow to load, and seldom needed.

    if not hasattr(ml_dtypes, name):
        raise TypeError(f"this version of ml_dtypes has no {name}")
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def encode(dtype: np.dtype[Any]) -> object:
    """Raises TypeError unless the elements are plain bytes."""
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        return [encode(base), shape]
    if dtype.names is not None and dtype.fields is not None:
        # Each has its name, its dtype, its offset and perhaps a title.
        fields = [[name, encode(dtype[name]), *dtype.fields[name][1:]] for name in dtype.names]
        return {"itemsize": dtype.itemsize, "fields": fields}
    if dtype.type.__module__ == "numpy" and _PLAIN.fullmatch(dtype.str):
        return dtype.str
    if _MACHINE_LEARNING.fullmatch(dtype.name) and dtype.isnative:
        return dtype.name
    raise TypeError(f"{dtype} is not plain data, and mpxy pickles nothing")


def decode(value: object) -> np.dtype[Any]:
    """Raises ValueError, TypeError or OverflowError for what `encode` never gives."""
    match value:
        case str() if _PLAIN.fullmatch(value) or _MACHINE_LEARNING.fullmatch(value):
            return named(value)
        case [base, list(shape)]:
            return np.dtype((decode(base), tuple(shape)))
        case {"itemsize": int(itemsize), "fields": list(fields)}:
            return np.dtype(
                {
                    "names": [name for name, *_ in fields],
                    "formats": [decode(kind) for _, kind, *_ in fields],
                    "offsets": [offset for _, _, offset, *_ in fields],
                    "titles": [title[0] if title else None for _, _, _, *title in fields],
                    "itemsize": itemsize,
                }
            )
    raise ValueError("the dtype is not one of plain data")


def has_gaps(dtype: np.dtype[Any]) -> bool:
    """Whether an element has bytes that belong to no field."""
    dtype = dtype.base
    if dtype.names is None:
        return False
    fields = [dtype[name] for name in dtype.names]
    return sum(field.itemsize for field in fields) != dtype.itemsize or any(map(has_gaps, fields))
