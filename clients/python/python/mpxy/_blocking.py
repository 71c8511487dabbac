"""The calls that block. Each wait releases the GIL, takes a timeout and ends on Ctrl-C."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Self, TypeVar, overload

from numpy.typing import ArrayLike

from ._arrays import Data
from ._base import MAX_BYTES, BaseExposure, BaseListener, BasePeer, BaseTransfer
from ._endpoints import Socket
from ._errors import Timeout
from ._layout import Token
from ._waiting import run, seconds

Out = TypeVar("Out", bound=Data)

UNWINDING_SECONDS = 1
"""How long an exception that leaves a `with` block waits for the daemon."""


class Transfer(BaseTransfer):
    """A transfer under way. It goes on, and keeps its array alive, whatever becomes of this."""

    def wait(self, timeout: float | None = None) -> None:
        """Returns once all data is at its target, or raises the cause of the failure.

        After a timeout or Ctrl-C the transfer goes on, and can be waited for again.
        """
        run(self._wait(), timeout, "the transfer")


class Peer(BasePeer):
    """A connection to another process, from `connect` or `Listener.accept`.

    Threads may share it. Iterating gives its messages until the peer closes. A `with` block closes
    it, or aborts it if an exception leaves the block.
    """

    def send(self, data: Data | Token, timeout: float | None = None) -> None:
        """Sends an array, a tensor, bytes or a token, and returns once the peer's process has it.

        Above 128 KiB, that is when the peer receives it. After a timeout or Ctrl-C the message is
        taken back, even half way, unless the peer has it already or it is a copy that has left.
        """
        run(self._send(data), timeout, "the peer to take the message")

    def start_send(self, data: Data | Token) -> Transfer:
        """The same without waiting. Leave the array unchanged until the transfer ends."""
        return Transfer(self, self._track(self._start_send(data)))

    @overload
    def recv(self, out: None = None, timeout: float | None = None) -> Any: ...
    @overload
    def recv(self, out: Out, timeout: float | None = None) -> Out: ...
    def recv(self, out: object = None, timeout: float | None = None) -> Any:
        """The next message: a NumPy array, bytes or a Token. Raises Closed after the last.

        `out` is filled and returned instead. It needs the message's dtype and shape, or only its
        size if either is mere bytes; otherwise ValueError is raised, and the message stays.

        A timeout or Ctrl-C loses nothing: the next call gets the message. If that had begun to
        arrive, it goes on landing in `out` until then.
        """
        return run(self._receiver.recv(out), timeout, "a message")

    def __iter__(self) -> Iterator[Any]:
        while message := run(self._next(), None, "a message"):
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
        """Starts writing into the array that the peer has exposed, with no call on its side.

        It does `theirs[r] = array[l]` for each pair from `local` and `remote`. These list indices
        into the first axis, or tuples into the first axes. One that is left out means every row in
        order. Or `ranges` lists (local offset, remote offset, length) in bytes. With none of the
        three, the whole array moves. The peer gets `notice` once all has landed.
        """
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
        """As `write`, but `array[l] = theirs[r]`. The peer gets `notice` once all has been read."""
        return Transfer(self, self._access(False, array, token, (local, remote, ranges), notice))

    def recv_notice(self, timeout: float | None = None) -> bytes:
        """The next notice of the peer's reads and writes."""
        return run(self._notice(), timeout, "a notice")

    def close(self, timeout: float | None = None) -> None:
        """Lets this side's transfers finish, and disconnects. A timeout or Ctrl-C aborts them.

        Raises the error of a failed transfer that nobody has waited for.
        """
        run(self._close(), timeout, "the transfers to finish")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None or issubclass(kind, GeneratorExit):
            self.close()
            return
        self.abort()
        with contextlib.suppress(Timeout):
            self.close(UNWINDING_SECONDS)


class Listener(BaseListener):
    """Takes the connections to one service. As with a socket, they are made before `accept`."""

    def accept(self, timeout: float | None = None) -> Peer:
        """The next peer."""
        return Peer(*run(self._accept(), timeout, "a peer"))

    def close(self, timeout: float | None = None) -> None:
        """Frees the service. Peers that were accepted stay connected."""
        run(self._close(), timeout, "the daemon")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(Timeout):
            self.close(None if kind is None else UNWINDING_SECONDS)


class Exposure(BaseExposure):
    """An array that peers can reach, from `expose`.

    Unless it is closed, it lasts as long as this, its token, or a connection that the token was
    sent on.
    """

    def close(self, timeout: float | None = None) -> None:
        """Once this returns, no peer touches the array. One that tries loses its connection."""
        run(self._close(), timeout, "the daemon")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with contextlib.suppress(Timeout):
            self.close(None if kind is None else UNWINDING_SECONDS)


def connect(
    host: str,
    service: int,
    *,
    peer_user: str | None = None,
    max_bytes: int = MAX_BYTES,
    socket: Socket = None,
    timeout: float | None = 10,
) -> Peer:
    """Connects to whoever listens on `service` behind the daemon at `host`, as HOST[:PORT].

    `peer_user` is the user that the peer must be: our own by default, a name, or "any".
    `max_bytes` is the largest message that `recv` allocates for. `socket` is our daemon's; the
    default is $MPXYD_SOCKET, then the user's own daemon, then the system's.
    """
    steps = Peer._connect(host, service, peer_user, max_bytes, socket, seconds(timeout))
    return run(steps, timeout, f"a connection to {host}")


def listen(
    service: int,
    *,
    peer_user: str | None = None,
    max_bytes: int = MAX_BYTES,
    socket: Socket = None,
    timeout: float | None = None,
) -> Listener:
    """Listens on `service`, a number of the daemon's and not a TCP port. The rest is as in `connect`."""
    return run(Listener._listen(service, peer_user, max_bytes, socket), timeout, "the daemon")


def expose(
    array: Data, *, writable: bool = True, socket: Socket = None, timeout: float | None = None
) -> Exposure:
    """Lets peers that are given its token read a C-contiguous array, and write it if `writable`."""
    return run(Exposure._expose(array, writable, socket), timeout, "the daemon")
