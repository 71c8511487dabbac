"""The same calls for asyncio. They are documented on their namesakes in `mpxy`.

    async with mpxy.aio.listen(5000) as listener, listener.accept() as peer:
        array = await peer.recv()

Cancelling a call has the effect of its timeout.
"""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator, Coroutine, Generator
from typing import Any, Generic, Self, TypeVar, overload

from numpy.typing import ArrayLike

from ._arrays import Data
from ._base import MAX_BYTES, BaseExposure, BaseListener, BasePeer, BaseTransfer
from ._blocking import UNWINDING_SECONDS, Out
from ._endpoints import Socket
from ._errors import Timeout
from ._layout import Token
from ._waiting import run_async, seconds

__all__ = ["Exposure", "Listener", "Peer", "Transfer", "connect", "expose", "listen"]

_Opened = TypeVar("_Opened", "Peer", "Listener", "Exposure")


class _Opening(Coroutine[Any, Any, _Opened], Generic[_Opened]):
    """A coroutine that `async with` takes too."""

    def __init__(self, coroutine: Coroutine[Any, Any, _Opened]) -> None:
        self._coroutine: Coroutine[Any, Any, _Opened] = coroutine

    def __await__(self) -> Generator[Any, None, _Opened]:
        return self._coroutine.__await__()

    def send(self, value: Any, /) -> Any:
        return self._coroutine.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._coroutine.throw(*exception)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> _Opened:
        self._opened: _Opened = await self._coroutine
        return self._opened

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        await self._opened.__aexit__(kind)


class Transfer(BaseTransfer):
    """A transfer under way. Await it, or its `wait`."""

    async def wait(self, timeout: float | None = None) -> None:
        """See `mpxy.Transfer.wait`."""
        await run_async(self._wait(), timeout, "the transfer")

    def __await__(self) -> Generator[Any, None, None]:
        return self.wait().__await__()


class Peer(BasePeer):
    """See `mpxy.Peer`. Tasks may share it."""

    async def send(self, data: Data | Token, timeout: float | None = None) -> None:
        """See `mpxy.Peer.send`."""
        await run_async(self._send(data), timeout, "the peer to take the message")

    def start_send(self, data: Data | Token) -> Transfer:
        """See `mpxy.Peer.start_send`."""
        return Transfer(self, self._track(self._start_send(data)))

    @overload
    async def recv(self, out: None = None, timeout: float | None = None) -> Any: ...
    @overload
    async def recv(self, out: Out, timeout: float | None = None) -> Out: ...
    async def recv(self, out: object = None, timeout: float | None = None) -> Any:
        """See `mpxy.Peer.recv`."""
        return await run_async(self._receiver.recv(out), timeout, "a message")

    async def __aiter__(self) -> AsyncIterator[Any]:
        while message := await run_async(self._next(), None, "a message"):
            yield message[0]

    def write(
        self,
        array: Data,
        token: Token,
        *,
        local: ArrayLike | None = None,
        remote: ArrayLike | None = None,
        ranges: ArrayLike | None = None,
        notice: bytes | None = None,
    ) -> Transfer:
        """See `mpxy.Peer.write`. It starts at once."""
        return Transfer(self, self._access(True, array, token, (local, remote, ranges), notice))

    def read(
        self,
        array: Data,
        token: Token,
        *,
        local: ArrayLike | None = None,
        remote: ArrayLike | None = None,
        ranges: ArrayLike | None = None,
        notice: bytes | None = None,
    ) -> Transfer:
        """See `mpxy.Peer.read`. It starts at once."""
        return Transfer(self, self._access(False, array, token, (local, remote, ranges), notice))

    async def recv_notice(self, timeout: float | None = None) -> bytes:
        """See `mpxy.Peer.recv_notice`."""
        return await run_async(self._notice(), timeout, "a notice")

    async def close(self, timeout: float | None = None) -> None:
        """See `mpxy.Peer.close`."""
        await run_async(self._close(), timeout, "the transfers to finish")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            await self.close()
            return
        self.abort()
        # A coroutine that is being closed cannot await.
        if not issubclass(kind, GeneratorExit):
            with contextlib.suppress(Timeout):
                await self.close(UNWINDING_SECONDS)


class Listener(BaseListener):
    """See `mpxy.Listener`."""

    def accept(self, timeout: float | None = None) -> _Opening[Peer]:
        """The next peer, for `await` or `async with`."""

        async def accept() -> Peer:
            return Peer(*await run_async(self._accept(), timeout, "a peer"))

        return _Opening(accept())

    async def close(self, timeout: float | None = None) -> None:
        """See `mpxy.Listener.close`."""
        await run_async(self._close(), timeout, "the daemon")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(Timeout):
            await self.close(None if kind is None else UNWINDING_SECONDS)


class Exposure(BaseExposure):
    """See `mpxy.Exposure`."""

    async def close(self, timeout: float | None = None) -> None:
        """See `mpxy.Exposure.close`."""
        await run_async(self._close(), timeout, "the daemon")

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(Timeout):
            await self.close(None if kind is None else UNWINDING_SECONDS)


def connect(
    host: str,
    service: int,
    *,
    peer_user: str | None = None,
    max_bytes: int = MAX_BYTES,
    socket: Socket = None,
    timeout: float | None = 10,
) -> _Opening[Peer]:
    """See `mpxy.connect`. For `await` or `async with`."""
    steps = Peer._connect(host, service, peer_user, max_bytes, socket, seconds(timeout))
    return _Opening(run_async(steps, timeout, f"a connection to {host}"))


def listen(
    service: int,
    *,
    peer_user: str | None = None,
    max_bytes: int = MAX_BYTES,
    socket: Socket = None,
    timeout: float | None = None,
) -> _Opening[Listener]:
    """See `mpxy.listen`. For `await` or `async with`."""
    steps = Listener._listen(service, peer_user, max_bytes, socket)
    return _Opening(run_async(steps, timeout, "the daemon"))


def expose(
    array: Data, *, writable: bool = True, socket: Socket = None, timeout: float | None = None
) -> _Opening[Exposure]:
    """See `mpxy.expose`. For `await` or `async with`."""
    return _Opening(run_async(Exposure._expose(array, writable, socket), timeout, "the daemon"))
