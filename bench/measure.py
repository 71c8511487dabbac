"""One measurement each of mpxyd and of its peers, all on this host."""

from __future__ import annotations

import json
import os
import re
import resource
import socket
import subprocess
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

Sample = dict[str, float]
"""Figures by name, as in `mpxyd bench --json`."""

GIB = 1 << 30
LOOPBACK = "127.0.0.1"
PATIENCE = 120


class MeasureError(Exception):
    """A program failed, or said something unexpected."""


class Measure(Protocol):
    """Something that can be run for about a given time."""

    @property
    def name(self) -> str:
        """The command or settings, for the report."""

    def run(self, seconds: float, /) -> Sample:
        """Takes one sample."""


def output_of(command: list[str], env: dict[str, str] | None = None) -> str:
    """Runs a command to its end."""
    try:
        done = subprocess.run(
            command, env=env, capture_output=True, text=True, timeout=PATIENCE, check=False
        )
    except subprocess.TimeoutExpired as error:
        raise MeasureError(str(error)) from error
    if done.returncode != 0:
        raise MeasureError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def free_port() -> int:
    """A TCP port that nothing uses now."""
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return int(probe.getsockname()[1])


def listens(port: int) -> bool:
    """Asks the kernel, since a trial connection would use up a one-shot server."""
    tables = [Path("/proc/net/tcp"), Path("/proc/net/tcp6")]
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()]
    return any(row[1].endswith(f":{port:04X}") and row[3] == "0A" for row in rows)


def children_cpu() -> float:
    """Processor seconds of every child that has ended."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def client_output(
    server: list[str], client: list[str], port: int, env: dict[str, str] | None = None
) -> tuple[str, float]:
    """Runs a server and then its client. Returns the client's output, and both ends' CPU time."""
    env = os.environ | (env or {})
    before = children_cpu()
    quiet = subprocess.DEVNULL
    with subprocess.Popen(server, env=env, stdout=quiet, stderr=quiet) as process:
        try:
            deadline = time.monotonic() + PATIENCE
            while not listens(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise MeasureError(f"{' '.join(server)} did not start")
                time.sleep(0.01)
            text = output_of(client, env)
        finally:
            process.kill()
    return text, children_cpu() - before


def apart(server: list[str], client: list[str]) -> tuple[list[str], list[str]]:
    """Gives each end a core of its own. Two ends that spin are very slow on the same one."""
    cores = sorted(os.sched_getaffinity(0))
    return ["taskset", "-c", str(cores[0]), *server], ["taskset", "-c", str(cores[-1]), *client]


def number_in(text: str, pattern: str) -> float:
    """The number that the pattern's first group matches."""
    found = re.search(pattern, text, re.MULTILINE)
    if not found:
        raise MeasureError(f"no result in:\n{text}")
    return float(found[1])


@dataclass(frozen=True)
class Ours:
    """`mpxyd bench`, from the folder that MPXYD_BIN_DIR names unless `build` is another."""

    options: str
    stretch: float = 1
    build: Path | None = None

    @property
    def name(self) -> str:
        """The command line."""
        return "the baseline" if self.build else f"mpxyd bench {self.options}"

    def run(self, seconds: float) -> Sample:
        """Takes one sample."""
        program = str(Path(self.build or os.environ["MPXYD_BIN_DIR"], "mpxyd"))
        timing = ["--seconds", str(seconds * self.stretch), "--json"]
        report = json.loads(output_of([program, "bench", *self.options.split(), *timing]))
        return {key: value for key, value in report.items() if isinstance(value, (int, float))}


@dataclass(frozen=True)
class Arrays:
    """The Python package's own benchmark, by the interpreter that MPXY_PYTHON names."""

    options: str

    @property
    def name(self) -> str:
        """The command line."""
        return f"arrays.py {self.options}"

    def run(self, seconds: float) -> Sample:
        """Takes one sample."""
        script = Path(__file__).resolve().parent.parent / "clients/python/bench/arrays.py"
        command = [os.environ["MPXY_PYTHON"], str(script), *self.options.split()]
        sample: Sample = json.loads(output_of([*command, "--seconds", str(seconds)]))
        return sample


@dataclass(frozen=True)
class Iperf:
    """One iperf3 stream, as its receiver counts it."""

    options: str

    @property
    def name(self) -> str:
        """The command line."""
        return f"iperf3 {self.options}"

    def run(self, seconds: float) -> Sample:
        """Takes one sample, of at least a second."""
        port = free_port()
        common = ["iperf3", "-p", str(port)]
        client = [*common, "-c", LOOPBACK, "-J", "-t", str(max(1, round(seconds)))]
        server = [*common, "-s", "-1", "-B", LOOPBACK]
        text, cpu = client_output(server, client + self.options.split(), port)
        received = json.loads(text)["end"]["sum_received"]
        return {
            "bytes_per_second": received["bits_per_second"] / 8,
            "cpu_seconds_per_gib": cpu * GIB / received["bytes"],
        }


