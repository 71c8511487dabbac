"""Two daemons serve most tests. One has the least limits, so nothing can assume the defaults."""

from collections.abc import Iterator

import pytest

from rig import Daemon, Pair, connected


@pytest.fixture(scope="session")
def near(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    with Daemon(tmp_path_factory.mktemp("near")) as daemon:
        yield daemon


@pytest.fixture(scope="session")
def far(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Daemon]:
    with Daemon(tmp_path_factory.mktemp("far"), "max_message_mb=1") as daemon:
        yield daemon


@pytest.fixture
def pair(near: Daemon, far: Daemon) -> Iterator[Pair]:
    with connected(near, far) as peers:
        yield peers
