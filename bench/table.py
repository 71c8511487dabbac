"""The rows of the comparison: what is measured, against what, and the target."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from measure import Arrays, Dapltest, Iperf, Measure, Ours, Perftest, Ucx
from programs import Encrypted, Mpi, NoiseStream, Scp, SendFile, Verbs

MIB = 1 << 20
BYTES = "bytes_per_second"
MESSAGES = "messages_per_second"

# mpxyd widens the window of a bulk stream, so the peers may try the same.
WINDOW = min(4 * MIB, *(int(Path(f"/proc/sys/net/core/{x}mem_max").read_text()) for x in "rw"))

UCX_SEGMENTS = (
    "UCX_TCP_TX_SEG_SIZE=1M UCX_TCP_RX_SEG_SIZE=1M",
    "UCX_TCP_TX_SEG_SIZE=256K UCX_TCP_RX_SEG_SIZE=256K UCX_RNDV_THRESH=inf",
)
UCX_BULK = ("tag_bw", "ucp_put_bw")
UCX_SETTINGS = ("", *UCX_SEGMENTS, *(f"{s} UCX_TCP_RCVBUF={WINDOW >> 10}K" for s in UCX_SEGMENTS))


@dataclass(frozen=True)
class Row:
    """One comparison. Of several `against`, the one with the best median counts."""

    key: str
    group: str
    work: str
    ours: Measure
    figure: str
    against: tuple[Measure, ...]
    target: float | None
    their_figure: str | None = None


def lower_is_better(figure: str) -> bool:
    """Whether a figure is a cost, so that its target is a ceiling."""
    return figure.endswith(("_us", "_cpu_share"))


def stream(op: str, size: int, memory: str = "shared", more: str = "") -> Ours:
    """`mpxyd bench` on the tcp fabric."""
    return Ours(f"--op {op} --size {size} --memory {memory} {more}".strip())


def on_verbs(more: str) -> Ours:
    """1 MiB writes between two daemons on the VM's device."""
    return Ours(f"--fabric verbs --listen 192.0.2.1 --op write --size {MIB} {more}", stretch=2)


def python_rows() -> Iterator[Row]:
    """Each kind of work and memory from Python, against `mpxyd bench`, pyzmq and a socket."""
    works = {"array": "a 64 MiB array", "blocks": "2,048 blocks of 32 KiB"}
    # With these, `mpxyd bench` too moves pieces of that size, through more than the cache holds.
    depths = {"array": "--depth 1", "blocks": "--depth 2048"}
    for (work, words), memory in product(works.items(), ("shared", "ordinary")):
        key, title = f"{work}-{memory}", f"Python, {words}, {memory} memory"
        ours = Arrays(f"mpxy {work} --memory {memory}")
        yield Row(key, "python", title, ours, BYTES, (stream("write", MIB, memory),), 0.9)
        alike = stream("write", 64 * MIB if work == "array" else 32 << 10, memory, depths[work])
        yield Row(f"{key}-alike", "python", title, ours, BYTES, (alike,), 0.9)
        for way in ("zmq", "socket"):
            yield Row(
                f"{key}-{way}", "python", title, ours, BYTES, (Arrays(f"{way} {work}"),), None
            )


def program_rows() -> Iterator[Row]:
    """Unmodified programs under `mpxyd run`, and what encryption costs."""
    write, ping = stream("write", MIB, "ordinary"), stream("send", 8, "ordinary", "--latency")
    bandwidth, latency = Verbs("ib_write_bw", MIB), Verbs("ib_send_lat", 8)
    spinning = Verbs("ib_write_lat", 8)
    encrypted = Encrypted(f"--op write --size {MIB} --memory shared")
    copied = Encrypted(f"--op write --size {MIB} --memory ordinary")
    scp = (Scp("aes128-gcm@openssh.com"), Scp("chacha20-poly1305@openssh.com"))
    bare = (NoiseStream(),)
    for key, work, ours, figure, against, target in (
        ("ib-bw", "`ib_write_bw`, 1 MiB", bandwidth, BYTES, (write,), 0.9),
        ("ib-lat", "`ib_send_lat`, 8 bytes", latency, "p50_us", (ping,), 1.1),
        ("ib-spin", "`ib_write_lat`, which spins on memory", spinning, "p50_us", (ping,), None),
        ("mpi-bw", "Open MPI, 1 MiB", Mpi(MIB, True), BYTES, (Mpi(MIB, False),), 1.0),
        ("mpi-lat", "Open MPI, 8 bytes", Mpi(8, True), "p50_us", (Mpi(8, False),), 2.5),
        ("encrypted", "1 MiB write, encrypted, shared memory", encrypted, BYTES, bare, 0.8),
        (
            "encrypted-ordinary",
            "1 MiB write, encrypted, ordinary memory",
            copied,
            BYTES,
            bare,
            None,
        ),
        ("file", "`mpxyd send` of a cached file, encrypted", SendFile(), BYTES, scp, 2.0),
    ):
        yield Row(key, "programs", work, ours, figure, against, target)


