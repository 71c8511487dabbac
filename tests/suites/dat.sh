#!/usr/bin/env bash
# Debian's unmodified uDAPL test programs, through our DAT provider and two daemons on tcp.
# needs: dapl2-utils libdapl-dev iproute2 util-linux gcc
set -euo pipefail

# The programs use fixed ports, so they get a network of their own.
if [ "$(id -u)" -eq 0 ] && [ "${1:-}" != --inside ]; then
    exec unshare --net "$0" --inside
fi
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"
# shellcheck source=dat-lib.sh
source "$root/tests/suites/dat-lib.sh"
need_root
need_programs dtest dapltest ss cc
ip link set lo up

step "struct layouts and constants, against libdapl's headers"
"$bin_dir/examples/dat-layout" >"$work/layout.c"
[ "$(grep -c _Static_assert "$work/layout.c")" -gt 500 ] || fail "the layout check is incomplete"
cc -Wall -Wextra -Werror -fsyntax-only "$work/layout.c"
cc -Wall -Wextra -Werror -O1 -pthread -o "$work/calls" "$root"/tests/c/dat/*.c -ldat2

step "a missing daemon"
through server nobody mcm
start_side server dtest -P ia
if reap server; then fail "dtest ran without a daemon"; fi
[ "$(grep -cF "$(socket_of nobody)" "$work/server.log")" -eq 1 ] || fail "no one line names the socket"

host=127.0.0.2
start_daemon near listen=127.0.0.1:7468 allow_scm=1
start_daemon far listen=$host:7468 allow_scm=1
through client near mcm
through server far mcm

run_dtest "" "RCV RDMA read buffer contains"
for flag in -w -p -c -D -W; do run_dtest "$flag -b 65536 -B 100"; done
run_pair dtestcm "-c 1000" "ALL 1000 CONNECTED" "Connection Test Complete"
extensions=("IMMEDIATE_DATA test - PASSED" "CMP_SWAP test - PASSED" "FETCH_ADD test - PASSED")
run_pair dtestx "" "${extensions[@]}"

step "dtestx -q"
start_side server dtestx -P ia -q
judge server "DAT_IB_RDMA_READ"

for srq in 1 0; do
    step "dtestsrq -S $srq"
    start_side server dtestsrq -P ia -S $srq -c 8 -B 4
    wait_for_text server "server ready"
    start_side client dtestsrq -P ia -S $srq -c 8 -B 4 -h $host
    judge client "ALL 8 CONNECTED" "Test Complete"
    judge server "ALL 8 CONNECTED" "Test Complete"
done

start_dapltest
run_transactions 100
run_dapltest "Total WQE" -T T -i 20 -t 4 -w 8 -V client SR 65536 2 server SR 256
run_dapltest "Total WQE" -T T -i 20 -r client SR 256 server SR 256
run_dapltest "Bandwidth" -T P -i 200 -p 8 RW 65536
run_dapltest "Bandwidth" -T P -i 200 -p 4 RR 4096
end_dapltest

step "dapltest -T L"
start_side client dapltest -T L -D ia -m 100
judge client {IAs\ opened,{PZs,CNOs,EVDs,EPs,PSPs,LMRs}\ created}": 100" "recv buffers posted" "LMR of"

for cm in scm ucm; do
    step "with $cm, into adopted memory"
    through client near $cm
    through server far $cm
    run_dtest "-b 65536 -B 20" "RCV RDMA read buffer contains"
done
run_pair dtestx "" "${extensions[@]}"

for cm in mcm scm; do
    step "the other calls, with $cm"
    through client near $cm
    start_side client "$work/calls"
    judge client "all passed"
done

step "400 opens"
start_side client "$work/calls" leaks
judge client "all passed"

step "the daemon's death"
start_side client "$work/calls" death
wait_for_text client "ready"
stop near KILL
reap client || fail "the daemon's death was not survived"
step "passed"
