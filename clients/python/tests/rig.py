"""Real daemons on this host, and other helpers of the tests."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import mpxy

PATIENCE = float(os.environ.get("MPXYD_TEST_PATIENCE", "90"))
FABRIC = os.environ.get("MPXYD_TEST_FABRIC", "tcp")
IP = os.environ.get("MPXYD_TEST_IP", "127.0.0.1")
ROOT = Path(__file__).resolve().parents[3]
MPXYD = ROOT / os.environ.get("MPXYD_BIN_DIR", "target/release") / "mpxyd"
LONG = (128 << 10) + 1
"""The shortest message that waits for its receiver."""

Pair = tuple[mpxy.Peer, mpxy.Peer]
services = itertools.count(100)


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def noise(*shape: int, shared: bool = False, seed: int = 0) -> NDArray[np.uint8]:
    array = blank(*shape, shared=shared)
    data = np.random.default_rng(seed).bytes(array.size) if array.size else b""
    array[...] = np.frombuffer(data, np.uint8).reshape(shape)
    return array


def blank(*shape: int, shared: bool = False) -> NDArray[np.uint8]:
    return mpxy.empty(shape, np.uint8) if shared else np.zeros(shape, np.uint8)


class Daemon:
    def __init__(self, folder: Path, *settings: str) -> None:
        self.socket = folder / "mpxyd.sock"
        folder.mkdir(exist_ok=True)
        (folder / "empty.conf").touch()
        command = [str(MPXYD), "-P", "-O", str(folder / "empty.conf")]
        ours = (
            f"socket_path={self.socket}",
            f"listen={IP}:0",
            f"fabric={FABRIC}",
            "mcm_affinity=0",
        )
        for setting in (*ours, "allow_unauthenticated=1", "log_file=stderr", *settings):
            command += ["--set", setting]
        self.process = subprocess.Popen(command)
        until(lambda: self.process.poll() is not None or self.status())
        self.address: str = self.status()["listen"]

    def status(self) -> Any:
        command = [str(MPXYD), "status", "--json", "--socket", str(self.socket)]
        done = subprocess.run(command, capture_output=True, check=False, timeout=PATIENCE)
        return json.loads(done.stdout) if done.returncode == 0 else None

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Daemon:  # noqa: PYI034
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def connected(near: Daemon, far: Daemon, **options: Any) -> Iterator[Pair]:
    service = next(services)
    with mpxy.listen(service, socket=far.socket, **options) as listener:
        active = mpxy.connect(far.address, service, socket=near.socket, timeout=PATIENCE)
        passive = listener.accept(PATIENCE)
    try:
        yield active, passive
    finally:
        active.abort()
        passive.abort()


@contextlib.contextmanager
def program(daemon: Daemon, source: str, *args: object) -> Iterator[subprocess.Popen[str]]:
    """Runs another Python, which finds its daemon by MPXYD_SOCKET."""
    source = "import os, sys, numpy as np, mpxy\n" + textwrap.dedent(source)
    command = [sys.executable, "-X", "faulthandler", "-c", source, *map(str, args)]
    env = os.environ | {"MPXYD_SOCKET": str(daemon.socket)}
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def visitor(
    near: Daemon, far: Daemon, source: str
) -> Iterator[tuple[mpxy.Peer, subprocess.Popen[str]]]:
    """The same, where it starts with a `peer` that is connected to ours."""
    service = next(services)
    start = f"peer = mpxy.connect({far.address!r}, {service}, timeout={PATIENCE})\n"
    with (
        mpxy.listen(service, socket=far.socket) as listener,
        program(near, start + textwrap.dedent(source)) as process,
    ):
        peer = listener.accept(PATIENCE)
        try:
            yield peer, process
        finally:
            peer.abort()
