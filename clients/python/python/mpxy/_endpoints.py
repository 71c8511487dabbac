"""This process's attachments: one to each daemon, for as long as something uses it."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from typing import TypeAlias

from ._native import Endpoint

Socket: TypeAlias = str | os.PathLike[str] | None

_lock = threading.Lock()
_endpoints: weakref.WeakValueDictionary[str | None, Endpoint] = weakref.WeakValueDictionary()


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()
    _endpoints.clear()


os.register_at_fork(after_in_child=_start_afresh)


def _alive(key: str | None) -> Endpoint | None:
    endpoint = _endpoints.get(key)
    return endpoint if endpoint is not None and endpoint.is_alive() else None


def attach(socket: Socket) -> Endpoint:
    """May block. Tokens work only within one attachment, so all names of a socket share it."""
    path = os.fspath(socket) if socket is not None else os.environ.get("MPXYD_SOCKET") or None
    key = path and os.path.realpath(path)
    if endpoint := _alive(key):
        return endpoint
    script = os.path.basename(sys.argv[0]) if sys.argv else ""
    name = f"python {script}".strip().encode(errors="replace").decode()
    endpoint = Endpoint(path, name)
    found = os.path.realpath(endpoint.socket)
    with _lock:
        endpoint = _endpoints[key] = _endpoints[found] = _alive(found) or endpoint
    return endpoint
