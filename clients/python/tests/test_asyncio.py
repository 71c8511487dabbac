"""The calls of `mpxy.aio`."""

import asyncio
import inspect

import numpy as np
import pytest

import mpxy
from rig import LONG, PATIENCE, Daemon, blank, noise, services


async def join(near: Daemon, far: Daemon) -> tuple[mpxy.aio.Peer, mpxy.aio.Peer]:
    service = next(services)
    async with mpxy.aio.listen(service, socket=far.socket) as listener:
        connecting = mpxy.aio.connect(far.address, service, socket=near.socket, timeout=PATIENCE)
        return await asyncio.gather(connecting, asyncio.create_task(listener.accept()))


def test_the_calls_are_the_same() -> None:
    def calls(kind: type) -> dict[str, object]:
        public = [(n, f) for n, f in inspect.getmembers(kind, callable) if not n.startswith("_")]
        return {name: inspect.signature(call).parameters for name, call in public}

    for name in mpxy.aio.__all__:
        ours, theirs = getattr(mpxy.aio, name), getattr(mpxy, name)
        if inspect.isclass(ours):
            assert calls(ours) == calls(theirs)
        else:
            assert inspect.signature(ours).parameters == inspect.signature(theirs).parameters


def test_one_loop_serves_many_peers(near: Daemon, far: Daemon) -> None:
    service = next(services)

    async def echo(listener: mpxy.aio.Listener) -> None:
        async with listener.accept() as peer:
            async for message in peer:
                await peer.send(message)

    async def ask(seed: int) -> None:
        async with mpxy.aio.connect(far.address, service, socket=near.socket, timeout=None) as peer:
            for size in (1, 3 << 20, 5000):
                await peer.send(noise(size, seed=seed))
                assert np.array_equal(await peer.recv(blank(size)), noise(size, seed=seed))

    async def main() -> None:
        async with mpxy.aio.listen(service, socket=far.socket) as listener:
            await asyncio.gather(*map(ask, range(8)), *(echo(listener) for _ in range(8)))

    asyncio.run(main())


def test_blocks_and_notices(near: Daemon, far: Daemon) -> None:
    async def main() -> None:
        ours, theirs = await join(near, far)
        source, target, back = noise(3000, 64), blank(3000, 64, shared=True), blank(3000, 64)
        async with ours, theirs, mpxy.aio.expose(target, socket=far.socket) as exposure:
            await theirs.send(exposure.token)
            token, notice = await ours.recv(), asyncio.create_task(theirs.recv_notice())
            await ours.write(source, token, remote=range(2999, -1, -1), notice=b"in")
            assert await notice == b"in"
            await ours.read(back, token).wait(PATIENCE)
        assert np.array_equal(back, source[::-1])

    asyncio.run(main())


def test_cancelling_and_timeouts_lose_nothing(near: Daemon, far: Daemon) -> None:
    async def main() -> None:
        ours, theirs = await join(near, far)
        with pytest.raises(mpxy.Timeout):
            await theirs.recv(timeout=0.02)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ours.send(noise(LONG)), 0.02)
        await ours.send(b"first")
        assert await theirs.recv() == b"first"

        for seed in range(10):
            ours.start_send(noise(4 << 20, seed=seed))
        received, cancelled = 0, 0
        while received < 10:
            task = asyncio.create_task(theirs.recv())
            await asyncio.sleep(0)
            task.cancel()
            try:
                assert np.array_equal(await task, noise(4 << 20, seed=received))
                received += 1
            except asyncio.CancelledError:
                cancelled += 1
                await asyncio.sleep(0.001)
        assert cancelled

        waiting = asyncio.create_task(theirs.recv())
        ours.abort()
        with pytest.raises(mpxy.ConnectionLost):
            await waiting

    asyncio.run(main())


def test_the_loop_runs_while_the_daemon_is_stopped(near: Daemon, far: Daemon) -> None:
    async def main() -> None:
        ours, theirs = await join(near, far)
        async with ours, theirs:
            with near.stopped():
                sending = asyncio.create_task(ours.send(noise(LONG)))
                exposing = asyncio.create_task(mpxy.aio.expose(blank(1), socket=near.socket))
                await asyncio.sleep(0.1)
                assert not sending.done() and not exposing.done()
            assert np.array_equal(await theirs.recv(), noise(LONG))
            await sending
            await (await exposing).close()

    asyncio.run(main())
