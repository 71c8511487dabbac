"""Connecting, waiting, and every way to end."""

import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import mpxy
from rig import (
    LONG,
    MPXYD,
    PATIENCE,
    Daemon,
    Pair,
    blank,
    connected,
    noise,
    program,
    services,
    until,
    visitor,
)


def test_errors_name_their_cause(near: Daemon, far: Daemon, tmp_path: Path) -> None:
    with pytest.raises(mpxy.NoDaemon, match="nothing.sock"):
        mpxy.listen(1, socket=tmp_path / "nothing.sock")
    service = next(services)
    with pytest.raises(ConnectionRefusedError, match="listen"):
        mpxy.connect(far.address, service, socket=near.socket, timeout=PATIENCE)
    with mpxy.listen(service, socket=far.socket), pytest.raises(mpxy.Error, match=str(service)):
        mpxy.listen(service, socket=far.socket)
    mpxy.listen(service, socket=far.socket).close()
    with pytest.raises(ValueError, match="HOST"):
        mpxy.connect("127.0.0.1:port", service, socket=near.socket)
    for bad in (0, 65536):
        with pytest.raises(ValueError, match="service"):
            mpxy.listen(bad, socket=far.socket)
    for timeout in (-1, float("nan")):
        with pytest.raises(ValueError, match="timeout"):
            mpxy.listen(service, socket=far.socket, timeout=timeout)


def test_another_kind_of_program_is_turned_away(near: Daemon, far: Daemon) -> None:
    service = next(services)
    with mpxy.listen(service, socket=far.socket) as listener:
        where = ["--socket", str(near.socket), "--to", far.address, "--service", str(service)]
        sent = subprocess.run([MPXYD, "send", *where, __file__], check=False, timeout=PATIENCE)
        assert sent.returncode == 1
        with pytest.raises(TimeoutError):
            listener.accept(0)


def test_either_side_can_name_the_user(near: Daemon, far: Daemon) -> None:
    service, me = next(services), pwd.getpwuid(os.geteuid()).pw_name
    with mpxy.listen(service, socket=far.socket, peer_user=me):
        with pytest.raises(mpxy.Refused, match=f'user "{me}", not user "stranger"'):
            mpxy.connect(far.address, service, socket=near.socket, peer_user="stranger")
        with mpxy.connect(far.address, service, socket=near.socket, peer_user=me) as peer:
            assert peer.user == me
    with (
        mpxy.listen(service, socket=far.socket, peer_user="stranger"),
        pytest.raises(mpxy.Refused, match="peer_user"),
    ):
        mpxy.connect(far.address, service, socket=near.socket)


def test_another_user_is_refused_by_default_at_both_ends() -> None:
    if os.geteuid() != 0:
        assert "CI" not in os.environ, "this test needs root"
        pytest.skip("it needs root, to be two users")
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    source = """
        os.setuid(int(sys.argv[1]))
        for service, peer_user in [(1, "any"), (2, None), (2, "root")]:
            try:
                mpxy.connect(sys.argv[2], service, peer_user=peer_user, timeout=90).close()
                print("connected")
            except mpxy.Refused:
                print("refused")
    """
    try:
        with (
            Daemon(folder, "socket_mode=0666") as daemon,
            mpxy.listen(1, socket=daemon.socket),
            mpxy.listen(2, socket=daemon.socket, peer_user="any") as open_to_all,
            program(daemon, source, pwd.getpwnam("nobody").pw_uid, daemon.address) as other,
        ):
            assert other.communicate()[0].split() == ["refused", "refused", "connected"]
            assert open_to_all.accept(PATIENCE).user == "nobody"
    finally:
        shutil.rmtree(folder)


