"""Moves a prompt's pages of a paged key-value cache from a prefill process to a decode process.

python kv_cache.py                        # both processes, through this host's daemon

python kv_cache.py --decode               # on 192.0.2.2
python kv_cache.py --prefill 192.0.2.2    # on another host
"""

import argparse
import subprocess
import sys
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import mpxy

SERVICE = 5000
LAYERS, PAGES = 8, 512
PAGE = (2, 16, 4, 128)  # Keys and values, tokens, heads, and a head's size: 32 KiB of float16.
PROMPT_PAGES = 256


def allocate(seed: int) -> list[tuple[int, int]]:
    """A prompt's (layer, page) pairs, which lie wherever the allocator had room."""
    pages = np.random.default_rng(seed).permutation(PAGES)[:PROMPT_PAGES]
    return [(layer, int(page)) for layer in range(LAYERS) for page in pages]


def attention(block: int) -> NDArray[Any]:
    """Stands in for the model, so that the decoder can check what it got."""
    return np.random.default_rng(block).integers(-999, 999, PAGE).astype(np.float16)


def prefill(host: str) -> None:
    """Computes the pages, and writes them straight into the decoder's cache."""
    cache = mpxy.empty((LAYERS, PAGES, *PAGE), np.float16)
    ours = allocate(seed=1)
    for block, place in enumerate(ours):
        cache[place] = attention(block)

    with mpxy.connect(host, SERVICE) as peer:
        token, theirs = peer.recv(), peer.recv()
        began = time.perf_counter()
        peer.write(cache, token, local=ours, remote=theirs, notice=b"prompt 1").wait()
        milliseconds = (time.perf_counter() - began) * 1000
    print(f"prefill: wrote {len(ours)} blocks in {milliseconds:.0f} ms")


def decode(listener: mpxy.Listener) -> None:
    """Says which pages are free for the prompt, and waits until they are filled."""
    cache = mpxy.empty((LAYERS, PAGES, *PAGE), np.float16)
    ours = allocate(seed=2)
    with mpxy.expose(cache) as exposure, listener.accept(timeout=300) as peer:
        peer.send(exposure.token)
        peer.send(np.array(ours))
        notice = peer.recv_notice()

    if not all(np.array_equal(cache[place], attention(b)) for b, place in enumerate(ours)):
        sys.exit("decode: the cache is wrong")
    print(f"decode: all {len(ours)} blocks of {notice.decode()} are right")


def main() -> None:
    """Runs one side, or both."""
    parser = argparse.ArgumentParser(description="Moves a paged key-value cache.")
    parser.add_argument("--decode", action="store_true", help="only wait for a prefill process")
    parser.add_argument("--prefill", metavar="HOST[:PORT]", help="only send to that daemon")
    args = parser.parse_args()
    if args.prefill:
        prefill(args.prefill)
        return
    with mpxy.listen(SERVICE) as listener:
        if args.decode:
            decode(listener)
            return
        with subprocess.Popen([sys.executable, __file__, "--prefill", listener.address]) as other:
            decode(listener)
        sys.exit(other.returncode)


if __name__ == "__main__":
    try:
        main()
    except mpxy.Error as error:
        sys.exit(f"kv_cache.py: {error}")
