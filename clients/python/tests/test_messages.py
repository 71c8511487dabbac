"""Arrays, bytes and tensors arrive as they were sent."""

import array
import ctypes
import gc
import json
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np
import pytest

import mpxy
from rig import LONG, Daemon, Pair, blank, connected, noise

RECORD = np.dtype([("a", ">i2"), (("title", "b"), "f4", (2, 3)), ("c", [("d", "S3"), ("é", "?")])])
DTYPES: list[Any] = [
    *["?", "i1", "u2", ">i4", "i8", "f2", "f4", ">f8", "g", "c8", "c16", "S5", "U3", "V7"],
    *["M8[ns]", "m8[3D]", RECORD, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn],
]


def carry(pair: Pair, data: Any, out: Any = None) -> Any:
    sending = pair[0].start_send(data)
    result = pair[1].recv(out)
    sending.wait()
    return result


def assert_same(got: Any, sent: Any) -> None:
    assert (type(got), got.dtype, got.shape) == (np.ndarray, sent.dtype, sent.shape)
    assert got.tobytes() == sent.tobytes()


class OnlyDLPack:
    def __init__(self, source: Any) -> None:
        self.source = source

    def __dlpack__(self, **options: Any) -> Any:
        return self.source.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self) -> Any:  # type: ignore[override]
        return self.source.__dlpack__()


class Patched(OnlyDLPack):
    """NumPy's tensor with one byte of its description changed, to what NumPy cannot export."""

    def __init__(self, source: Any, offset: int, value: int) -> None:
        self.source, self.offset, self.value = source, offset, value

    def __dlpack__(self, **_: Any) -> Any:
        capsule = self.source.__dlpack__()
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint8.from_address(tensor + self.offset).value = self.value
        return capsule


@pytest.mark.parametrize("count", [6, LONG])
def test_every_plain_dtype(pair: Pair, count: int) -> None:
    for dtype in DTYPES:
        sent = noise(count * np.dtype(dtype).itemsize).view(dtype)
        assert_same(carry(pair, sent), sent)


@pytest.mark.parametrize("side", [4, 64])
def test_every_layout_into_every_layout(pair: Pair, side: int) -> None:
    cube = np.arange(side**3, dtype=np.int64).reshape(side, side, side)
    spread = np.broadcast_to(cube[0], cube.shape)
    for sent in [cube, cube.T, cube[::-1], cube.transpose(1, 0, 2), cube[:, ::2], spread]:
        assert_same(carry(pair, sent), sent)
        wide = np.full((*sent.shape, 2), -1)
        for out in [np.zeros_like(sent, order="C"), np.zeros_like(sent, order="F"), wide[..., 0]]:
            assert carry(pair, sent, out) is out
            assert_same(out, sent)
        assert (wide[..., 1] == -1).all()


def test_scalars_and_empty_arrays(pair: Pair) -> None:
    for sent in [np.array(3.5), np.zeros((3, 0, 2), "i2"), mpxy.empty(0, "f4")]:
        assert_same(carry(pair, sent), sent)
        assert_same(carry(pair, sent, np.empty_like(sent)), sent)
    assert_same(carry(pair, np.float32(2)), np.array(2, "f4"))
    assert carry(pair, b"") == carry(pair, bytearray()) == b""


@pytest.mark.parametrize("from_shared", [False, True])
@pytest.mark.parametrize("into_shared", [False, True])
def test_sizes_around_every_limit(pair: Pair, from_shared: bool, into_shared: bool) -> None:
    for size in [1, 32 << 10, LONG - 1, LONG, 1 << 20, (1 << 20) + 1, (17 << 20) + 3]:
        for way in (pair, pair[::-1]):
            sent, room = noise(size + 5, shared=from_shared), blank(size + 9, shared=into_shared)
            carry(way, sent[5:], room[3:-6])
            assert np.array_equal(room[3:-6], sent[5:])
            assert not room[:3].any() and not room[-6:].any()


