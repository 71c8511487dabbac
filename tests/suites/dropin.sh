#!/usr/bin/env bash
# `mpxyd run`, and rdma-core's programs, qperf and our own under it. ONLY=REGEX picks pairs.
# needs: iproute2 jq util-linux gcc binutils libibverbs-dev librdmacm-dev ibverbs-utils rdmacm-utils qperf runsc
# shellcheck disable=SC2016 source=dropin-lib.sh
source "$(dirname "$0")/dropin-lib.sh"
need_programs cc nm unshare ibv_devinfo rping qperf runsc
start_hosts

# ends_with STATUS PATTERN COMMAND...
ends_with() {
    local status=0
    within "$work/on" a "${@:3}" >"$work/command.log" 2>&1 || status=$?
    [ "$status" -eq "$1" ] || fail "status $status from ${*:3}"
    shows command "$2"
}

step "mpxyd run"
ends_with 7 '^a b\|--socket$' mpxyd run sh -c 'echo "$1|$2"; exit 7' sh 'a b' --socket
ends_with 127 'cannot run no-such-program' mpxyd run -- no-such-program
ends_with 1 'mpxyd --set listen=' mpxyd run --socket nowhere -- true
ends_with 255 '^mpxyd: no RDMA device: no daemon at nowhere' mpxyd run -- env MPXYD_SOCKET=nowhere ibv_devinfo
ends_with 0 mpxy0 env HOME=/nonexistent TMPDIR="$work/home" mpxyd run -- ibv_devices
ends_with 0 mpxy0 sh -c 'eval "$(mpxyd run --socket '"$(socket_of b)"' --lib-dir lib --print-env)"; cd /; ibv_devices'
ends_with 0 'PORT_ACTIVE' mpxyd run -- ibv_devinfo -v
shows command "GID\[ *0\]:.*::ffff:${address[a]}, RoCE v2"

step "every name of the system's libraries, with its version"
names() { nm -D --defined-only "$@" | awk '$2 != "A" { print $3 }' | sed 's/@@IBVERBS_PRIVATE.*//' | grep -v '[^@]@[^@]' | sort; }
missing=$(comm -23 <(names "$(cc -print-file-name=libibverbs.so)" "$(cc -print-file-name=librdmacm.so)") \
    <(names "$work/home/lib/libibverbs.so.1"))
[ -z "$missing" ] || fail "not exported: $missing"

for options in '-g 0' '-e' '-g 0 -N -s 100000 -n 20'; do
    # shellcheck disable=SC2086
    pair 1600000 '[0-9]+ iters' ibv_rc_pingpong -c -n 200 $options -- + "$H"
    ! grep -s 'invalid data' "$work/server.log" || fail "the pingpong's data was wrong"
done
pair 1600000 '200 iters' ibv_srq_pingpong -g 0 -c -n 200 -- + "$H"
pair 400000 '200 iters' ibv_ud_pingpong -g 0 -c -n 200 -s 1024 -- + "$H"
pair 400000 '200 iters' ibv_ud_pingpong -e -n 200 -s 1024 -- + "$H"
pair 20000 'rdma-ping-9' rping -s -C 10 -V -S 1000 -- rping -c -a "$H" -C 10 -vV -S 1000
pair 20000 'rdma-ping-9' rping -s -q -C 10 -V -S 1000 -- rping -c -q -a "$H" -C 10 -vV -S 1000
pair 16000 'return status 0' ucmatose -c 8 -- + -s "$H"
pair 2000 'return status 0' ucmatose -m -- + -s "$H"
pair 2000 'return status 0' udaddy -- + -s "$H"
pair 32 'rdma_client: end 0' rdma_server -- rdma_client -s "$H"

if wanted "a report, and a port where nobody listens"; then
    serve rping -s -C 2 -S 1000
    call env MPXYD_REPORT=1 rping -c -a "$H" -C 2 -S 1000
    shows client '^mpxyd: rping\[[0-9]+\] posted 64 bytes in 4 requests, and received 64 bytes in 4 messages'
    reap server
    ends_with 255 'RDMA_CM_EVENT_REJECTED, error 8' mpxyd run -- rping -c -a "$H" -C 1
fi

if wanted qperf; then
    serve qperf
    for test in rc_bw rc_bi_bw rc_lat rc_rdma_{read,write}_{bw,lat} rc_rdma_write_poll_lat ud_lat ud_bw \
        rc_{compare_swap,fetch_add}_mr ver_rc_{compare_swap,fetch_add} '-cm1 rc_bw'; do
        # shellcheck disable=SC2086
        COUNTER=$([[ $test = ud_* ]] && echo ud_messages_in || echo requests) moving 10 call qperf "$H" -t 1 $test
        shows client '(bw|latency|msg_rate) += +[0-9.]*[1-9]'
    done
    stop server
fi

# Programs in namespaces of their own, with no network and no /sys or /dev.
contained=(unshare --user --map-root-user --pid --ipc --mount --net --uts --fork --kill-child
    sh -ec 'mount -t tmpfs none /sys; mount -t tmpfs none /dev; exec "$@"' sh)
pair 20000 'rdma-ping-9' "${contained[@]}" rping -s -C 10 -V -S 1000 -- \
    "${contained[@]}" rping -c -a "$H" -C 10 -vV -S 1000
# These two meet by TCP first, so they keep the host's network.
contained=("${contained[@]/--net/--cgroup}")
pair 1600000 '200 iters' "${contained[@]}" ibv_rc_pingpong -g 0 -c -n 200 -- + "$H"

if wanted "a client under gVisor"; then
    serve rping -s -C 10 -V -S 60000
    sandboxed() {
        within "$work/on" a runsc --rootless --ignore-cgroups --network=none --host-uds=open --overlay2=none \
            'do' "$@" 2>&1 | cat >"$work/client.log"
    }
    moving 1200000 sandboxed mpxyd run --socket "$(socket_of a)" -- rping -c -a "$H" -C 10 -V -S 60000
    reap server || fail "the server"
    spawn server "$work/on" b mpxyd recv --service 4791 copy
    wait_for_text server listening
    send=(mpxyd send --socket "$(socket_of a)" --to "$H" --service 4791 /bin/sh --memory)
    sandboxed "${send[@]}" ordinary || fail "sending ordinary memory"
    reap server
    cmp /bin/sh "$work/home/copy"
    ! sandboxed "${send[@]}" shared || fail "it sent shared memory"
    shows client 'as under gVisor: use ordinary memory'
fi

if wanted "adapter.c"; then
    compile adapter
    call adapter "$(socket_of a)" "$(socket_of a)"
    shows client '^passed'
    ! grep -E '^(skipped|mpxyd: cannot)' "$work/client.log" || [ -z "${CI:-}" ] || fail "adapter.c left something out"
    # Between two daemons, of which it kills one.
    call adapter "$(socket_of a)" "$(socket_of b)" "${pids[b]}"
    shows client '^passed'
    reap b 2>/dev/null || true
    start_host b
    ends_with 1 'ending this MPI rank' env PMI_RANK=0 mpxyd run -- adapter "$(socket_of a)" "$(socket_of b)" "${pids[b]}"
    reap b 2>/dev/null || true
    start_host b
fi

if wanted "a client's daemon is killed, and the server hears of it"; then
    serve rping -s -d
    spawn client "$work/on" a mpxyd run -- rping -c -a "$H"
    is_flowing() { [ "$(counter_of b bytes_in)" -gt 1000 ]; }
    wait_until "pings" is_flowing
    stop a KILL
    reap client || true
    reap server || true
    shows server 'DISCONNECT|cq completion failed|wait for RDMA'
    start_host a
fi

finish
