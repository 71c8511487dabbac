"""Reading and writing a peer's array."""

import gc
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import mpxy
from rig import Daemon, Pair, blank, connected, noise, until

KINDS = pytest.mark.parametrize(
    ("ours_shared", "theirs_shared"), [(a, b) for a in (False, True) for b in (False, True)]
)


@KINDS
def test_thousands_of_scattered_blocks_each_way(
    pair: Pair, far: Daemon, ours_shared: bool, theirs_shared: bool
) -> None:
    ours, theirs = noise(6000, 1000, shared=ours_shared), blank(7000, 1000, shared=theirs_shared)
    random = np.random.default_rng(1)
    local, remote = random.permutation(6000)[:5000], random.permutation(7000)[:5000]
    expected = np.zeros_like(theirs)
    expected[remote] = ours[local]
    with mpxy.expose(theirs, socket=far.socket) as exposure:
        pair[1].send(exposure.token)
        token = pair[0].recv()
        assert (token.shape, token.dtype, token.writable) == ((7000, 1000), np.uint8, True)

        writing = pair[0].write(ours, token, local=local, remote=remote, notice=b"written")
        assert pair[1].recv_notice() == b"written"
        assert np.array_equal(theirs, expected)
        writing.wait()

        back = blank(5000, 1000, shared=ours_shared)
        reading = pair[0].read(back, token, remote=remote, notice=b"")
        assert pair[1].recv_notice() == b""
        theirs[...] = 0
        reading.wait()
        assert np.array_equal(back, ours[local])


@KINDS
def test_a_whole_array_longer_than_a_message_at_an_odd_address(
    pair: Pair, far: Daemon, ours_shared: bool, theirs_shared: bool
) -> None:
    size = (17 << 20) + 1
    ours, room = noise(size, shared=ours_shared), blank(size + 5000, shared=theirs_shared)
    with mpxy.expose(room[4099:][:size], socket=far.socket) as exposure:
        back = blank(size, shared=ours_shared)
        # No waiting in between: a read sees the write before it, and not the one after.
        pair[0].write(ours, exposure.token)
        pair[0].read(back, exposure.token)
        pair[0].write(~ours, exposure.token).wait()
    assert np.array_equal(back, ours) and np.array_equal(room[4099:][:size], ~ours)
    assert not room[:4099].any() and not room[4099 + size :].any()


def test_a_list_moves_while_neither_side_makes_a_call(pair: Pair, far: Daemon) -> None:
    ours, theirs = np.arange(1, 8001), np.zeros(8000, int)
    with mpxy.expose(theirs, socket=far.socket) as exposure:
        pair[0].write(ours, exposure.token, remote=np.arange(8000)[::-1])
        until(lambda: np.array_equal(theirs, ours[::-1]))


def test_tuples_ranges_and_empty_lists(pair: Pair, far: Daemon) -> None:
    ours, theirs = np.arange(24.0).reshape(4, 6), np.zeros((2, 3, 6))
    with mpxy.expose(theirs, socket=far.socket) as exposure:
        token = pickle.loads(pickle.dumps(mpxy.Token(bytes(exposure.token))))
        pair[0].write(ours, token, local=[3, 0], remote=[(1, 2), (0, 1)]).wait()
        pair[0].write(ours.T, token, ranges=[(8, 0, 16), (0, 0, 0)]).wait()
        pair[0].write(ours, token, local=[], remote=[], notice=b"nothing").wait()
        pair[0].read(ours, token, ranges=[]).wait()
    expected = np.zeros_like(theirs)
    expected[1, 2], expected[0, 1], expected[0, 0, :2] = ours[3], ours[0], (6, 12)
    assert np.array_equal(theirs, expected)
    assert pair[1].recv_notice() == b"nothing"
    with mpxy.expose(np.zeros(0), socket=far.socket) as exposure:
        pair[0].write(np.zeros(0), exposure.token).wait()