def test_a_message_of_more_requests_than_a_queue_holds(pair: Pair) -> None:
    sent = np.arange((530 << 20) // 8)
    assert np.array_equal(carry(pair, sent), sent)


def test_within_one_daemon(near: Daemon) -> None:
    with connected(near, near) as pair:
        for shared in (False, True):
            sent = noise(3 << 20, shared=shared)
            assert_same(carry(pair, sent, blank(3 << 20, shared=shared)), sent)


@pytest.mark.parametrize("size", [1, LONG + 7])
def test_bytes_and_buffers(pair: Pair, size: int) -> None:
    data = noise(size).tobytes()
    for sent in (data, bytearray(data), memoryview(data + data)[:size]):
        got = carry(pair, sent)
        assert type(got) is bytes and got == data
    assert carry(pair, memoryview(data)[::-1]) == data[::-1]
    assert carry(pair, data, bytearray(size)) == data
    assert_same(carry(pair, array.array("d", range(size))), np.arange(size, dtype="d"))
    columns = np.arange(size * 2).reshape(2, size).T
    assert carry(pair, columns, bytearray(columns.nbytes)) == columns.tobytes()
    assert_same(carry(pair, columns.tobytes(), np.zeros((size, 2), int)), columns)


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_dlpack_both_ways(pair: Pair, wrap: type[OnlyDLPack]) -> None:
    for dtype in ["?", "i1", "u4", "f2", "f8", "c8"]:
        whole = (np.arange(600 * 500) % 127).astype(dtype).reshape(600, 500)
        for sent in (whole, whole.T, whole[5:9, ::-3], whole[:0], whole[3, 4, ...]):
            assert_same(carry(pair, wrap(sent)), sent)
            out = np.zeros_like(sent)
            carry(pair, sent, wrap(out))
            assert_same(out, sent)


def test_dlpack_types_that_numpy_lacks_and_other_devices(pair: Pair) -> None:
    sent = np.array([1.5, -2, 3e30], ml_dtypes.bfloat16)
    assert_same(carry(pair, Patched(sent.view("u2"), offset=20, value=4)), sent)
    with pytest.raises(ValueError, match="CPU"):
        pair[0].send(Patched(np.zeros(3), offset=8, value=2))
    with pytest.raises(TypeError, match="DLPack type 99"):
        pair[0].send(Patched(np.zeros(3), offset=20, value=99))


def test_a_tensor_is_given_back_to_its_producer(pair: Pair) -> None:
    sent = noise(LONG)
    alive = weakref.ref(sent)
    carry(pair, OnlyDLPack(sent))
    del sent
    gc.collect()
    assert alive() is None


def test_fields_that_were_left_out_neither_travel_nor_change(pair: Pair) -> None:
    table = np.array([(1, 777), (2, 888)], [("shown", "i8"), ("secret", "i8")])
    assert carry(pair, table[["shown"]]).view("i8").tolist() == [1, 0, 2, 0]
    out = np.array([(0, 5), (0, 6)], table.dtype)
    carry(pair, table[["shown"]], out[["shown"]])
    assert out.tolist() == [(1, 5), (2, 6)]


def test_what_is_not_plain_data_is_refused(pair: Pair) -> None:
    objects = np.array([None])
    refused: list[Any] = [objects, objects.data, np.zeros(1, [("a", "O")])]
    refused += ["text", [1], None, np.ma.masked_array([1], [True])]
    for data in refused:
        with pytest.raises(TypeError):
            pair[0].send(data)
    with pytest.raises(TypeError):
        pair[1].recv(objects)
    with pytest.raises(TypeError):
        mpxy.empty(3, object)


@pytest.mark.parametrize("count", [4, LONG])
def test_a_wrong_out_leaves_the_message(pair: Pair, count: int) -> None:
    sent = np.arange(count, dtype="i4")
    pair[0].start_send(sent)
    frozen = np.zeros(count, "i4")
    frozen.flags.writeable = False
    wrong: list[Any] = [np.zeros(count, "f4"), np.zeros((1, count), "i4"), bytearray(3)]
    for out in [*wrong, frozen, OnlyDLPack(frozen), bytes(count * 4)]:
        with pytest.raises(ValueError, match="does not fit|read-only"):
            pair[1].recv(out)
    assert_same(pair[1].recv(), sent)


def test_max_bytes_bounds_what_recv_allocates(near: Daemon, far: Daemon) -> None:
    with connected(near, far, max_bytes=LONG) as pair:
        sending = pair[0].start_send(noise(LONG + 1))
        with pytest.raises(mpxy.TooLarge, match=f"{LONG + 1} bytes .* max_bytes of {LONG}"):
            pair[1].recv()
        with pytest.raises(mpxy.Refused, match="max_bytes"):
            sending.wait()
        assert_same(carry(pair, noise(LONG)), noise(LONG))
        assert_same(carry(pair, noise(LONG + 1), blank(LONG + 1)), noise(LONG + 1))


def test_a_header_that_lies_is_an_error_and_allocates_nothing(pair: Pair) -> None:
    fields = {"itemsize": 8, "fields": [["a", "|O", 0]]}
    headers: list[Any] = [
        *[["|O", [1], "C"], ["|O8", [1], "C"], [fields, [1], "C"], ["T", [1], "C"]],
        *[["<f8", [1 << 40], "C"], ["<f8", [-1, -1], "C"], ["<f8", [1.0], "C"], ["<f8", [1], "K"]],
        *[["<f8", [1] * 99, "C"], [["<f4", [2]], [1], "C"], ["<f3", [1], "C"], ["<f8", 1, "C"], 7],
        *[[{"itemsize": 1 << 80, "fields": []}, [1], "C"], [{"itemsize": 8, "fields": [1]}, [], 0]],
    ]
    cases = [(json.dumps(header).encode(), 8) for header in headers]
    cases += [(b"[" * 60000, 8), (b"\xff\x80", 8), (b"token", 8)]
    cases += [(b'["<U0", [1000000000000], "C"]', 0), (b'["<f8", [0, %d], "C"]' % (1 << 70), 0)]
    for label, size in cases:
        pair[0]._native.send(label, bytes(size))
        with pytest.raises(mpxy.ProtocolError):
            pair[1].recv()
    assert carry(pair, b"still here") == b"still here"


def test_order_holds_across_sizes_and_past_the_window(pair: Pair) -> None:
    sizes = [1, LONG - 1, 300, LONG, LONG - 1] * 40
    sends = [pair[0].start_send(np.full(size, n, np.uint8)) for n, size in enumerate(sizes)]
    for n, size in enumerate(sizes):
        got = pair[1].recv(blank(size, shared=n % 3 == 0))
        assert (got == n).all()
    for send in sends:
        send.wait()


def test_a_sender_stops_at_the_window_and_loses_nothing(pair: Pair) -> None:
    message = noise(100 << 10)
    sends = [pair[0].start_send(message) for _ in range(60)]
    sends[30].wait()
    with pytest.raises(TimeoutError):
        pair[0].send(b"taken back", timeout=0.2)
    assert not sends[-1].done()
    pair[0].start_send(b"last")
    for _ in sends:
        assert_same(pair[1].recv(), message)
    assert pair[1].recv() == b"last"


def test_threads_share_a_peer_in_both_directions(pair: Pair) -> None:
    start = threading.Barrier(8)

    def send(peer: mpxy.Peer, first: int) -> None:
        start.wait()
        for n in range(first, first + 30):
            peer.send(np.full(LONG if n % 3 else 9, n, np.uint8))

    def receive(peer: mpxy.Peer) -> list[int]:
        start.wait()
        return [int(np.unique(peer.recv()).item()) for _ in range(30)]

    with ThreadPoolExecutor(8) as pool:
        sends = [pool.submit(send, peer, first) for peer in pair for first in (0, 30)]
        for one, other in [(pool.submit(receive, p), pool.submit(receive, p)) for p in pair]:
            assert sorted(one.result() + other.result()) == list(range(60))
        for done in sends:
            done.result()
