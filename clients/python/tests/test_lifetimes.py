"""Nothing frees memory under a transfer, and nothing is kept after it."""

import gc
import mmap
import weakref
from pathlib import Path

import numpy as np
import pytest

import mpxy
from rig import LONG, PATIENCE, Daemon, Pair, blank, connected, noise, program, until, visitor


def test_empty_makes_zeroed_arrays_without_a_daemon() -> None:
    for shape, dtype in [(3, "bfloat16"), ((2, 0), "i1"), ((), float), ([4, 5], np.dtype(">u2"))]:
        array = mpxy.empty(shape, dtype)  # type: ignore[arg-type]
        assert array.shape == np.empty(shape).shape  # type: ignore[call-overload]
        assert array.dtype == dtype and array.flags.writeable and not array.any()
    for shape in (-1, (1 << 40, 1 << 40)):
        with pytest.raises(ValueError, match="shape"):
            mpxy.empty(shape)


def test_shared_arrays_and_their_views_are_never_copied(tmp_path: Path) -> None:
    def staged() -> int:
        return int(sum(daemon.status()["counters"]["bytes_staged"] for daemon in (one, other)))

    with (
        Daemon(tmp_path / "1") as one,
        Daemon(tmp_path / "2") as other,
        connected(one, other) as pair,
    ):
        ours, theirs = blank(4, 1 << 20, shared=True), noise(1 << 20, shared=True)
        token = mpxy.expose(theirs, socket=other.socket).token
        pair[1].start_send(theirs)
        pair[0].recv(ours[0].data)
        pair[0].read(ours[1], token).wait()
        pair[0].write(np.from_dlpack(ours)[2], token).wait()
        pair[0].start_send(ours[:2].T)
        pair[1].recv(blank(2, 1 << 20, shared=True).T)
        assert np.array_equal(ours[:2], [noise(1 << 20)] * 2) and not theirs.any()
        assert staged() == 0
        ordinary = mpxy.expose(blank(1 << 20), socket=other.socket)
        pair[0].write(noise(1 << 20), ordinary.token).wait()
        until(staged)