@dataclass(frozen=True)
class Ucx:
    """ucx_perftest over TCP. It counts iterations, so each run learns the rate from the last."""

    test: str
    size: int
    settings: str = ""
    rates: list[float] = field(default_factory=list, compare=False)

    @property
    def name(self) -> str:
        """The command line."""
        return f"{self.settings} ucx_perftest -t {self.test} -s {self.size}".strip()

    def run(self, seconds: float) -> Sample:
        """Takes one sample."""
        if not self.rates:
            self.iterate(max(50, min(500, (64 << 20) // self.size)))
        expected = self.rates[-1]
        sample = self.iterate(max(50, int(expected * seconds)))
        # A run that ended much too soon may have measured little but its own start.
        return self.run(seconds) if self.rates[-1] > 2 * expected else sample

    def iterate(self, count: int) -> Sample:
        """Runs `count` iterations after a warm-up."""
        port = free_port()
        env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        env |= dict(setting.split("=") for setting in self.settings.split())
        server = ["ucx_perftest", "-p", str(port)]
        warm_up = count // 20
        test = f"{LOOPBACK} -t {self.test} -s {self.size} -n {count} -w {warm_up} -f -v"
        text, cpu = client_output(*apart(server, server + test.split()), port, env)
        header, values = (line.split(",") for line in text.strip().splitlines()[-2:])
        row = dict(zip(header, map(float, values), strict=True))
        rate, median = row["overall_mr"], row["50.0_percentile_lat"]
        self.rates.append(rate / 2 if self.test.endswith("_lat") else rate)
        return {
            "bytes_per_second": rate * self.size,
            "messages_per_second": rate,
            "p50_us": median,
            "round_trip_p50_us": 2 * median,
            "cpu_seconds_per_gib": cpu * GIB / ((count + warm_up) * self.size),
        }


@dataclass(frozen=True)
class Libfabric:
    """fi_pingpong over TCP. It reports a mean, which stands in for the median."""

    size: int

    @property
    def name(self) -> str:
        """The command line."""
        return f"fi_pingpong -p tcp -e msg -S {self.size}"

    def run(self, seconds: float) -> Sample:
        """Takes one sample."""
        port = free_port()
        count = max(50, int(seconds / (15e-6 + self.size / 2e9)))
        common = [*self.name.split(), "-I", str(count)]
        server, client = [*common, "-B", str(port)], [*common, "-P", str(port), LOOPBACK]
        text, _ = client_output(*apart(server, client), port, {"FI_TCP_IFACE": "lo"})
        return {"p50_us": number_in(text, r"([\d.]+) +[\d.]+ *\n?\Z")}


@dataclass(frozen=True)
class Perftest:
    """ib_write_bw with 1 MiB messages on the VM's Soft-RoCE device."""

    depth: int

    @property
    def name(self) -> str:
        """The command line."""
        return f"ib_write_bw -d rxe0 -x 1 -F -s 1048576 -t {self.depth}"

    def run(self, seconds: float) -> Sample:
        """Takes one sample."""
        port = free_port()
        server = [*self.name.split(), "-n", str(max(16, int(60 * seconds))), "-p", str(port)]
        text, _ = client_output(server, [*server, LOOPBACK], port)
        average = number_in(text, r"^ *1048576 +\d+ +[\d.]+ +([\d.]+)")
        return {"bytes_per_second": average * (1 << 20)}


@dataclass(frozen=True)
class Dapltest:
    """uDAPL's own test of 1 MiB writes, on its socket provider and the VM's device."""

    name: str = "dapltest -T P -p 4 RW 1048576 1"

    def run(self, seconds: float) -> Sample:
        """Takes one sample."""
        with tempfile.NamedTemporaryFile("w") as conf:
            conf.write('scm u2.0 nonthreadsafe default libdaploscm.so.2 dapl.2.0 "rxe0 1" ""\n')
            conf.flush()
            env = {"DAT_OVERRIDE": conf.name, "DAPL_GLOBAL_ROUTING": "1"}
            port = free_port()
            common = ["dapltest", "-T"]
            where = ["-D", "scm", "-n", str(port - 1000)]
            count = str(max(16, int(60 * seconds)))
            test = ["-s", "192.0.2.1", "-i", count, "-p", "4", "RW", "1048576", "1"]
            server, client = [*common, "S", *where], [*common, "P", *where, *test]
            text, _ = client_output(server, client, port, env)
        return {"bytes_per_second": number_in(text, r"Bandwidth *: *([\d.]+) MB") * (1 << 20)}
