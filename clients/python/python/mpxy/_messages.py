"""Arrays, bytes and tokens as messages."""

from __future__ import annotations

import contextlib
from collections import deque
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from . import _dtypes, _native
from ._arrays import Array, bytes_of, check_writable, copy_fields, view_of, without_gaps
from ._errors import ProtocolError, TooLarge, Withdrawn
from ._layout import TOKEN_LABEL, Layout, Token
from ._waiting import Steps, finish

_MAX_TOKEN = 128 << 10


def start_send(peer: _native.Peer, data: object) -> _native.Pending:
    """Copies `data` only if it is contiguous in neither order."""
    if isinstance(data, Token):
        return peer.send(TOKEN_LABEL, bytes(data))
    if type(data) is bytes:
        return peer.send(b"", data)
    array, raw = view_of(data)
    array = without_gaps(array)
    if array.flags.f_contiguous and not array.flags.c_contiguous:
        return peer.send(Layout(array.dtype, array.shape, "F").label(), bytes_of(array.T))
    label = Layout(array.dtype, array.shape, raw=raw).label()
    return peer.send(label, bytes_of(np.ascontiguousarray(array)))


@dataclass(slots=True)
class _Receipt:
    """A message on its way into `landing`, which is the caller's array if `lent`."""

    pending: _native.Pending
    layout: Layout
    is_token: bool
    landing: Array | bytes
    lent: bool = False

    def value(self) -> Any:
        if not isinstance(self.landing, bytes):
            if self.layout.raw:
                return self.landing.tobytes()
            return self.landing.copy("K") if self.lent else self.landing
        try:
            return Token(self.landing) if self.is_token else self.landing
        except ValueError as error:
            raise ProtocolError(f"the peer sent a bad token: {error}") from None

    def fill(self, target: Array) -> None:
        source = self.landing
        if source is target:
            return
        if isinstance(source, bytes):
            source = np.frombuffer(source, np.uint8)
        if (source.ctypes.data, source.strides) != (target.ctypes.data, target.strides):
            copy_fields(target, source)


class Receiver:
    """The receiving side of one peer."""

    def __init__(self, peer: _native.Peer, max_bytes: int) -> None:
        self._peer = peer
        self._max_bytes = max_bytes
        # Those whose callers stopped waiting. The next calls take them over.
        self._unfinished: deque[_Receipt] = deque()

    def recv(self, out: object) -> Steps[Any]:
        """The next message, in `out` unless that is None."""
        place = None if out is None else view_of(out)
        if place is not None:
            check_writable(place[0])
        while True:
            with contextlib.suppress(Withdrawn):
                receipt = self._resume() or self._begin(place)
                if receipt is None:
                    yield self._peer.message_arrival()
                    continue
                try:
                    target = place and _fit(receipt.layout, receipt.is_token, place)
                    if not receipt.pending.done():
                        yield receipt.pending
                except BaseException:
                    self._unfinished.appendleft(receipt)
                    raise
                yield from finish(receipt.pending)
                if target is None:
                    return receipt.value()
                receipt.fill(target)
                return out

    def _resume(self) -> _Receipt | None:
        try:
            return self._unfinished.popleft()
        except IndexError:
            return None

    def _begin(self, place: tuple[Array, bool] | None) -> _Receipt | None:
        envelope = self._peer.peek()
        if envelope is None:
            return None
        number, label, nbytes = envelope
        is_token = label == TOKEN_LABEL
        try:
            layout = Layout.parse(b"" if is_token else label, nbytes)
        except ValueError as error:
            self._refuse(number, ProtocolError(f"a message has a bad header: {error}"))

        limit = _MAX_TOKEN if is_token else self._max_bytes
        if place is not None:
            target = _fit(layout, is_token, place)
            if _in_order(target, layout).flags.c_contiguous and not _dtypes.has_gaps(layout.dtype):
                pending = self._peer.receive(number, bytes_of(_in_order(target, layout)))
                return _Receipt(pending, layout, is_token, target, lent=True)
        elif nbytes > limit:
            why = f"a message of {nbytes} bytes exceeds the receiver's max_bytes of {limit}"
            self._refuse(number, TooLarge(why))

        if layout.raw:
            pending, data = self._peer.receive_bytes(number, nbytes)
            return _Receipt(pending, layout, is_token, data)
        try:
            array = np.empty(layout.shape, layout.dtype, layout.order)
        except ValueError as error:
            self._refuse(number, ProtocolError(f"a message has a bad header: {error}"))
        pending = self._peer.receive(number, bytes_of(_in_order(array, layout)))
        return _Receipt(pending, layout, is_token, array)

    def _refuse(self, number: int, error: Exception) -> NoReturn:
        self._peer.refuse(number, str(error)[:1000].encode(errors="replace").decode())
        raise error from None


def _fit(layout: Layout, is_token: bool, place: tuple[Array, bool]) -> Array:
    if is_token:
        raise ValueError("the next message is a token, which takes no out")
    return layout.fit(*place)


def _in_order(array: Array, layout: Layout) -> Array:
    """The view whose C order is the order of the message."""
    return array.T if layout.order == "F" else array