def test_shared_arrays_under_a_limit_on_file_size(near: Daemon, far: Daemon) -> None:
    source = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        array = mpxy.empty(5 << 20, "u1")
        peer.send(mpxy.expose(array[(1 << 20) + 9 :][: 3 << 20]).token)
        peer.recv_notice()
        peer.send(array)
    """
    with visitor(near, far, source) as (peer, _):
        peer.write(noise(3 << 20), peer.recv(), notice=b"").wait()
        parts = [blank((1 << 20) + 9), noise(3 << 20), blank((1 << 20) - 9)]
        assert np.array_equal(peer.recv(), np.concatenate(parts))


@pytest.mark.parametrize("shared", [False, True])
def test_a_transfer_outlives_its_array_its_handle_and_its_peer(
    near: Daemon, far: Daemon, shared: bool
) -> None:
    with mpxy.listen(1, socket=far.socket) as listener:
        ours = mpxy.connect(far.address, 1, socket=near.socket, timeout=PATIENCE)
        theirs = listener.accept()
    ours.start_send(noise(40 << 20, shared=shared))
    del ours
    gc.collect()
    litter = np.ones(40 << 20, np.uint8)
    (got,) = theirs
    assert np.array_equal(got, noise(40 << 20)) and litter.all()


def test_a_buffer_is_held_during_a_transfer_and_free_right_after(pair: Pair, far: Daemon) -> None:
    for _ in range(20):
        sent, out = bytearray(LONG), mmap.mmap(-1, LONG)
        sending = pair[0].start_send(sent)
        with pytest.raises(BufferError):
            sent.clear()
        pair[1].recv(out)
        sending.wait()
        with mpxy.expose(out, socket=far.socket) as exposure:
            with pytest.raises(BufferError):
                out.close()
            pair[0].write(sent, exposure.token, notice=b"").wait()
            sent.clear()
        out.close()


def test_what_numpy_itself_would_let_go_is_held_too(pair: Pair) -> None:
    array, mapped = np.zeros(2 * LONG), mmap.mmap(-1, LONG)
    pair[0].start_send(array[LONG:])
    pair[0].start_send(np.ndarray(LONG, "u1", mapped))
    with pytest.raises(ValueError, match="resize"):
        array.resize(0, refcheck=False)
    with pytest.raises(BufferError):
        mapped.close()


def test_an_array_is_let_go_after_a_failure(pair: Pair) -> None:
    array = noise(LONG)
    alive, sending = weakref.ref(array), pair[0].start_send(array)
    del array
    pair[1].abort()
    with pytest.raises(mpxy.ConnectionLost):
        sending.wait()
    assert alive() is None


def test_registered_memory_is_registered_once(tmp_path: Path) -> None:
    def regions() -> int:
        return int(sum(client["regions"] for client in daemon.status()["clients"]))

    with Daemon(tmp_path) as daemon, connected(daemon, daemon) as (peer, _):
        array, exposure = noise(4, 100), mpxy.expose(blank(100), socket=daemon.socket)
        before = regions()
        peer.write(array[0], exposure.token).wait()
        assert regions() == before
        with mpxy.register(array):
            for row in array:
                peer.write(row, exposure.token).wait()
            assert regions() == before + 1
        until(lambda: regions() == before)


def test_nothing_stays_behind_in_the_process_or_the_daemon(tmp_path: Path) -> None:
    source = """
        import time
        def census():
            return [len(os.listdir(f"/proc/self/{what}")) for what in ("fd", "task")]
        def use():
            with mpxy.listen(1) as listener, mpxy.connect(listener.address, 1, timeout=90) as ours:
                theirs = listener.accept()
                for array in (mpxy.empty(1 << 18), np.zeros(1 << 18)):
                    ours.start_send(array)
                    ours.write(array, mpxy.expose(array).token, ranges=[])
                    theirs.recv()
        before = census()
        for _ in range(5):
            use()
        while census() != before:
            time.sleep(0.01)
        print("clean", flush=True)
        time.sleep(999)
    """
    with Daemon(tmp_path) as daemon, program(daemon, source) as process:
        assert process.stdout and process.stdout.readline() == "clean\n"
        until(lambda: not daemon.status()["clients"])


def test_forked_children_neither_hang_nor_disturb_the_parent(near: Daemon, far: Daemon) -> None:
    source = """
        import gc, threading, warnings
        warnings.simplefilter("ignore")
        shared, listener = mpxy.empty(1 << 18, "u1"), mpxy.listen(2)
        shared[:] = 7
        exposure, stop = mpxy.expose(shared), threading.Event()
        def stream():
            while not stop.is_set():
                peer.send(shared)
                peer.send(np.full(1 << 18, 7, "u1"))
        busy = threading.Thread(target=stream)
        busy.start()
        for service in range(10, 18):
            sending = peer.start_send(shared)
            if os.fork() == 0:
                for call in (peer.recv, listener.accept, lambda: peer.send(b"")):
                    try:
                        call()
                        os._exit(3)
                    except mpxy.Forked:
                        pass
                for thing in (peer, listener, exposure):
                    thing.close()
                del peer, listener, exposure, sending, thing, call
                gc.collect()
                with mpxy.listen(service) as own, mpxy.connect(own.address, service, timeout=90) as to:
                    to.start_send(shared)
                    assert (own.accept().recv() == 7).all()
                sys.exit(0)
            assert os.wait()[1] == 0
        stop.set()
        busy.join()
        peer.close()
    """
    with visitor(near, far, source) as (peer, process):
        arrived = [bool((array == 7).all()) for array in peer]
        assert len(arrived) >= 8 and all(arrived)
        assert process.wait(PATIENCE) == 0


def test_the_interpreter_exits_with_threads_still_waiting(near: Daemon, far: Daemon) -> None:
    source = """
        import threading
        def spin():
            while True:
                mpxy.expose(np.zeros(1 << 16))
        for target in (mpxy.listen(3).accept, spin):
            threading.Thread(target=target, daemon=True).start()
        peer.send(mpxy.expose(np.zeros(1 << 20)).token)
        peer.recv()
    """
    with visitor(near, far, source) as (peer, process):
        token = peer.recv()
        peer.send(b"leave")
        with pytest.raises(mpxy.Error):
            while True:
                peer.write(np.ones(1 << 20), token).wait()
        assert process.wait(PATIENCE) == 0
