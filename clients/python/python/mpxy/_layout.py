"""What travels with an array's bytes, and the token of an exposed one."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from . import _dtypes, _native
from ._arrays import Array

TOKEN_LABEL = b"token"
_KEY_BYTES = 23
_MAX_AXES = 64


@dataclass(frozen=True, slots=True)
class Layout:
    """How to read some bytes. Where they are `raw`, it only counts them."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    order: Literal["C", "F"] = "C"
    raw: bool = False

    @property
    def nbytes(self) -> int:
        """The size of the whole."""
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.nbytes} bytes" if self.raw else f"{self.dtype} of shape {self.shape}"

    def label(self) -> bytes:
        """Empty for raw bytes, else JSON."""
        if self.raw:
            return b""
        if self.dtype.itemsize == 0:
            raise TypeError(f"{self.dtype} has elements of no size")
        return json.dumps([_dtypes.encode(self.dtype), self.shape, self.order]).encode()

    @classmethod
    def parse(cls, label: bytes, nbytes: int) -> Layout:
        """Reads a peer's label. Raises ValueError unless it describes exactly `nbytes`."""
        if not label:
            return cls(np.dtype(np.uint8), (nbytes,), raw=True)
        try:
            encoded, shape, order = json.loads(label)
            layout = cls(_dtypes.decode(encoded), tuple(shape), order)
        except (TypeError, OverflowError, RecursionError) as error:
            raise ValueError(str(error)) from None
        # NumPy would widen an element of no size, and add the axes of a subarray.
        if layout.dtype.itemsize == 0 or layout.dtype.shape or order not in ("C", "F"):
            raise ValueError("no array has this dtype or order")
        if len(layout.shape) > _MAX_AXES or not all(type(n) is int and n >= 0 for n in shape):
            raise ValueError("no array has this shape")
        if layout.nbytes != nbytes:
            raise ValueError(f"the dtype and shape do not make {nbytes} bytes")
        return layout

    def fit(self, array: Array, raw: bool) -> Array:
        """`array` with this dtype and shape, in place. Raw bytes on either side fit by size."""
        if array.dtype == self.dtype and array.shape == self.shape:
            return array
        if (raw or self.raw) and array.nbytes == self.nbytes and array.flags.c_contiguous:
            return np.ndarray(self.shape, self.dtype, array.reshape(-1).view(np.uint8))
        ours = Layout(array.dtype, array.shape, raw=raw)
        raise ValueError(f"the peer's {self} does not fit {ours}")


class Token:
    """Names an array that a peer has exposed. Any peer of its owner that holds it has the access.

    Send it with `Peer.send`, or by any other way as `bytes(token)`.
    """

    def __init__(self, data: bytes) -> None:
        """Reads what `bytes(token)` gave. Raises ValueError for anything else."""
        self._data = bytes(memoryview(data))
        self._key = self._data[:_KEY_BYTES]
        nbytes, self._writable = _native.read_token(self._key)
        self._layout = Layout.parse(self._data[_KEY_BYTES:], nbytes)
        self._exposure: Any = None

    def __bytes__(self) -> bytes:
        return self._data

    def __reduce__(self) -> tuple[type[Token], tuple[bytes]]:
        return Token, (self._data,)

    def __repr__(self) -> str:
        return f"<mpxy.Token for {self._layout}{'' if self._writable else ', read-only'}>"

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of the array."""
        return self._layout.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""
        return self._layout.shape

    @property
    def nbytes(self) -> int:
        """The size of the array."""
        return self._layout.nbytes

    @property
    def writable(self) -> bool:
        """Whether peers may write the array as well as read it."""
        return self._writable
