"""Arrays between processes and hosts, through mpxyd.

    with mpxy.listen(5000) as listener, listener.accept() as peer:
        array = peer.recv()

    with mpxy.connect("192.0.2.2", 5000) as peer:
        peer.send(array)

`expose`, `Peer.read` and `Peer.write` move blocks with no call on the owner's side, `empty` gives
arrays that are not copied on the way, and `mpxy.aio` has the same calls for asyncio.
"""

from . import aio
from ._arrays import empty
from ._base import MAX_BYTES, Registration, register
from ._blocking import Exposure, Listener, Peer, Transfer, connect, expose, listen
from ._errors import (
    Closed,
    ConnectionLost,
    Error,
    Forked,
    NoDaemon,
    ProtocolError,
    Refused,
    Timeout,
    TooLarge,
)
from ._layout import Token

__all__ = [
    "MAX_BYTES",
    "Closed",
    "ConnectionLost",
    "Error",
    "Exposure",
    "Forked",
    "Listener",
    "NoDaemon",
    "Peer",
    "ProtocolError",
    "Refused",
    "Registration",
    "Timeout",
    "Token",
    "TooLarge",
    "Transfer",
    "aio",
    "connect",
    "empty",
    "expose",
    "listen",
    "register",
]

# Tracebacks and help() then show the names that programs use.
for _name in __all__:
    if callable(globals()[_name]):
        globals()[_name].__module__ = __name__
