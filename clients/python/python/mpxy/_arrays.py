"""Seeing buffers and tensors as NumPy arrays, without a copy."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, SupportsIndex, TypeAlias

import numpy as np
from numpy.typing import NDArray

from . import _dtypes, _native

if TYPE_CHECKING:
    from typing_extensions import Buffer


class SupportsDLPack(Protocol):
    """A tensor of PyTorch, or of any library that has DLPack."""

    def __dlpack__(self) -> object: ...


Array: TypeAlias = NDArray[Any]
Data: TypeAlias = "Array | np.generic | Buffer | SupportsDLPack"

# The CPU, and the pinned host memory of CUDA and ROCm.
_HOST_DEVICES = (1, 3, 11)
_ELEMENTS = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 5: "complex{}", 6: "bool"}
_FLOAT8 = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
_ELEMENTS |= {code: f"float8_{name}" for code, name in enumerate(_FLOAT8, 7)}


def view_of(data: object) -> tuple[Array, bool]:
    """An array over the same memory, and whether `data` is mere bytes with no dtype or shape."""
    if isinstance(data, np.ndarray | np.generic):
        masked = sys.modules.get("numpy.ma")
        if masked is not None and isinstance(data, masked.MaskedArray):
            raise TypeError("a masked array would lose its mask: pass its data and mask apart")
        array = np.asarray(data)
        if array.dtype.hasobject:
            raise TypeError(f"{array.dtype} is not plain data, and mpxy pickles nothing")
        return array, False
    try:
        buffer = memoryview(data)  # type: ignore[arg-type]
    except (TypeError, BufferError):
        if hasattr(data, "__dlpack__"):
            return _from_dlpack(data), False
        kind = type(data).__name__
        raise TypeError(f"expected an array, a tensor or a buffer, not {kind}") from None
    return view_of(np.asarray(buffer))[0], buffer.ndim == 1 and buffer.format == "B"


class _Lender:
    """What NumPy keeps as the base of an array over a tensor."""

    def __init__(self, tensor: _native.Tensor, itemsize: int, storage: object) -> None:
        self.held = tensor, storage
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.address, tensor.read_only),
            "typestr": f"|V{itemsize}",
            "shape": tuple(tensor.shape),
            "strides": tuple(s * itemsize for s in tensor.strides) if tensor.strides else None,
        }


def _from_dlpack(source: Any) -> Array:
    torch = sys.modules.get("torch")
    is_torch = torch is not None and isinstance(source, torch.Tensor)
    if is_torch and source.is_neg():
        raise ValueError("DLPack would lose this tensor's sign: call resolve_neg() first")
    try:
        capsule = source.__dlpack__(max_version=(1, 1))
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = source.__dlpack__()
    tensor = _native.Tensor(capsule)
    if tensor.device not in _HOST_DEVICES:
        raise ValueError("the tensor is not in the CPU's memory: copy it there first")
    code, bits, lanes = tensor.element
    dtype = _dtypes.named(_ELEMENTS[code].format(bits)) if code in _ELEMENTS else None
    if dtype is None or lanes != 1 or dtype.itemsize * 8 != bits:
        raise TypeError(f"DLPack type {code}, with {lanes} × {bits} bits, has no NumPy dtype")
    if 0 in tensor.shape:
        return np.empty(tensor.shape, dtype)
    storage = None
    if torch is not None and is_torch:
        # DLPack holds the tensor, whose storage set_() could swap and resize_() could free. An
        # array over the storage holds it, and forbids resizing.
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(source.untyped_storage())
        storage = whole.numpy()
    return np.asarray(_Lender(tensor, dtype.itemsize, storage)).view(dtype)


def bytes_of(array: Array) -> NDArray[np.uint8]:
    """The bytes of an array in C order, in place."""
    if not array.flags.c_contiguous:
        raise ValueError("the array must be contiguous, in C order")
    return array.reshape(-1).view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def check_writable(array: Array) -> None:
    """Raises ValueError if data cannot land in it."""
    if not array.flags.writeable:
        raise ValueError("the array is read-only")


def without_gaps(array: Array) -> Array:
    """Zeroes what lies between fields, which in `a[["x"]]` is the fields that were left out."""
    if not _dtypes.has_gaps(array.dtype):
        return array
    clean = np.zeros(array.shape, array.dtype)
    copy_fields(clean, array)
    return clean


def copy_fields(to: Array, source: Array) -> None:
    """Copies the values, and leaves the bytes between fields alone."""
    if to.dtype.names is None:
        to[...] = source
    for name in to.dtype.names or ():
        copy_fields(to[name], source[name])


def empty(shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any = float) -> Array:
    """A zeroed array in shared memory, which is not copied on its way to or from a peer.

    `dtype` is NumPy's, PyTorch's, or a name such as "bfloat16". Views, slices and tensors made from
    the array are shared too. It needs no daemon yet, and holds one file descriptor. After `fork`,
    parent and child see each other's changes.
    """
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    element = _dtypes.named(dtype) if isinstance(dtype, str) else np.dtype(dtype)
    _dtypes.encode(element)
    if element.itemsize == 0:
        raise TypeError(f"{element} needs a size")
    axes = tuple(map(operator.index, shape if np.iterable(shape) else (shape,)))
    size = math.prod(axes) * element.itemsize
    if min(axes, default=0) < 0 or size > sys.maxsize:
        raise ValueError(f"there is no array of shape {axes}")
    return np.ndarray(axes, element, memoryview(_native.Allocation(size)))
