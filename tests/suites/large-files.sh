#!/usr/bin/env bash
# A file of 2 GiB crosses two daemons with each kind of memory on each side, and a stream of over
# 4 GiB crosses between pipes.
# shellcheck source=tests/suites/lib.sh
source "$(dirname "$0")/lib.sh"

# The receiver waits until its file is on disk. Memory keeps a slow disk out of the test's time.
files=$work
if [ "$(df --output=avail -B 1G /dev/shm | tail -n 1)" -gt 8 ]; then
    files=$(mktemp -d -p /dev/shm)
    defer rm -rf "$files"
fi

start_daemon near
start_daemon far

# The period is no multiple of any piece's size, so a piece in the wrong place shows.
head -c $((16 * 1024 * 1024 + 13)) /dev/urandom >"$work/period"
repeated() { for _ in $(seq "$1"); do cat "$work/period"; done; }
repeated 128 >"$files/large"
truncate -s 2G "$files/large"

for from in shared ordinary; do
    for to in shared ordinary; do
        step "2 GiB from $from to $to memory"
        COPY=$files/copy transfer near far "$files/large" "$from" "$to"
    done
done

step "4 GiB and more between pipes"
mkfifo "$work/out"
spawn recv "$mpxyd" recv --socket "$(socket_of far)" --service 1 --memory ordinary "$work/out"
compare() { repeated 257 | cmp - "$work/out"; }
spawn compare compare
wait_for_text recv listening
repeated 257 | within "$mpxyd" send --socket "$(socket_of near)" --to "$(listen_of far)" --service 1 -
reap recv || fail "recv"
reap compare || fail "the stream differs"
[ "$(counter_of far bytes_in)" -gt $((8 << 30)) ] || fail "the daemon counted too few bytes"
step "passed"