def test_more_peers_than_the_backlog_connect_and_leave(near: Daemon, far: Daemon) -> None:
    service = next(services)

    def visit() -> None:
        for n in range(70):
            with mpxy.connect(far.address, service, socket=near.socket, timeout=PATIENCE) as peer:
                peer.send(bytes([n]))
            left.append(n)

    left: list[int] = []
    with mpxy.listen(service, socket=far.socket) as listener:
        visitors = threading.Thread(target=visit)
        visitors.start()
        until(lambda: len(left) == 64)
        for n in range(70):
            with listener.accept(PATIENCE) as peer:
                assert list(peer) == [bytes([n])]
        visitors.join()


def test_closing_delivers_what_was_started_and_then_ends_in_order(pair: Pair) -> None:
    pair[0].start_send(noise(5 << 20))
    pair[0].start_send(b"last")
    closer = threading.Thread(target=pair[0].close)
    closer.start()
    big, last = pair[1]
    closer.join()
    assert np.array_equal(big, noise(5 << 20)) and last == b"last"
    for peer in pair:
        for call in (peer.recv, peer.recv_notice):
            with pytest.raises(mpxy.Closed):
                call(timeout=PATIENCE)
        with pytest.raises(mpxy.Closed):
            peer.send(b"late")
        peer.close()


def test_two_sides_that_close_on_unread_messages_do_not_wait_for_each_other(pair: Pair) -> None:
    sends = [peer.start_send(noise(LONG)) for peer in pair]
    pair[1]._native.close()
    with pytest.raises(mpxy.Closed):
        pair[0].close(PATIENCE)
    with pytest.raises(mpxy.Closed):
        sends[1].wait(PATIENCE)


def test_closing_ends_the_waits_of_other_threads(pair: Pair, far: Daemon) -> None:
    listener = mpxy.listen(next(services), socket=far.socket)
    cases: list[Any] = [(pair[0].recv, pair[0].close), (listener.accept, listener.close)]
    for wait, close in cases:
        closer = threading.Timer(0.1, close)
        closer.start()
        with pytest.raises(mpxy.Closed):
            wait(timeout=PATIENCE)
        closer.join()


def test_a_send_that_times_out_is_taken_back(pair: Pair) -> None:
    with pytest.raises(mpxy.Timeout):
        pair[1].recv(timeout=0.05)
    with pytest.raises(mpxy.Timeout):
        pair[0].send(noise(LONG), timeout=0.05)
    pair[0].send(b"next")
    assert pair[1].recv() == b"next"


@pytest.mark.parametrize("shared", [False, True])
def test_a_withdrawal_that_crosses_the_receivers_answer(
    pair: Pair, near: Daemon, shared: bool
) -> None:
    first = pair[0].start_send(noise(3 << 20))
    until(pair[1]._native.peek)
    out = blank(3 << 20, shared=shared)
    with near.stopped():
        assert pair[0]._native.withdraw(first._pending)
        with pytest.raises(mpxy.Timeout):
            pair[1].recv(out, timeout=0.1)
    pair[0].start_send(noise(3 << 20, seed=1))
    assert np.array_equal(pair[1].recv(out), noise(3 << 20, seed=1))


@pytest.mark.parametrize("shared", [False, True])
def test_an_array_that_changes_after_its_send_gave_up_is_not_delivered(
    pair: Pair, near: Daemon, far: Daemon, shared: bool
) -> None:
    sent, out = blank(128 << 20, shared=shared), blank(128 << 20)
    sent[0] = 1
    # The receiver stops its daemon at the first byte, while there is still far to go.
    sending = pair[0].start_send(sent)
    until(pair[1]._native.peek)
    with near.stopped(), pytest.raises(mpxy.Timeout):
        pair[1].recv(out, timeout=0)
    while not out[0]:
        os.sched_yield()
    with far.stopped():
        withdrawn = pair[0]._native.withdraw(sending._pending)
        sent[-1] = 2
    pair[0].start_send(b"next")
    if not withdrawn:  # This process lost the CPU for all of the transfer.
        assert pair[1].recv(out)[-1] == 0
    assert pair[1].recv() == b"next"


