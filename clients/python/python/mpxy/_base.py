"""What the blocking and the asyncio classes have in common: all but the waiting."""

from __future__ import annotations

import atexit
import contextlib
import functools
import operator
import sys
import time
import weakref
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from . import _messages, _native
from ._arrays import Data, bytes_of, check_writable, view_of
from ._blocks import byte_ranges
from ._endpoints import Socket, attach
from ._errors import Closed, Error, Forked
from ._layout import Layout, Token
from ._waiting import Steps, finish, in_thread, run

MAX_BYTES = 4 << 30
"""The default for the largest message that `recv` allocates for."""

_EXIT_SECONDS = 5


def _service(service: int) -> int:
    if not 0 < operator.index(service) < 1 << 16:
        raise ValueError(f"the service must be from 1 to 65535, not {service}")
    return service


def _limit(max_bytes: int) -> int:
    if not 0 <= operator.index(max_bytes) <= sys.maxsize:
        raise ValueError(f"max_bytes must be from 0 to {sys.maxsize}, not {max_bytes}")
    return max_bytes


def _unless_forked(pending: _native.Pending) -> Steps[None]:
    """Closing is harmless in a forked child."""
    with contextlib.suppress(Forked):
        yield from finish(pending)


class BaseTransfer:
    """A transfer under way. It goes on, and keeps its array alive, whatever becomes of this."""

    def __init__(self, peer: BasePeer, pending: _native.Pending) -> None:
        self._peer = peer
        self._pending = pending

    def done(self) -> bool:
        """Whether it has ended, well or not. `wait` then returns or raises at once."""
        return self._pending.done()

    def _wait(self) -> Steps[None]:
        if not self._pending.done():
            yield self._pending
        self._peer._unseen.pop(self._pending, None)
        self._pending.result()


class BasePeer:
    """A connection to another process."""

    name: str
    """The peer's daemon, as logs name it."""
    user: str | None
    """The peer's user, if its daemon vouches for one."""

    def __init__(self, endpoint: _native.Endpoint, peer: _native.Peer, max_bytes: int) -> None:
        self._endpoint = endpoint
        self._native = peer
        self._receiver = _messages.Receiver(peer, max_bytes)
        # Transfers whose outcome nobody has looked at, oldest first.
        self._unseen: dict[_native.Pending, None] = {}
        self._prune_at = 64
        self._exposures: list[BaseExposure] = []
        self.name, self.user = peer.identity()
        _peers[self] = None

    def __repr__(self) -> str:
        return f"<mpxy peer {self.user!r} at {self.name}>"

    def abort(self) -> None:
        """Ends the connection at once. What is under way fails, at both ends."""
        self._native.abort()
        self._unseen.clear()
        self._exposures.clear()

    @classmethod
    def _connect(
        cls,
        host: str,
        service: int,
        peer_user: str | None,
        max_bytes: int,
        socket: Socket,
        seconds: float,
    ) -> Steps[Self]:
        service, max_bytes, began = _service(service), _limit(max_bytes), time.monotonic()

        def start() -> tuple[_native.Endpoint, _native.Peer]:
            endpoint = attach(socket)
            # The daemon gives up a little before we do, since it can say why.
            left = max(0.001, seconds * 0.9 - (time.monotonic() - began))
            return endpoint, endpoint.connect(host, service, peer_user, left)

        endpoint, peer = yield from in_thread(start)
        try:
            yield from finish(peer.established())
        except BaseException:
            peer.abort()
            raise
        return cls(endpoint, peer, max_bytes)

    def _track(self, pending: _native.Pending) -> _native.Pending:
        if len(self._unseen) >= self._prune_at:
            for old in [old for old in list(self._unseen) if old.done()]:
                with contextlib.suppress(Error, ValueError):
                    old.result()
                    self._unseen.pop(old, None)
            self._prune_at = 64 + 2 * len(self._unseen)
        self._unseen[pending] = None
        return pending

    def _start_send(self, data: Data | Token) -> _native.Pending:
        if isinstance(data, Token) and data._exposure not in (None, *self._exposures):
            # So that `peer.send(expose(array).token)` does not hand over a dead token.
            self._exposures = [e for e in self._exposures if not e.closed] + [data._exposure]
        return _messages.start_send(self._native, data)

    def _send(self, data: Data | Token) -> Steps[None]:
        pending = self._start_send(data)
        try:
            yield from finish(pending)
        finally:
            if not pending.done():
                self._native.withdraw(pending)

    def _access(
        self,
        writing: bool,
        data: Data,
        token: Token,
        where: tuple[ArrayLike | None, ArrayLike | None, ArrayLike | None],
        notice: bytes | None,
    ) -> _native.Pending:
        if not isinstance(token, Token):
            raise TypeError(f"expected a Token, not {type(token).__name__}")
        array, raw = view_of(data)
        if not writing:
            check_writable(array)
        elif not array.flags.c_contiguous:
            array = np.ascontiguousarray(array)
        blocks = byte_ranges(array, raw, token._layout, *where).reshape(-1)
        start = self._native.write if writing else self._native.read
        return self._track(start(bytes_of(array), token._key, blocks, notice))

    def _notice(self) -> Steps[bytes]:
        while (notice := self._native.take_notice()) is None:
            yield self._native.notice_arrival()
        return notice

    def _next(self) -> Steps[tuple[Any] | None]:
        """For iteration: None once the connection is closed in order."""
        try:
            return ((yield from self._receiver.recv(None)),)
        except Closed:
            return None

    def _close(self) -> Steps[None]:
        try:
            yield from _unless_forked(self._native.close())
        except BaseException:
            self.abort()
            raise
        unseen, self._unseen = self._unseen, {}
        self._exposures.clear()
        for pending in unseen:
            yield from _unless_forked(pending)