def ordinary_rows(iperf: tuple[Measure, ...], ucx: tuple[Measure, ...]) -> Iterator[Row]:
    """The path that unmodified programs take."""
    for op in ("write", "read", "send"):
        key, work = f"ordinary-{op}", f"1 MiB {op}, ordinary memory"
        yield Row(key, "tcp", work, stream(op, MIB, "ordinary"), BYTES, iperf, 1.0)
        yield Row(f"{key}-ucx", "tcp", work, stream(op, MIB, "ordinary"), BYTES, ucx, 1.1)
    for size, target in ((8, 2.2), (3000, 2.5), (8192, 2.5)):
        key, work = f"ping{size}", f"Send ping-pong, {size:,} bytes, ordinary memory"
        ours, shared = (stream("send", size, kind, "--latency") for kind in ("ordinary", "shared"))
        yield Row(key, "tcp", work, ours, "p50_us", (Ucx("tag_lat", size),), target)
        yield Row(f"{key}-shared", "tcp", work, ours, "p50_us", (shared,), 1.15)
    same = stream("write", MIB, "ordinary", "--same-host")
    local = tuple(Ucx(test, MIB, "UCX_TLS=sm,self UCX_NET_DEVICES=all") for test in UCX_BULK)
    work = "Same daemon, 1 MiB, ordinary"
    yield Row("same-ordinary", "tcp", work, same, BYTES, local, 1.1)
    # UCX's puts go to memory that it has shared. Only its messages can reach any other.
    yield Row("same-messages", "tcp", work, same, BYTES, local[:1], None)


def rows() -> list[Row]:
    """Every row, in the order of the report."""
    sizes = [f"-l {size}{w}" for size in ("128K", "1M") for w in ("", f" -w {WINDOW >> 10}K")]
    zero_copy = tuple(Iperf(f"-Z {options}") for options in sizes)
    plain = tuple(Iperf(options) for options in sizes)
    bulk = tuple(Ucx(t, MIB, s) for t in UCX_BULK for s in UCX_SETTINGS)
    small = tuple(Ucx(t, 8) for t in ("tag_bw", "ucp_put_bw", "ucp_am_bw", "stream_bw"))
    tag_lat = (Ucx("tag_lat", 8),)
    perftest = tuple(Perftest(depth) for depth in (4, 16))
    write, read = stream("write", MIB), stream("read", MIB)
    write8, send8 = stream("write", 8), stream("send", 8, "ordinary")
    send_ping = stream("send", 8, more="--latency")
    ping = stream("write", 8, more="--latency")
    read8 = stream("read", 8, more="--latency")
    same = stream("write", MIB, more="--same-host")
    near = stream("read", 8, more="--latency --same-host")
    polled = stream("read", 8, more="--latency --same-host --set mcm_op_poll=1")
    many = stream("write", MIB, more="--clients 16")
    beside = stream("write", 8, more="--latency --beside-bulk")
    crowded = stream("write", 8, more="--idle 1000")
    idle = Ours("--clients 0 --idle 16", stretch=2)
    direct, staged = on_verbs("--memory shared"), on_verbs("--memory shared --staged")
    copied = on_verbs("--memory ordinary")
    round_trip, memcpy = "round_trip_p50_us", "memcpy_bytes_per_second"
    return [
        *program_rows(),
        *ordinary_rows(plain, bulk),
        Row("write", "tcp", "1 MiB write, shared memory", write, BYTES, zero_copy, 0.9),
        Row("read", "tcp", "1 MiB read, shared memory", read, BYTES, zero_copy, 0.85),
        Row("write8", "tcp", "8-byte writes, shared memory", write8, MESSAGES, small, 20),
        Row("send8", "tcp", "8-byte sends, ordinary memory", send8, MESSAGES, small, 10),
        Row("ping", "tcp", "8-byte ping-pong, median", ping, "p50_us", tag_lat, 2),
        Row("send-ping", "tcp", "Send ping-pong, shared", send_ping, "p50_us", tag_lat, 2),
        Row("read8", "tcp", "8-byte read, round trip", read8, round_trip, tag_lat, 1.75),
        Row("same", "tcp", "Same daemon, 1 MiB write", same, BYTES, (same,), 0.8, memcpy),
        Row("polled", "tcp", "Same daemon, polled 8-byte read", polled, round_trip, (near,), None),
        Row("direct", "vm", "1 MiB write, direct landing", direct, BYTES, perftest, 0.95),
        Row("staged", "vm", "1 MiB write, staged, shared", staged, BYTES, perftest, 0.8),
        Row("copied", "vm", "1 MiB write, staged, ordinary", copied, BYTES, perftest, 0.85),
        Row("dapl", "vm", "1 MiB write, direct landing", direct, BYTES, (Dapltest(),), None),
        Row("many", "tcp", "16 clients, total", many, BYTES, (write,), 0.9),
        Row("fair", "tcp", "16 clients, slowest of a fair share", many, "slowest_share", (), 0.8),
        Row("beside", "tcp", "Ping-pong beside a bulk stream, p99", beside, "p99_us", (ping,), 10),
        Row(
            "crowded",
            "tcp",
            "8-byte writes, 1,000 idle clients",
            crowded,
            MESSAGES,
            (write8,),
            0.95,
        ),
        Row("idle", "tcp", "Idle daemon, 16 connections", idle, "daemon_cpu_share", (), 0.001),
        *python_rows(),
    ]


def against_build(chosen: list[Row], build: Path) -> list[Row]:
    """The rows of `mpxyd bench`, each once, against the same of another build."""
    unique = {(row.ours, row.figure): row for row in reversed(chosen)}
    return [
        replace(row, against=(replace(row.ours, build=build),), target=None, their_figure=None)
        for row in chosen
        if isinstance(row.ours, Ours) and unique[row.ours, row.figure] is row
    ]