def test_a_recv_that_times_out_half_way_is_taken_over(pair: Pair, near: Daemon) -> None:
    for first, second in [(None, None), (blank(LONG), None), (None, blank(LONG))]:
        pair[0].start_send(noise(LONG))
        until(pair[1]._native.peek)
        with near.stopped(), pytest.raises(mpxy.Timeout):
            pair[1].recv(first, timeout=0.05)
        pair[0].start_send(b"after")
        got = pair[1].recv(second)
        assert np.array_equal(got, noise(LONG)) and (first is None or got is not first)
        assert pair[1].recv() == b"after"


def test_every_call_keeps_its_timeout_when_the_daemon_is_stopped(pair: Pair, near: Daemon) -> None:
    exposure = mpxy.expose(blank(8), socket=near.socket)
    calls = [
        lambda: pair[0].send(noise(LONG), 0.05),
        lambda: pair[0].write(noise(8), exposure.token).wait(0.05),
        lambda: mpxy.expose(blank(8), socket=near.socket, timeout=0.05),
        lambda: mpxy.listen(next(services), socket=near.socket, timeout=0.05),
        lambda: mpxy.connect(near.address, 1, socket=near.socket, timeout=0.05),
        lambda: exposure.close(0.05),
        lambda: pair[0].close(0.05),
    ]
    with near.stopped():
        for call in calls:
            with pytest.raises(mpxy.Timeout):
                call()  # type: ignore[no-untyped-call]


def test_ctrl_c_ends_each_kind_of_wait(near: Daemon, far: Daemon) -> None:
    source = """
        import signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        listener = mpxy.listen(1)
        big = np.zeros(1 << 20)
        for wait in [peer.recv, peer.recv_notice, listener.accept, lambda: peer.send(big),
                     lambda: peer.start_send(big).wait(), peer.close]:
            try:
                # The timer can only fire if the wait has released the GIL.
                threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
    """
    with visitor(near, far, source) as (_, process):
        assert process.communicate(timeout=PATIENCE)[0].split() == ["interrupted"] * 6
        assert process.returncode == 0


@pytest.mark.parametrize(
    "ending", ["os.kill(os.getpid(), 9)", "with peer: 1 / 0", "peer.abort()", "1 / 0"]
)
def test_a_peer_that_fails_does_not_look_closed(near: Daemon, far: Daemon, ending: str) -> None:
    with visitor(near, far, f"peer.send(b'first'); peer.recv()\n{ending}") as (peer, _):
        peer.start_send(b"go")
        sending = peer.start_send(noise(LONG))
        with pytest.raises(mpxy.Error):
            sending.wait(PATIENCE)
        assert peer.recv() == b"first"
        with pytest.raises(mpxy.ConnectionLost):
            list(peer)


def test_a_program_that_just_ends_finishes_its_transfers(near: Daemon, far: Daemon) -> None:
    with visitor(near, far, "peer.start_send(np.arange(1 << 18))") as (peer, process):
        (got,) = peer
        assert np.array_equal(got, np.arange(1 << 18))
        assert process.wait(PATIENCE) == 0


def test_a_dead_daemon_fails_everything_and_a_new_one_is_found(far: Daemon, tmp_path: Path) -> None:
    with Daemon(tmp_path) as daemon, connected(daemon, far) as (ours, theirs):
        listener = mpxy.listen(1, socket=daemon.socket)
        exposure = mpxy.expose(blank(8), socket=daemon.socket)
        sending = ours.start_send(noise(LONG))
        daemon.process.send_signal(signal.SIGKILL)
        for wait in (sending.wait, ours.recv, listener.accept):
            with pytest.raises(mpxy.NoDaemon, match=str(daemon.socket)):
                wait(timeout=PATIENCE)
        with pytest.raises(mpxy.ConnectionLost):
            theirs.recv_notice(PATIENCE)
        for thing in (ours, listener, exposure):
            thing.close(PATIENCE)
        daemon.kill()
        with Daemon(tmp_path) as again, connected(again, far) as (ours, theirs):
            ours.send(b"back")
            assert theirs.recv() == b"back"