def test_a_bad_list_is_refused_before_anything_moves(pair: Pair, far: Daemon) -> None:
    ours, theirs = noise(4, 8), blank(5, 8)
    cases: list[tuple[type[Exception], dict[str, Any]]] = [
        (IndexError, {"local": [0, 4], "remote": [0, 1]}),
        (IndexError, {"local": [0, 1], "remote": [0, 5]}),
        (IndexError, {"local": [0], "remote": [-1]}),
        (IndexError, {"local": [(0, 0, 0)], "remote": [0]}),
        (IndexError, {"local": 0, "remote": 0}),
        (TypeError, {"local": [0.0], "remote": [0]}),
        (TypeError, {"local": [True], "remote": [0]}),
        (TypeError, {"local": [0], "ranges": [(0, 0, 1)]}),
        (ValueError, {"local": [0, 1], "remote": [0]}),
        (ValueError, {"local": [(0, 0)], "remote": [0]}),
        (ValueError, {"local": [0]}),
        (ValueError, {"remote": [0]}),
        (ValueError, {"ranges": [(0, 0, 8), (0, 39, 2)]}),
        (ValueError, {"ranges": np.array([(2**64 - 1, 0, 2)], np.uint64)}),
        (ValueError, {"ranges": [0, 0, 8]}),
        (ValueError, {"ranges": [(0, 0, 8)], "notice": bytes(65537)}),
        (ValueError, {}),
    ]
    with mpxy.expose(theirs, socket=far.socket) as exposure:
        for error, arguments in cases:
            with pytest.raises(error):
                pair[0].write(ours, exposure.token, **arguments)
        with pytest.raises(ValueError, match="int8"):
            pair[0].write(ours.view("i1"), exposure.token, local=[0], remote=[0])
        with pytest.raises(ValueError, match="contiguous"):
            pair[0].read(blank(8, 5).T, exposure.token)
        pair[0].read(ours, exposure.token, remote=range(4)).wait()
    assert not ours.any() and not theirs.any()
    with pytest.raises(ValueError, match="contiguous"):
        mpxy.expose(theirs[:, ::2], socket=far.socket)
    with pytest.raises(ValueError, match="writable=False"):
        mpxy.expose(b"frozen", socket=far.socket)
    with pytest.raises(ValueError, match="not a token"):
        mpxy.Token(b"junk")


@pytest.mark.parametrize("shared", [False, True])
def test_the_daemon_enforces_rights_and_bounds(near: Daemon, far: Daemon, shared: bool) -> None:
    room = noise(128, shared=shared)
    with mpxy.expose(room[:64], writable=False, socket=far.socket) as exposure:
        key = bytes(exposure.token)[:23]
        with connected(near, far) as (peer, _):
            got = blank(64)
            peer.read(got, exposure.token).wait()
            assert np.array_equal(got, room[:64])
            with pytest.raises(ValueError, match="reading only"):
                peer.write(got, exposure.token)
            with pytest.raises(mpxy.ConnectionLost, match="refused access"):
                peer.write(bytes(64), mpxy.Token(key[:2] + b"\1" + key[3:])).wait()
        with connected(near, far) as (peer, _), pytest.raises(mpxy.Error, match="refused access"):
            peer.read(bytearray(65), mpxy.Token(key[:3] + b"\x41" + key[4:])).wait()
    assert np.array_equal(room, noise(128))


@pytest.mark.parametrize("shared", [False, True])
def test_a_closed_exposure_is_out_of_reach(pair: Pair, far: Daemon, shared: bool) -> None:
    theirs = blank(64, shared=shared)
    with mpxy.expose(theirs, socket=far.socket) as exposure:
        token = exposure.token
    pair[0].write(noise(64), token, notice=b"never")
    with pytest.raises(mpxy.ConnectionLost):
        pair[1].recv_notice()
    # Nobody waited for the write, so this is where its failure must show.
    with pytest.raises(mpxy.ConnectionLost, match="refused access"):
        pair[0].close()
    assert not theirs.any()


def test_a_token_that_was_sent_keeps_its_array(pair: Pair, far: Daemon) -> None:
    pair[1].send(mpxy.expose(noise(1 << 20), socket=far.socket).token)
    gc.collect()
    got = blank(1 << 20)
    pair[0].read(got, pair[0].recv()).wait()
    assert np.array_equal(got, noise(1 << 20))


def test_notices_pass_messages_that_nobody_takes(pair: Pair, far: Daemon) -> None:
    for _ in range(50):
        pair[0].start_send(bytes(100 << 10))
    with mpxy.expose(blank(1), socket=far.socket) as exposure:
        for n in range(100):
            pair[0].write(b"x", exposure.token, notice=bytes([n]) * 60000)
        for n in range(100):
            assert pair[1].recv_notice() == bytes([n]) * 60000


def test_one_daemon_with_eager_completions(tmp_path: Path) -> None:
    with Daemon(tmp_path, "mcm_eager_completion=1") as daemon, connected(daemon, daemon) as pair:
        for seed in range(6):
            ours, theirs = noise(4 << 20, seed=seed), blank(4 << 20, shared=seed % 2 == 0)
            with mpxy.expose(theirs, socket=daemon.socket) as exposure:
                pair[0].write(ours, exposure.token).wait()
                assert np.array_equal(theirs[::-4096], ours[::-4096])