_peers: weakref.WeakKeyDictionary[BasePeer, None] = weakref.WeakKeyDictionary()


@atexit.register
def _close_all() -> None:
    """Lets transfers finish at a normal exit. After an uncaught exception, peers see a failure."""
    peers = list(_peers)
    if hasattr(sys, "last_value") and not hasattr(sys, "ps1"):
        for peer in peers:
            peer.abort()
    deadline = time.monotonic() + _EXIT_SECONDS
    for peer in peers:
        peer._native.close()
    for peer in peers:
        try:
            run(peer._close(), max(0.0, deadline - time.monotonic()), "the transfers to finish")
        except Error as error:
            print(f"mpxy: {peer!r} was left open, and did not end well: {error}", file=sys.stderr)


class BaseListener:
    """Takes the connections to one service."""

    address: str
    """What peers give to `connect` as the host: the daemon's `HOST:PORT`."""

    def __init__(
        self, endpoint: _native.Endpoint, listener: _native.Listener, max_bytes: int
    ) -> None:
        self._endpoint = endpoint
        self._native = listener
        self._max_bytes = max_bytes
        self.address = endpoint.address

    @classmethod
    def _listen(
        cls, service: int, peer_user: str | None, max_bytes: int, socket: Socket
    ) -> Steps[Self]:
        service, max_bytes = _service(service), _limit(max_bytes)

        def start() -> tuple[_native.Endpoint, _native.Listener]:
            endpoint = attach(socket)
            return endpoint, endpoint.listen(service, peer_user)

        return cls(*(yield from in_thread(start)), max_bytes)

    def _accept(self) -> Steps[tuple[_native.Endpoint, _native.Peer, int]]:
        while (peer := self._native.try_accept()) is None:
            yield self._native.arrival()
        return self._endpoint, peer, self._max_bytes

    def _close(self) -> Steps[None]:
        return _unless_forked(self._native.close())


class Registration:
    """Keeps an array registered with the daemon between transfers. See `register`."""

    def __init__(self, data: Data) -> None:
        self._native: _native.Registration | None = _native.Registration(bytes_of(view_of(data)[0]))

    def close(self) -> None:
        """Lets go of the array, as soon as no transfer uses it."""
        self._native = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def register(array: Data) -> Registration:
    """Speeds up repeated transfers from or into an ordinary array, or any part of it.

    Otherwise each transfer registers its whole array anew. It lasts until it is closed or dropped.
    Exposed arrays and those from `empty` do not need it.
    """
    return Registration(array)


class BaseExposure:
    """An array that peers can reach."""

    def __init__(self, data: Data, writable: bool, socket: Socket) -> None:
        array, raw = view_of(data)
        if writable and not array.flags.writeable:
            raise ValueError("the array is read-only: expose it with writable=False")
        label = Layout(array.dtype, array.shape, raw=raw).label()
        self._registration = Registration(array)
        self._endpoint = attach(socket)
        self._native = self._endpoint.expose(bytes_of(array), writable)
        self._token = self._native.token() + label

    @property
    def token(self) -> Token:
        """What to hand to a peer."""
        token = Token(self._token)
        token._exposure = self
        return token

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._registration._native is None

    @classmethod
    def _expose(cls, data: Data, writable: bool, socket: Socket) -> Steps[Self]:
        return in_thread(functools.partial(cls, data, bool(writable), socket))

    def _close(self) -> Steps[None]:
        self._registration.close()
        return _unless_forked(self._native.revoke())
