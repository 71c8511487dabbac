"""One sample for `bench/run`: 64 MiB at a time, from one Python process to another.

`array` sends a whole array into one that the receiver has ready. `blocks` moves 2,048 blocks of
32 KiB from scattered places in one array to scattered places in another, and waits for the
receiver to have them. Each way uses the calls with the fewest copies that it has.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
import zmq
from numpy.typing import NDArray

import mpxy

BLOCKS, BLOCK = 2048, 32 << 10
IOV_MAX = 1024
PATIENCE = 100

Move = Callable[[], object]


@dataclass
class Side:
    """One process's array, and the rows of it that take part."""

    array: NDArray[np.uint64]
    rows: NDArray[Any] | None
    socket: str
    registration: mpxy.Registration

    @classmethod
    def make(cls, args: argparse.Namespace, seed: int, socket: str) -> Side:
        """For blocks, the array has twice as many rows as are moved."""
        count = BLOCKS * 2 if args.work == "blocks" else BLOCKS
        empty: Any = mpxy.empty if args.memory == "shared" else np.empty
        array = empty((count, BLOCK // 8), np.uint64)
        array[...] = 0
        rows = np.random.default_rng(seed).permutation(count)[:BLOCKS]
        return cls(array, rows if args.work == "blocks" else None, socket, mpxy.register(array))

    def parts(self) -> list[memoryview]:
        """The bytes that move, in order."""
        arrays = [self.array] if self.rows is None else [self.array[row] for row in self.rows]
        return [array.data.cast("B") for array in arrays]

    @property
    def index(self) -> Any:
        """Picks the rows that move."""
        return slice(None) if self.rows is None else self.rows


def payload() -> NDArray[np.uint64]:
    """What is sent. No two words are the same."""
    return np.arange(BLOCKS * BLOCK // 8, dtype=np.uint64).reshape(BLOCKS, -1) * np.uint64(
        0x9E3779B1
    )


def mpxy_receiver(side: Side, pipe: Connection) -> Move:
    """Each receiver tells the sender its address, and returns what takes one round."""
    with mpxy.listen(1, socket=side.socket) as listener:
        pipe.send(listener.address)
        peer = listener.accept(PATIENCE)
    if side.rows is None:
        return lambda: peer.recv(side.array)
    peer.send(mpxy.expose(side.array, socket=side.socket).token)
    peer.send(side.rows)
    return peer.recv_notice


def mpxy_sender(side: Side, address: str) -> Move:
    """Each sender returns what makes one round."""
    peer = mpxy.connect(address, 1, socket=side.socket)
    if side.rows is None:
        return lambda: peer.send(side.array)
    token, theirs = peer.recv(), peer.recv()
    return lambda: peer.write(side.array, token, local=side.rows, remote=theirs, notice=b"").wait()


def zmq_receiver(side: Side, pipe: Connection) -> Move:
    """A frame for each part."""
    peer, parts = zmq.Context().socket(zmq.PAIR), side.parts()
    pipe.send(f"tcp://127.0.0.1:{peer.bind_to_random_port('tcp://127.0.0.1')}")

    def move() -> None:
        for part in parts:
            peer.recv_into(part)
        peer.send(b"!")

    return move


def zmq_sender(side: Side, address: str) -> Move:
    """Lends the parts to ZeroMQ."""
    peer, parts = zmq.Context().socket(zmq.PAIR), side.parts()
    peer.linger = 0
    peer.connect(address)
    return lambda: (peer.send_multipart(parts, copy=False), peer.recv())


def vectored(call: Callable[[list[memoryview]], int], parts: list[memoryview]) -> None:
    """Repeats a call that takes a list of equal parts until all their bytes have moved."""
    done, size = 0, len(parts[0])
    while done < size * len(parts):
        first, offset = divmod(done, size)
        moved = call([parts[first][offset:], *parts[first + 1 : first + IOV_MAX]])
        if moved == 0:
            raise EOFError
        done += moved


def socket_receiver(side: Side, pipe: Connection) -> Move:
    """Scatters straight into place."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pipe.send(str(listener.getsockname()[1]))
        peer, parts = listener.accept()[0], side.parts()
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def move() -> None:
        vectored(lambda some: peer.recvmsg_into(some, 0, socket.MSG_WAITALL)[0], parts)
        peer.send(b"!")

    return move


def socket_sender(side: Side, port: str) -> Move:
    """Gathers straight from the array."""
    peer, parts = socket.create_connection(("127.0.0.1", int(port))), side.parts()
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def move() -> None:
        vectored(peer.sendmsg, parts)
        peer.recv(1)

    return move


WAYS = {
    "mpxy": (mpxy_sender, mpxy_receiver),
    "zmq": (zmq_sender, zmq_receiver),
    "socket": (socket_sender, socket_receiver),
}


@contextlib.contextmanager
def daemon(folder: str, name: str) -> Iterator[str]:
    """Starts one as `mpxyd bench` does, and gives its socket."""
    path = f"{folder}/{name}.sock"
    program = Path(os.environ["MPXYD_BIN_DIR"], "mpxyd")
    command = [str(program), "-P", "-O", os.devnull]
    for setting in (f"socket_path={path}", "listen=127.0.0.1:0", "fabric=tcp", "mcm_affinity=0"):
        command += ["--set", setting]
    with subprocess.Popen(command, stdout=sys.stderr) as process:
        try:
            status = [str(program), "status", "--socket", path]
            while subprocess.run(status, capture_output=True, check=False).returncode:
                if process.poll() is not None:
                    sys.exit("the daemon did not start")
                time.sleep(0.01)
            yield path
        finally:
            process.kill()


def receive(args: argparse.Namespace, socket: str, pipe: Connection) -> None:
    """Takes as many rounds as it is told, twice, and checks the last."""
    side = Side.make(args, 2, socket)
    move = WAYS[args.way][1](side, pipe)
    for _ in range(2):
        for _ in range(pipe.recv()):
            move()
    pipe.recv()
    pipe.send(np.array_equal(side.array[side.index], ~payload()))
    pipe.recv()


def measure(args: argparse.Namespace, sockets: list[str]) -> float:
    """Bytes a second, after a warm-up that also finds how many rounds fill the time."""
    context = multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    receiver = context.Process(target=receive, args=(args, sockets[1], theirs), daemon=True)
    receiver.start()
    theirs.close()
    side = Side.make(args, 1, sockets[0])
    move = WAYS[args.way][0](side, pipe.recv())

    def rounds(count: int) -> list[float]:
        pipe.send(count)
        times = [time.perf_counter()]
        for _ in range(count):
            move()
            times.append(time.perf_counter())
        return times

    side.array[side.index] = payload()
    *_, before, after = rounds(3)
    side.array[side.index] = ~payload()
    count = max(2, round(args.seconds / (after - before)))
    times = rounds(count)
    pipe.send("check")
    if not pipe.recv():
        sys.exit("the data arrived wrong")
    pipe.send("leave")
    receiver.join()
    return count * BLOCKS * BLOCK / (times[-1] - times[0])


def main() -> None:
    """Prints the sample as JSON."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("work", choices=("array", "blocks"))
    parser.add_argument("--memory", choices=("shared", "ordinary"), default="ordinary")
    parser.add_argument("--seconds", type=float, default=1)
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        sockets = [
            stack.enter_context(daemon(folder, n)) if args.way == "mpxy" else "" for n in "ab"
        ]
        print(json.dumps({"bytes_per_second": measure(args, sockets)}))


if __name__ == "__main__":
    main()
