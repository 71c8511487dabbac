"""Measurements that need daemons of their own: unmodified programs, and encrypted transfers."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from measure import PATIENCE, MeasureError, Sample, free_port, number_in, output_of

MIB = 1 << 20
FILE_BYTES = 1 << 30


def program(name: str = "mpxyd") -> str:
    """One of the build's programs."""
    return str(Path(os.environ["MPXYD_BIN_DIR"], name))


def wait_until(what: str, holds: Callable[[], bool]) -> None:
    """Polls a condition."""
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise MeasureError(f"gave up waiting for {what}")
        time.sleep(0.01)


@contextmanager
def background(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    """Runs a command for as long as the block does."""
    errors = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


@dataclass(frozen=True)
class Host:
    """An address, and the words that run a command in its network."""

    address: str
    socket: Path
    enter: tuple[str, ...] = ()

    def command(self, *words: str) -> list[str]:
        """Runs there, with its daemon."""
        return [*self.enter, "env", f"MPXYD_SOCKET={self.socket}", *words]

    def await_port(self, port: int) -> None:
        """Waits until something listens on a TCP port."""
        ask = self.command("ss", "-Hltn", f"sport = :{port}")
        wait_until(f"port {port}", lambda: bool(output_of(ask)))

    def await_service(self) -> None:
        """Waits until a client of its daemon listens."""
        ask = self.command(program(), "status", "--json")
        wait_until(
            "a listener", lambda: any(c["listening"] for c in json.loads(output_of(ask))["clients"])
        )

    def check_carried(self, at_least: int) -> None:
        """These programs fall back in silence, so the daemon must have seen their bytes."""
        status = json.loads(output_of(self.command(program(), "status", "--json")))
        if status["counters"]["bytes_in"] < at_least:
            raise MeasureError("the program did not go through mpxyd")


@contextmanager
def hosts(apart: bool) -> Iterator[tuple[Host, Host, Path]]:
    """Two hosts and a folder. They are on loopback, or `apart` in two networks joined by veth."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        sockets = (folder / "a.sock", folder / "b.sock")
        if not apart:
            yield Host("127.0.0.1", sockets[0]), Host("127.0.0.2", sockets[1]), folder
            return
        holder = ["unshare", "-n", "sh", "-c", "echo && exec sleep infinity"]
        holders = [stack.enter_context(background(holder)) for _ in sockets]
        pair = []
        for number, process in enumerate(holders):
            assert process.stdout
            process.stdout.readline()
            enter = ("nsenter", "-n", "-t", str(process.pid))
            pair.append(Host(f"192.0.2.{number + 1}", sockets[number], enter))
        near, far = (f"name v0 netns {process.pid}" for process in holders)
        output_of(f"ip link add {near} type veth peer {far}".split())
        for host in pair:
            steps = (
                f"ip addr add {host.address}/24 dev v0 && ip link set v0 up && ip link set lo up"
            )
            steps += " && echo reno >/proc/sys/net/ipv4/tcp_congestion_control"
            output_of(host.command("sh", "-c", steps))
        yield pair[0], pair[1], folder


@contextmanager
def daemons(apart: bool) -> Iterator[tuple[Host, Host, Path]]:
    """The same, each with a keyed daemon. Only those that are apart encrypt."""
    with hosts(apart) as (near, far, folder), ExitStack() as stack:
        output_of([program(), "keygen", str(folder / "key")])
        port = free_port()
        for host in (near, far):
            settings = (f"listen={host.address}:{port}", f"socket_path={host.socket}")
            flags = [word for s in (*settings, f"key_file={folder}/key") for word in ("--set", s)]
            stack.enter_context(
                background(host.command(program(), "-P", "-O", "/dev/null", *flags))
            )
            wait_until("a daemon", host.socket.exists)
        yield near, far, folder


@dataclass(frozen=True)
class Verbs:
    """One of perftest's programs under `mpxyd run`. Each run learns its rate from the last."""

    test: str
    size: int
    rates: list[float] = field(default_factory=list, compare=False)

    @property
    def name(self) -> str:
        """The command line."""
        return f"mpxyd run -- {self.test} -s {self.size}"

    def run(self, seconds: float) -> Sample:
        """Takes one sample."""
        count = max(200, int(self.rates[-1] * seconds)) if self.rates else 1000
        port = free_port()
        test = [program(), "run", "--", self.test, "-F", "-s", str(self.size), "-n", str(count)]
        test += ["-p", str(port)]
        with daemons(apart=False) as (near, far, _), background(far.command(*test)):
            far.await_port(port)
            text = output_of(near.command(*test, far.address))
            far.check_carried(count * self.size)
        row = rf"^ *{self.size} +{count} +[\d.]+ +"
        if self.test.endswith("_bw"):
            rate = number_in(text, row + r"([\d.]+)") * MIB
            self.rates.append(rate / self.size)
            return {"bytes_per_second": rate}
        typical = number_in(text, row + r"[\d.]+ +([\d.]+)")
        self.rates.append(0.5e6 / typical)
        return {"p50_us": typical}


@dataclass(frozen=True)
class Mpi:
    """NetPIPE's ping-pong on Open MPI, through two daemons or on its own TCP transport."""

    size: int
    proxied: bool

    @property
    def name(self) -> str:
        """The command line."""
        return f"mpirun{'' if self.proxied else ' --mca btl tcp'} NPopenmpi -l {self.size}"

    def run(self, seconds: float) -> Sample:
        """Takes one sample. NetPIPE reports the mean of the best of three trials."""
        count = max(20, int(seconds / 6 / (20e-6 + self.size / 2e9)))
        launch = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "1"]
        with daemons(apart=False) as (near, far, folder):
            limits = f"-l {self.size} -u {self.size} -p 0 -n {count}"
            rank = ["NPopenmpi", *limits.split(), "-o", str(folder / "np")]
            if self.proxied:
                # Both ranks are on one host, where UCX would take shared memory.
                launch = ["UCX_TLS=rc_verbs,ud_verbs,self", program(), "run", "--", *launch]
            else:
                launch += [
                    "--mca",
                    "pml",
                    "ob1",
                    "--mca",
                    "btl",
                    "tcp,self",
                    "--mca",
                    "btl_tcp_if_include",
                    "lo",
                ]
            output_of(near.command(*launch, *rank, ":", "-np", "1", *far.command(*rank)))
            far.check_carried(count * self.size if self.proxied else 0)
            one_way = float((folder / "np").read_text().split()[2])
        return {"p50_us": one_way * 1e6, "bytes_per_second": self.size / one_way}


@dataclass(frozen=True)
class Encrypted:
    """`mpxyd bench` between two networks."""

    options: str

    @property
    def name(self) -> str:
        """The command line."""
        return f"mpxyd bench --to HOST {self.options}"

    def run(self, seconds: float) -> Sample:
        """Takes one sample."""
        with (
            daemons(apart=True) as (near, far, _),
            background(far.command(program(), "bench", "--serve")),
        ):
            far.await_service()
            bench = [program(), "bench", "--to", far.address, *self.options.split()]
            report = json.loads(
                output_of(near.command(*bench, "--seconds", str(seconds), "--json"))
            )
        return {key: report[key] for key in ("bytes_per_second",)}


@dataclass(frozen=True)
class NoiseStream:
    """A bare stream between two networks, through the crate and cipher that mpxyd uses."""

    name: str = "noise-stream"

    def run(self, seconds: float) -> Sample:
        """Takes one sample."""
        stream = program("examples/noise-stream")
        with hosts(apart=True) as (near, far, _):
            address = f"{far.address}:7000"
            with background(far.command(stream, "receive", address)) as receiver:
                far.await_port(7000)
                output_of(near.command(stream, "send", address, str(seconds)))
                return {"bytes_per_second": float(receiver.communicate(timeout=PATIENCE)[0])}


@contextmanager
def cached_file() -> Iterator[tuple[Path, Path]]:
    """A file in memory, and where to copy it to, so that no disk takes part."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        source, block = Path(name, "source"), os.urandom(MIB)
        with source.open("wb") as file:
            file.writelines([block] * (FILE_BYTES // MIB))
        yield source, Path(name, "copy")


def timed_copy(command: list[str], copy: Path) -> Sample:
    """The rate of a command that copies that file, its start included."""
    began = time.monotonic()
    output_of(command)
    took = time.monotonic() - began
    wait_until("the copy", lambda: copy.exists() and copy.stat().st_size == FILE_BYTES)
    return {"bytes_per_second": FILE_BYTES / took}


@dataclass(frozen=True)
class SendFile:
    """`mpxyd send` of 1 GiB between two networks."""

    name: str = "mpxyd send"

    def run(self, _seconds: float) -> Sample:
        """Takes one sample."""
        with (
            daemons(apart=True) as (near, far, _),
            cached_file() as (source, copy),
            background(far.command(program(), "recv", "--service", "1", str(copy))),
        ):
            far.await_service()
            send = [program(), "send", "--to", far.address, "--service", "1", str(source)]
            return timed_copy(near.command(*send), copy)


@dataclass(frozen=True)
class Scp:
    """The same by OpenSSH, with a server and keys of its own."""

    cipher: str

    @property
    def name(self) -> str:
        """The command line."""
        return f"scp -c {self.cipher}"

    def run(self, _seconds: float) -> Sample:
        """Takes one sample."""
        Path("/run/sshd").mkdir(exist_ok=True)
        with hosts(apart=True) as (near, far, folder), cached_file() as (source, copy):
            key = str(folder / "key")
            output_of(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
            settings = [f"AuthorizedKeysFile={key}.pub", "StrictModes=no", "PidFile=none"]
            settings += [f"ListenAddress={far.address}", "Subsystem=sftp internal-sftp"]
            server = [shutil.which("sshd") or "/usr/sbin/sshd", "-D", "-f", "/dev/null", "-h", key]
            with background(far.command(*server, *(f"-o{setting}" for setting in settings))):
                far.await_port(22)
                client = ["scp", "-qF", "/dev/null", "-i", key, "-c", self.cipher]
                client += ["-oStrictHostKeyChecking=no", f"-oUserKnownHostsFile={folder}/known"]
                return timed_copy(near.command(*client, str(source), f"{far.address}:{copy}"), copy)
